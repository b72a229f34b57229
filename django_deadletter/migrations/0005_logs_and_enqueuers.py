"""Add logs, and what enqueued each job. The columns may be null, so no row is rewritten."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_deadletter", "0004_lost_workers")]

    operations = [
        migrations.AddField("Attempt", "log", models.TextField(null=True, verbose_name="log")),
        migrations.AddField("Job", "log", models.TextField(null=True)),
        migrations.AddField(
            "Job", "parent", models.BigIntegerField(null=True, verbose_name="enqueued by")
        ),
        migrations.AddField("Job", "request", models.TextField(null=True, verbose_name="request")),
        migrations.AddField(
            "Job", "request_id", models.TextField(null=True, verbose_name="request id")
        ),
    ]
