"""Let an effect keep the tags of its pruned job."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0004_lost_workers"),
    ]

    operations = [
        migrations.AddField(
            model_name="effect",
            name="tags",
            field=models.TextField(db_default=""),
        ),
    ]
