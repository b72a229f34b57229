"""Rename two internal models and reword two labels. The tables keep their names, so no SQL runs."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_deadletter", "0002_never_twice")]

    operations = [
        migrations.AlterModelTable("Tally", "django_deadletter_tally"),
        migrations.RenameModel("Tally", "CounterBatch"),
        migrations.AlterModelTable("Delivery", "django_deadletter_delivery"),
        migrations.RenameModel("Delivery", "AlertDelivery"),
        migrations.AlterField(
            "Attempt",
            "outcome",
            models.CharField(
                choices=[
                    ("retried", "Retried"),
                    ("suspect", "Lost with other jobs, not counted"),
                    ("skipped", "Given up (best effort)"),
                    ("cancelled", "Cancelled"),
                    ("dead", "Dead"),
                ],
                max_length=16,
                verbose_name="outcome",
            ),
        ),
        migrations.AlterField(
            "AuditEvent",
            "action",
            models.CharField(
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
    ]
