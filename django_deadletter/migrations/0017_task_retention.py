"""Store each task's retention."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0016_progress"),
    ]

    operations = [
        migrations.CreateModel(
            name="TaskRetention",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("task", models.TextField()),
                ("seconds", models.FloatField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
    ]
