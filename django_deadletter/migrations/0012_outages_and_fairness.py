"""Add what breakers, services and fair keys store."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0011_backlog_peaks"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="expires_at",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="fair_digest",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="fair_key",
            field=models.TextField(db_default="", verbose_name="fair key"),
        ),
        migrations.AddField(
            model_name="key",
            name="breaker",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="key",
            name="last_turn",
            field=models.TextField(db_default=""),
        ),
        migrations.AlterField(
            model_name="auditevent",
            name="action",
            field=models.CharField(
                choices=[
                    ("replay", "Replay requested"),
                    ("dismiss", "Dismissed"),
                    ("settle", "Settled"),
                    ("resolve", "Resolved by hand"),
                    ("reopen", "Reopened"),
                    ("edit", "Edited"),
                    ("reveal", "Revealed"),
                    ("assign", "Assigned"),
                    ("note", "Noted"),
                    ("approve", "Approved"),
                    ("pause_replay", "Replay paused"),
                    ("resume_replay", "Replay resumed"),
                    ("cancel_replay", "Replay cancelled"),
                    ("pause_queue", "Queue paused"),
                    ("resume_queue", "Queue resumed"),
                    ("pause_task", "Task paused"),
                    ("resume_task", "Task resumed"),
                    ("pause_service", "Service paused"),
                    ("resume_service", "Service resumed"),
                    ("reset_breaker", "Breaker reset"),
                    ("cancel_job", "Cancelled"),
                    ("run_now", "Brought forward"),
                    ("erase", "Erased"),
                    ("prune", "Pruned while open"),
                ],
                max_length=32,
                verbose_name="action",
            ),
        ),
        migrations.AlterField(
            model_name="key",
            name="kind",
            field=models.CharField(
                choices=[
                    ("idempotency", "Idempotency key"),
                    ("ordering", "Ordering key"),
                    ("limit", "Limit"),
                    ("task_pause", "Paused task"),
                    ("queue_pause", "Paused queue"),
                    ("service_pause", "Paused service"),
                    ("service_limit", "Service's limit"),
                    ("outage", "Outage"),
                    ("service_outage", "Service's outage"),
                ],
                db_default="idempotency",
                max_length=16,
            ),
        ),
    ]
