"""Give schedules names and arguments, so that they can be set at run time."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0018_ages_by_task"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="schedule",
            options={
                "base_manager_name": "objects",
                "default_permissions": (),
                "permissions": [
                    ("schedule_deadletter", "Can add, edit, switch, run and delete schedules")
                ],
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
            },
        ),
        migrations.AddField(
            model_name="schedule",
            name="anchor",
            field=models.FloatField(db_default=0.0, default=0.0),
        ),
        migrations.AddField(
            model_name="schedule",
            name="check_at",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="schedule",
            name="is_on",
            field=models.BooleanField(db_default=True, default=True),
        ),
        migrations.AddField(
            model_name="schedule",
            name="name",
            field=models.TextField(null=True, unique=True),
        ),
        migrations.AddField(
            model_name="schedule",
            name="payload",
            field=models.TextField(db_default="", default=""),
        ),
        migrations.AddField(
            model_name="schedule",
            name="problem",
            field=models.TextField(db_default="", default=""),
        ),
        migrations.AddField(
            model_name="schedule",
            name="runs_left",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="schedule",
            name="secrets",
            field=models.TextField(db_default="", default=""),
        ),
        migrations.AddField(
            model_name="schedule",
            name="task_version",
            field=models.IntegerField(db_default=1, default=1),
        ),
        migrations.AddField(
            model_name="schedule",
            name="using",
            field=models.JSONField(default=dict, null=True),
        ),
        migrations.AlterField(
            model_name="auditevent",
            name="action",
            field=models.CharField(
                choices=[
                    ("replay", "Replay requested"),
                    ("dismiss", "Dismissed"),
                    ("settle", "Settled"),
                    ("send_event", "Event supplied"),
                    ("undo", "Undone and closed"),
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
                    ("add_schedule", "Schedule added"),
                    ("edit_schedule", "Schedule edited"),
                    ("stop_schedule", "Schedule switched off"),
                    ("start_schedule", "Schedule switched on"),
                    ("run_schedule", "Schedule run by hand"),
                    ("delete_schedule", "Schedule deleted"),
                    ("erase", "Erased"),
                    ("prune", "Pruned while open"),
                ],
                max_length=32,
                verbose_name="action",
            ),
        ),
        migrations.AlterField(
            model_name="schedule",
            name="seen_at",
            field=models.FloatField(null=True),
        ),
        migrations.AlterField(
            model_name="schedule",
            name="task",
            field=models.TextField(),
        ),
        migrations.AddIndex(
            model_name="schedule",
            index=models.Index(fields=["task", "id"], name="deadletter_schedule_task"),
        ),
        migrations.AddIndex(
            model_name="schedule",
            index=models.Index(
                condition=models.Q(("check_at__isnull", False)),
                fields=["check_at"],
                name="deadletter_schedule_due",
            ),
        ),
        migrations.AddIndex(
            model_name="schedule",
            index=models.Index(
                condition=models.Q(("seen_at__isnull", False)),
                fields=["seen_at"],
                name="deadletter_schedule_seen",
            ),
        ),
        migrations.AddConstraint(
            model_name="schedule",
            constraint=models.UniqueConstraint(
                condition=models.Q(("name__isnull", True)),
                fields=("task",),
                name="deadletter_schedule_declared",
            ),
        ),
    ]
