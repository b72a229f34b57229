"""Add the journal's steps and waits, events, and the members of gathers."""

import django.db.models.functions.datetime
from django.db import migrations, models

import django_deadletter.models.base


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0013_outage_and_fair_indexes"),
    ]

    operations = [
        migrations.CreateModel(
            name="Event",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64)),
                ("value", models.TextField()),
                (
                    "sent_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(), verbose_name="sent"
                    ),
                ),
                ("delivered_at", django_deadletter.models.base.InstantField(null=True)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Member",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("gather_id", models.BigIntegerField()),
                ("job_id", models.BigIntegerField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.RemoveConstraint(
            model_name="job",
            name="deadletter_job_state",
        ),
        migrations.RemoveIndex(
            model_name="effect",
            name="deadletter_effect_dead",
        ),
        migrations.AddField(
            model_name="effect",
            name="accepts_dead",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="effect",
            name="due_at",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="effect",
            name="event",
            field=models.CharField(max_length=64, null=True),
        ),
        migrations.AddField(
            model_name="effect",
            name="event_name",
            field=models.TextField(null=True, verbose_name="event"),
        ),
        migrations.AddField(
            model_name="effect",
            name="kind",
            field=models.CharField(
                choices=[
                    ("effect", "Effect"),
                    ("step", "Step"),
                    ("sleep", "Sleep"),
                    ("event", "Event"),
                    ("gather", "Gather"),
                ],
                db_default="effect",
                max_length=16,
                verbose_name="kind",
            ),
        ),
        migrations.AddField(
            model_name="effect",
            name="undo",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="effect",
            name="undo_job",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="waits_for",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="waits_in",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="category",
            field=models.CharField(
                choices=[
                    ("transient", "Transient"),
                    ("throttled", "Throttled"),
                    ("timeout", "Time-out"),
                    ("worker_lost", "Worker lost"),
                    ("not_found", "Not found"),
                    ("invalid_input", "Invalid input"),
                    ("unauthorized", "Unauthorized"),
                    ("unknown_task", "Unknown task"),
                    ("effect_in_doubt", "Effect in doubt"),
                    ("effect_changed", "Effect changed"),
                    ("key_conflict", "Key conflict"),
                    ("outcome_unknown", "Outcome unknown"),
                    ("wait_expired", "Wait expired"),
                    ("unexpected", "Unexpected"),
                ],
                max_length=16,
                verbose_name="category",
            ),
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
                    ("erase", "Erased"),
                    ("prune", "Pruned while open"),
                ],
                max_length=32,
                verbose_name="action",
            ),
        ),
        migrations.AlterField(
            model_name="deadletter",
            name="category",
            field=models.CharField(
                choices=[
                    ("transient", "Transient"),
                    ("throttled", "Throttled"),
                    ("timeout", "Time-out"),
                    ("worker_lost", "Worker lost"),
                    ("not_found", "Not found"),
                    ("invalid_input", "Invalid input"),
                    ("unauthorized", "Unauthorized"),
                    ("unknown_task", "Unknown task"),
                    ("effect_in_doubt", "Effect in doubt"),
                    ("effect_changed", "Effect changed"),
                    ("key_conflict", "Key conflict"),
                    ("outcome_unknown", "Outcome unknown"),
                    ("wait_expired", "Wait expired"),
                    ("unexpected", "Unexpected"),
                ],
                max_length=16,
                verbose_name="category",
            ),
        ),
        migrations.AlterField(
            model_name="effect",
            name="state",
            field=models.CharField(
                choices=[
                    ("started", "In doubt"),
                    ("done", "Done"),
                    ("not_performed", "Not performed"),
                    ("waiting", "Waiting"),
                    ("expired", "Expired"),
                ],
                max_length=16,
                verbose_name="state",
            ),
        ),
        migrations.AlterField(
            model_name="failuregroup",
            name="category",
            field=models.CharField(
                choices=[
                    ("transient", "Transient"),
                    ("throttled", "Throttled"),
                    ("timeout", "Time-out"),
                    ("worker_lost", "Worker lost"),
                    ("not_found", "Not found"),
                    ("invalid_input", "Invalid input"),
                    ("unauthorized", "Unauthorized"),
                    ("unknown_task", "Unknown task"),
                    ("effect_in_doubt", "Effect in doubt"),
                    ("effect_changed", "Effect changed"),
                    ("key_conflict", "Key conflict"),
                    ("outcome_unknown", "Outcome unknown"),
                    ("wait_expired", "Wait expired"),
                    ("unexpected", "Unexpected"),
                ],
                max_length=16,
                verbose_name="category",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="state",
            field=models.TextField(
                choices=[
                    ("scheduled", "Scheduled"),
                    ("blocked", "Blocked"),
                    ("waiting", "Waiting"),
                    ("queued", "Queued"),
                    ("running", "Running"),
                    ("succeeded", "Succeeded"),
                    ("skipped", "Skipped"),
                    ("cancelled", "Cancelled"),
                    ("dead", "Dead"),
                ],
                verbose_name="state",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    (
                        "state__in",
                        [
                            "scheduled",
                            "blocked",
                            "waiting",
                            "queued",
                            "running",
                            "succeeded",
                            "skipped",
                            "cancelled",
                            "dead",
                        ],
                    )
                ),
                name="deadletter_job_state",
            ),
        ),
        migrations.AddIndex(
            model_name="event",
            index=models.Index(fields=["sent_at"], name="deadletter_event_age"),
        ),
        migrations.AddIndex(
            model_name="event",
            index=models.Index(
                condition=models.Q(("delivered_at__isnull", True)),
                fields=["id"],
                name="deadletter_event_new",
            ),
        ),
        migrations.AddConstraint(
            model_name="event",
            constraint=models.UniqueConstraint(fields=("digest",), name="deadletter_event_once"),
        ),
        migrations.AddIndex(
            model_name="member",
            index=models.Index(fields=["gather_id", "id"], name="deadletter_member_order"),
        ),
        migrations.AddConstraint(
            model_name="member",
            constraint=models.UniqueConstraint(
                fields=("job_id", "gather_id"), name="deadletter_member_once"
            ),
        ),
    ]
