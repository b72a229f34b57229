"""
Add the tables and columns of 0.2.0, in one short transaction.

On PostgreSQL it rewrites no table and reads no large one. All slow work is in the next migration.
"""

from django.db import migrations, models
from django.db.models.functions import Now

from django_deadletter.models.base import InstantField

from ._operations import AddCheckWithoutScan, LockTables, RunDeferredSQL

CATEGORIES = [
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
]

# These run no SQL on our tables, which keep their names.
NAMES_AND_CHOICES = [
    migrations.AlterModelTable("Tally", "django_deadletter_tally"),
    migrations.RenameModel("Tally", "CounterBatch"),
    migrations.AlterModelTable("Delivery", "django_deadletter_delivery"),
    migrations.RenameModel("Delivery", "AlertDelivery"),
    migrations.AlterField(
        "attempt",
        "category",
        models.CharField(choices=CATEGORIES, max_length=16, verbose_name="category"),
    ),
    migrations.AlterField(
        "deadletter",
        "category",
        models.CharField(choices=CATEGORIES, max_length=16, verbose_name="category"),
    ),
    migrations.AlterField(
        "failuregroup",
        "category",
        models.CharField(choices=CATEGORIES, max_length=16, verbose_name="category"),
    ),
    migrations.AlterField(
        "attempt",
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
        "auditevent",
        "action",
        models.CharField(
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
        "replay",
        "state",
        models.CharField(
            choices=[
                ("preparing", "Being prepared"),
                ("awaiting_approval", "Awaiting approval"),
                ("running", "Running"),
                ("paused", "Paused"),
                ("halted", "Halted"),
                ("finished", "Finished"),
                ("cancelled", "Cancelled"),
            ],
            db_default="running",
            max_length=24,
            verbose_name="state",
        ),
    ),
    migrations.AlterField(
        "key",
        "kind",
        models.CharField(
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
    migrations.AlterField(
        "effect",
        "state",
        models.CharField(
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
        "job",
        "state",
        models.TextField(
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
    migrations.AlterModelOptions(
        "schedule",
        {
            "base_manager_name": "objects",
            "default_permissions": (),
            "permissions": [
                ("schedule_deadletter", "Can add, edit, switch, run and delete schedules")
            ],
            "verbose_name": "schedule",
            "verbose_name_plural": "schedules",
        },
    ),
]

NEW_TABLES = [
    migrations.CreateModel(
        name="LostWorker",
        fields=[
            (
                "id",
                models.BigAutoField(
                    auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                ),
            ),
            ("name", models.TextField()),
            ("code_version", models.TextField()),
            ("started_at", InstantField()),
            ("heartbeat_at", InstantField()),
            ("reaped_at", InstantField(db_default=Now())),
            ("jobs", models.JSONField(default=list)),
        ],
        options={
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
        },
    ),
    migrations.CreateModel(
        name="EffectTag",
        fields=[
            (
                "id",
                models.BigAutoField(
                    auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                ),
            ),
            ("name", models.TextField(verbose_name="tag")),
            (
                "effect",
                models.ForeignKey(
                    db_constraint=False,
                    on_delete=models.CASCADE,
                    related_name="tags",
                    to="django_deadletter.effect",
                ),
            ),
        ],
        options={
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
        },
    ),
    migrations.CreateModel(
        name="TaskActivity",
        fields=[
            (
                "id",
                models.BigAutoField(
                    auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                ),
            ),
            ("seconds", models.IntegerField()),
            ("start", models.BigIntegerField()),
            ("task", models.TextField()),
            ("expires_at", InstantField()),
            ("succeeded", models.BigIntegerField(default=0)),
            ("skipped", models.BigIntegerField(default=0)),
            ("failed", models.BigIntegerField(default=0)),
            ("dead", models.BigIntegerField(default=0)),
            ("waits", models.TextField(default="{}")),
            ("runs", models.TextField(default="{}")),
        ],
        options={
            "verbose_name": "task",
            "verbose_name_plural": "tasks",
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
            "indexes": [models.Index(fields=["expires_at"], name="deadletter_activity_expiry")],
            "constraints": [
                models.UniqueConstraint(
                    fields=("seconds", "start", "task"), name="deadletter_activity_period"
                )
            ],
        },
    ),
    migrations.CreateModel(
        name="BulkDecision",
        fields=[
            (
                "event",
                models.OneToOneField(
                    db_constraint=False,
                    on_delete=models.DO_NOTHING,
                    primary_key=True,
                    related_name="+",
                    serialize=False,
                    to="django_deadletter.auditevent",
                ),
            ),
            ("finished_at", InstantField(null=True)),
            ("replay_id", models.BigIntegerField(null=True)),
            ("total", models.IntegerField()),
            ("reached", models.IntegerField(db_default=0)),
            ("done", models.IntegerField(db_default=0)),
            ("tasks", models.JSONField(default=dict)),
            ("left_out", models.JSONField(default=dict)),
            ("choices", models.JSONField(default=dict)),
            ("selection", models.TextField()),
        ],
        options={
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
        },
    ),
    migrations.CreateModel(
        name="BacklogPeak",
        fields=[
            (
                "id",
                models.BigAutoField(
                    auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                ),
            ),
            ("seconds", models.IntegerField()),
            ("start", models.BigIntegerField()),
            ("expires_at", InstantField()),
            ("by_task", models.JSONField(default=dict)),
        ],
        options={
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
            "constraints": [
                models.UniqueConstraint(
                    fields=("seconds", "start"), name="deadletter_backlog_period"
                )
            ],
        },
    ),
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
            ("sent_at", InstantField(db_default=Now(), verbose_name="sent")),
            ("delivered_at", InstantField(null=True)),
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
    migrations.AddIndex("event", models.Index(fields=["sent_at"], name="deadletter_event_age")),
    migrations.AddIndex(
        "event",
        models.Index(
            condition=models.Q(("delivered_at__isnull", True)),
            fields=["id"],
            name="deadletter_event_new",
        ),
    ),
    migrations.AddConstraint(
        "event", models.UniqueConstraint(fields=("digest",), name="deadletter_event_once")
    ),
    migrations.AddIndex(
        "member", models.Index(fields=["gather_id", "id"], name="deadletter_member_order")
    ),
    migrations.AddConstraint(
        "member",
        models.UniqueConstraint(fields=("job_id", "gather_id"), name="deadletter_member_once"),
    ),
    migrations.CreateModel(
        name="JobProgress",
        fields=[
            ("job_id", models.BigIntegerField(primary_key=True, serialize=False)),
            ("done", models.FloatField()),
            ("total", models.FloatField(null=True)),
            ("note", models.TextField()),
            ("written_at", InstantField()),
        ],
        options={
            "abstract": False,
            "default_permissions": (),
            "base_manager_name": "objects",
        },
    ),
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

NEW_COLUMNS = [
    migrations.AddField("attempt", "log", models.TextField(null=True, verbose_name="log")),
    migrations.AddField("deadletter", "corrected_at", InstantField(null=True)),
    migrations.AddField("effect", "named_by", models.TextField(db_default="")),
    migrations.AddField("effect", "refusal", models.TextField(db_default="")),
    migrations.AddField("effect", "renews_key", models.BooleanField(db_default=False)),
    migrations.AddField("effect", "settled_at", InstantField(null=True, verbose_name="settled")),
    migrations.AddField("effect", "settles_within", models.FloatField(null=True)),
    migrations.AddField("effect", "successor", models.TextField(db_default="")),
    migrations.AddField("effect", "was_in_doubt", models.BooleanField(db_default=False)),
    migrations.AddField("effect", "accepts_dead", models.BooleanField(db_default=False)),
    migrations.AddField("effect", "due_at", models.FloatField(null=True)),
    migrations.AddField("effect", "event", models.CharField(max_length=64, null=True)),
    migrations.AddField("effect", "event_name", models.TextField(null=True, verbose_name="event")),
    migrations.AddField(
        "effect",
        "kind",
        models.CharField(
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
    migrations.AddField("effect", "undo", models.TextField(null=True)),
    migrations.AddField("effect", "undo_job", models.BigIntegerField(null=True)),
    migrations.AddField("failuregroup", "signature", models.CharField(max_length=16, null=True)),
    migrations.AddField("job", "original_version", models.IntegerField(null=True)),
    migrations.AddField("job", "log", models.TextField(null=True)),
    migrations.AddField(
        "job", "parent", models.BigIntegerField(null=True, verbose_name="enqueued by")
    ),
    migrations.AddField("job", "request", models.TextField(null=True, verbose_name="request")),
    migrations.AddField(
        "job", "request_id", models.TextField(null=True, verbose_name="request id")
    ),
    migrations.AddField("job", "expires_at", models.FloatField(null=True)),
    migrations.AddField("job", "fair_digest", models.TextField(null=True)),
    migrations.AddField(
        "job", "fair_key", models.TextField(db_default="", verbose_name="fair key")
    ),
    migrations.AddField("job", "waits_for", models.BigIntegerField(null=True)),
    migrations.AddField("job", "waits_in", models.BigIntegerField(null=True)),
    migrations.AddField("key", "arguments", models.TextField(db_default="")),
    migrations.AddField("key", "last_job", models.BigIntegerField(null=True)),
    migrations.AddField("key", "breaker", models.TextField(db_default="")),
    migrations.AddField("key", "last_turn", models.TextField(db_default="")),
    # The default comes second, so that the totals so far are not dated today.
    migrations.AddField("counterbatch", "added_at", InstantField(null=True)),
    migrations.AlterField("counterbatch", "added_at", InstantField(db_default=Now(), null=True)),
]

# The table has one row for each periodic task, so its indexes take no time.
NAMED_SCHEDULES = [
    migrations.AddField("schedule", "anchor", models.FloatField(db_default=0.0, default=0.0)),
    migrations.AddField("schedule", "check_at", models.FloatField(null=True)),
    migrations.AddField("schedule", "is_on", models.BooleanField(db_default=True, default=True)),
    migrations.AddField("schedule", "name", models.TextField(null=True, unique=True)),
    migrations.AddField("schedule", "payload", models.TextField(db_default="", default="")),
    migrations.AddField("schedule", "problem", models.TextField(db_default="", default="")),
    migrations.AddField("schedule", "runs_left", models.IntegerField(null=True)),
    migrations.AddField("schedule", "secrets", models.TextField(db_default="", default="")),
    migrations.AddField("schedule", "task_version", models.IntegerField(db_default=1, default=1)),
    migrations.AddField("schedule", "using", models.JSONField(default=dict, null=True)),
    migrations.AlterField("schedule", "seen_at", models.FloatField(null=True)),
    migrations.AlterField("schedule", "task", models.TextField()),
    migrations.AddIndex(
        "schedule", models.Index(fields=["task", "id"], name="deadletter_schedule_task")
    ),
    migrations.AddIndex(
        "schedule",
        models.Index(
            condition=models.Q(("check_at__isnull", False)),
            fields=["check_at"],
            name="deadletter_schedule_due",
        ),
    ),
    migrations.AddIndex(
        "schedule",
        models.Index(
            condition=models.Q(("seen_at__isnull", False)),
            fields=["seen_at"],
            name="deadletter_schedule_seen",
        ),
    ),
    migrations.AddConstraint(
        "schedule",
        models.UniqueConstraint(
            condition=models.Q(("name__isnull", True)),
            fields=("task",),
            name="deadletter_schedule_declared",
        ),
    ),
]

WAITING_STATE = [
    migrations.RemoveConstraint("job", "deadletter_job_state"),
    AddCheckWithoutScan(
        "job",
        models.CheckConstraint(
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
]


class Migration(migrations.Migration):
    dependencies = [("django_deadletter", "0001_initial")]

    operations = [
        *NAMES_AND_CHOICES,
        *NEW_TABLES,
        RunDeferredSQL(),
        # The site waits from here until the commit.
        LockTables(
            [
                "job",
                "attempt",
                "counterbatch",
                "deadletter",
                "effect",
                "failuregroup",
                "key",
                "schedule",
            ]
        ),
        *NEW_COLUMNS,
        *NAMED_SCHEDULES,
        *WAITING_STATE,
        RunDeferredSQL(),
    ]
