import django.db.models.deletion
import django.db.models.functions.datetime
import django.db.models.lookups
from django.db import migrations, models

import django_deadletter.models.base


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="AuditEvent",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        db_index=True,
                        verbose_name="time",
                    ),
                ),
                ("actor", models.TextField(verbose_name="who")),
                ("actor_id", models.TextField(verbose_name="user id")),
                (
                    "action",
                    models.CharField(
                        choices=[
                            ("replay", "Replayed"),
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
                ("reason", models.TextField(verbose_name="reason")),
                ("count", models.IntegerField(verbose_name="dead letters")),
                ("details", models.JSONField(default=dict, verbose_name="details")),
            ],
            options={
                "verbose_name": "audit entry",
                "verbose_name_plural": "audit entries",
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="FailureGroup",
            fields=[
                (
                    "fingerprint",
                    models.CharField(
                        max_length=16, primary_key=True, serialize=False, verbose_name="fingerprint"
                    ),
                ),
                ("task", models.TextField(verbose_name="task")),
                (
                    "category",
                    models.CharField(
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
                            ("outcome_unknown", "Outcome unknown"),
                            ("unexpected", "Unexpected"),
                        ],
                        max_length=16,
                        verbose_name="category",
                    ),
                ),
                ("error_type", models.TextField(verbose_name="error type")),
                ("reason", models.TextField(verbose_name="reason")),
                ("owner", models.TextField(verbose_name="owner")),
                ("deaths", models.BigIntegerField(verbose_name="deaths")),
                ("first_code_version", models.TextField(verbose_name="first seen in")),
                (
                    "first_seen_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="first seen",
                    ),
                ),
                (
                    "last_seen_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="last seen",
                    ),
                ),
                (
                    "regressed_at",
                    django_deadletter.models.base.InstantField(null=True, verbose_name="came back"),
                ),
            ],
            options={
                "verbose_name": "failure group",
                "verbose_name_plural": "failure groups",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="ReplayPace",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("task", models.TextField(unique=True)),
                ("spent_until", models.FloatField(db_default=0)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("task", models.TextField(unique=True)),
                ("aliases", models.JSONField(default=list)),
                ("owner", models.TextField(db_default="")),
                ("cron", models.TextField()),
                ("zone", models.TextField()),
                ("every", models.FloatField()),
                ("version", models.CharField(max_length=64)),
                ("replaced", models.JSONField(default=list)),
                ("seen_at", models.FloatField()),
                ("next_at", models.FloatField()),
                ("last_at", models.FloatField(null=True)),
                ("job_id", models.BigIntegerField(null=True)),
                ("skips", models.IntegerField(default=0)),
            ],
            options={
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("counts", models.TextField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False, verbose_name="name")),
                ("source", models.CharField(db_default="tasks", max_length=32)),
                ("code_version", models.TextField(verbose_name="code version")),
                ("started_at", django_deadletter.models.base.InstantField(verbose_name="started")),
                (
                    "heartbeat_at",
                    django_deadletter.models.base.InstantField(verbose_name="last heartbeat"),
                ),
                ("recovered_at", django_deadletter.models.base.InstantField(null=True)),
                ("lease", models.FloatField(verbose_name="lease")),
                ("queues", models.JSONField(default=list, verbose_name="queues")),
                ("slots", models.JSONField(default=list, verbose_name="slots")),
            ],
            options={
                "verbose_name": "worker",
                "verbose_name_plural": "workers",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="AuditSubject",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("letter_id", models.BigIntegerField(db_index=True, null=True)),
                ("job_id", models.BigIntegerField(db_index=True, null=True)),
                ("task", models.TextField()),
                (
                    "event",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="subjects",
                        to="django_deadletter.auditevent",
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
            name="Delivery",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("channel", models.CharField(max_length=16)),
                ("body", models.TextField()),
                ("tries", models.IntegerField(db_default=0)),
                (
                    "due_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now()
                    ),
                ),
                ("busy_until", django_deadletter.models.base.InstantField(null=True)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        fields=["channel", "due_at", "id"], name="deadletter_delivery_due"
                    ),
                    models.Index(
                        condition=models.Q(("busy_until__isnull", False)),
                        fields=["busy_until"],
                        name="deadletter_delivery_busy",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Effect",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("owner", models.CharField(max_length=64)),
                ("task", models.TextField(verbose_name="task")),
                (
                    "idempotency_key",
                    models.TextField(db_default="", verbose_name="idempotency key"),
                ),
                ("name", models.TextField(verbose_name="name")),
                ("name_digest", models.CharField(max_length=64)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("started", "In doubt"),
                            ("done", "Done"),
                            ("not_performed", "Not performed"),
                        ],
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                ("key", models.CharField(max_length=36, verbose_name="provider key")),
                ("job_id", models.BigIntegerField(verbose_name="job")),
                ("token", models.BigIntegerField()),
                ("can_settle_itself", models.BooleanField()),
                ("starts", models.IntegerField(db_default=1)),
                ("has_dead_job", models.BooleanField(db_default=False)),
                (
                    "started_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(), verbose_name="started"
                    ),
                ),
                (
                    "state_changed_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="state changed",
                    ),
                ),
                ("note", models.TextField(db_default="", verbose_name="note")),
                ("result", models.TextField(db_default="")),
            ],
            options={
                "verbose_name": "effect",
                "verbose_name_plural": "effects",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["state_changed_at"], name="deadletter_effect_age"),
                    models.Index(
                        condition=models.Q(("state", "started")),
                        fields=["owner"],
                        name="deadletter_effect_in_doubt",
                    ),
                    models.Index(
                        condition=models.Q(
                            ("has_dead_job", True), ("state", "started"), _connector="OR"
                        ),
                        fields=["owner", "task", "name", "state", "starts", "id"],
                        name="deadletter_effect_dead",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("owner", "task", "name_digest"), name="deadletter_effect_once"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name": "overview",
                "verbose_name_plural": "overview",
                "abstract": False,
                "proxy": True,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [],
                "constraints": [],
            },
            bases=("django_deadletter.failuregroup",),
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "run_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(), verbose_name="due"
                    ),
                ),
                ("replays", models.IntegerField(db_default=0, verbose_name="replays")),
                ("priority", models.SmallIntegerField(db_default=0, verbose_name="priority")),
                ("shared_losses", models.SmallIntegerField(db_default=0)),
                ("is_brokered", models.BooleanField(db_default=False)),
                (
                    "state",
                    models.TextField(
                        choices=[
                            ("scheduled", "Scheduled"),
                            ("blocked", "Blocked"),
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
                ("queue", models.TextField(db_default="default", verbose_name="queue")),
                ("source", models.TextField(db_default="tasks", verbose_name="source")),
                ("worker", models.TextField(db_default="", verbose_name="worker")),
                ("key_digest", models.TextField(db_default="")),
                ("order_digest", models.TextField(db_default="")),
                ("unique_digest", models.TextField(null=True)),
                (
                    "finished_at",
                    django_deadletter.models.base.InstantField(null=True, verbose_name="finished"),
                ),
                ("blocked_on", models.BigIntegerField(null=True)),
                ("origin", models.TextField(null=True, verbose_name="origin")),
                ("task", models.TextField(verbose_name="task")),
                ("backend", models.TextField(db_default="default", verbose_name="backend")),
                ("reason", models.TextField(db_default="", verbose_name="reason")),
                ("attempts", models.IntegerField(db_default=0, verbose_name="attempts")),
                ("token", models.BigIntegerField(null=True)),
                (
                    "enqueued_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="enqueued",
                    ),
                ),
                (
                    "scheduled_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="scheduled for",
                    ),
                ),
                (
                    "started_at",
                    django_deadletter.models.base.InstantField(
                        null=True, verbose_name="first started"
                    ),
                ),
                (
                    "attempted_at",
                    django_deadletter.models.base.InstantField(
                        null=True, verbose_name="last started"
                    ),
                ),
                (
                    "sent_at",
                    django_deadletter.models.base.InstantField(null=True, verbose_name="last sent"),
                ),
                (
                    "erased_at",
                    django_deadletter.models.base.InstantField(null=True, verbose_name="erased"),
                ),
                (
                    "state_changed_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="state changed",
                    ),
                ),
                ("budget", models.TextField(db_default="")),
                ("window_used", models.FloatField(db_default=0)),
                ("window_since", django_deadletter.models.base.InstantField(null=True)),
                ("overrides", models.TextField(db_default="")),
                ("version", models.IntegerField(db_default=1, verbose_name="version")),
                ("has_effects", models.BooleanField(db_default=False)),
                (
                    "idempotency_key",
                    models.TextField(db_default="", verbose_name="idempotency key"),
                ),
                ("ordering_key", models.TextField(db_default="", verbose_name="ordering key")),
                (
                    "concurrency_key",
                    models.TextField(db_default="", verbose_name="concurrency key"),
                ),
                ("key_scope", models.TextField(db_default="")),
                ("limit_digest", models.TextField(db_default="")),
                ("limits", models.TextField(db_default="")),
                ("merged", models.IntegerField(db_default=0, verbose_name="merged enqueues")),
                ("cancel", models.TextField(db_default="")),
                ("duplicate_of", models.BigIntegerField(null=True, verbose_name="duplicate of")),
                ("metadata", models.TextField(db_default="")),
                ("checkpoint", models.TextField(db_default="")),
                ("result", models.TextField(db_default="")),
                ("secrets", models.TextField(db_default="")),
                ("envelope", models.TextField(null=True)),
                ("original_secrets", models.TextField(db_default="")),
                ("original_payload", models.TextField(db_default="")),
                ("payload", models.TextField()),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        condition=models.Q(("state", "queued")),
                        fields=["is_brokered", "queue", "-priority", "id"],
                        name="deadletter_job_queued",
                    ),
                    models.Index(
                        condition=models.Q(("shared_losses__gt", 0), ("state", "queued")),
                        fields=["shared_losses"],
                        name="deadletter_job_suspect",
                    ),
                    models.Index(
                        condition=models.Q(("state", "scheduled")),
                        fields=["run_at"],
                        name="deadletter_job_scheduled",
                    ),
                    models.Index(
                        condition=models.Q(("state", "running")),
                        fields=["worker"],
                        name="deadletter_job_running",
                    ),
                    models.Index(
                        condition=models.Q(("state", "blocked")),
                        fields=["blocked_on", "-priority", "id"],
                        name="deadletter_job_blocked",
                    ),
                    models.Index(
                        condition=models.Q(("key_digest__gt", "")),
                        fields=["key_digest"],
                        name="deadletter_job_key",
                    ),
                    models.Index(
                        condition=models.Q(("finished_at__isnull", True), ("order_digest__gt", "")),
                        fields=["order_digest", "id"],
                        name="deadletter_job_order",
                    ),
                    models.Index(
                        condition=models.Q(
                            ("replays", 0), ("state__in", ["succeeded", "skipped", "cancelled"])
                        ),
                        fields=["finished_at"],
                        name="deadletter_job_ended",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("unique_digest__isnull", False)),
                        fields=("unique_digest",),
                        name="deadletter_job_unique",
                    ),
                    models.UniqueConstraint(
                        condition=models.Q(("origin__isnull", False)),
                        fields=("origin", "source"),
                        name="deadletter_job_origin",
                    ),
                    models.CheckConstraint(
                        condition=models.Q(
                            (
                                "state__in",
                                [
                                    "scheduled",
                                    "blocked",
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
                    models.CheckConstraint(
                        condition=django.db.models.lookups.Exact(
                            django.db.models.lookups.In(
                                models.F("state"), ("succeeded", "skipped", "cancelled", "dead")
                            ),
                            django.db.models.lookups.IsNull(models.F("finished_at"), False),
                        ),
                        name="deadletter_job_finished",
                    ),
                    models.CheckConstraint(
                        condition=django.db.models.lookups.Exact(
                            django.db.models.lookups.Exact(models.F("state"), "blocked"),
                            django.db.models.lookups.IsNull(models.F("blocked_on"), False),
                        ),
                        name="deadletter_job_waits_for_key",
                    ),
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("state", "running"), _negated=True),
                            models.Q(("token__isnull", False), ("worker__gt", "")),
                            _connector="OR",
                        ),
                        name="deadletter_job_held",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="DeadLetter",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("open", "Open"),
                            ("replaying", "Replaying"),
                            ("resolved", "Resolved"),
                            ("dismissed", "Dismissed"),
                        ],
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                ("revision", models.IntegerField(db_default=0)),
                ("task", models.TextField(verbose_name="task")),
                ("queue", models.TextField(verbose_name="queue")),
                (
                    "source",
                    models.CharField(db_default="tasks", max_length=32, verbose_name="source"),
                ),
                (
                    "idempotency_key",
                    models.TextField(db_default="", verbose_name="idempotency key"),
                ),
                ("key_digest", models.CharField(db_default="", max_length=64)),
                ("key_scope", models.TextField(db_default="")),
                (
                    "category",
                    models.CharField(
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
                            ("outcome_unknown", "Outcome unknown"),
                            ("unexpected", "Unexpected"),
                        ],
                        max_length=16,
                        verbose_name="category",
                    ),
                ),
                ("reason", models.TextField(verbose_name="reason")),
                ("error_type", models.TextField(verbose_name="error type")),
                ("fingerprint", models.CharField(max_length=16, verbose_name="fingerprint")),
                ("code_version", models.TextField(verbose_name="code version")),
                ("environment", models.TextField(verbose_name="environment")),
                ("owner", models.TextField(verbose_name="owner")),
                (
                    "created_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="first died",
                    ),
                ),
                (
                    "died_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="time of death",
                    ),
                ),
                (
                    "state_changed_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="state changed",
                    ),
                ),
                (
                    "edited_at",
                    django_deadletter.models.base.InstantField(null=True, verbose_name="edited"),
                ),
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="dead_letter",
                        to="django_deadletter.job",
                    ),
                ),
            ],
            options={
                "verbose_name": "dead letter",
                "verbose_name_plural": "dead letters",
                "permissions": [
                    ("replay_deadletter", "Can replay one dead letter"),
                    ("bulk_replay_deadletter", "Can replay dead letters in bulk"),
                    ("dismiss_deadletter", "Can dismiss dead letters"),
                    ("control_deadletter", "Can pause queues and tasks, and cancel or hurry jobs"),
                    ("edit_deadletter", "Can edit a job before its replay"),
                    ("reveal_deadletter", "Can reveal a job's secrets"),
                    ("approve_deadletter", "Can approve another person's replay"),
                    ("settle_deadletter", "Can record whether an effect in doubt happened"),
                    ("erase_deadletter", "Can erase a finished job's data"),
                ],
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.IntegerField(verbose_name="attempt")),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("retried", "Retried"),
                            ("suspect", "Lost with other jobs, not charged"),
                            ("skipped", "Given up (best effort)"),
                            ("cancelled", "Cancelled"),
                            ("dead", "Dead"),
                        ],
                        max_length=16,
                        verbose_name="outcome",
                    ),
                ),
                ("started_at", django_deadletter.models.base.InstantField(verbose_name="started")),
                (
                    "finished_at",
                    django_deadletter.models.base.InstantField(verbose_name="finished"),
                ),
                ("worker", models.TextField(verbose_name="worker")),
                ("code_version", models.TextField(verbose_name="code version")),
                (
                    "category",
                    models.CharField(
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
                            ("outcome_unknown", "Outcome unknown"),
                            ("unexpected", "Unexpected"),
                        ],
                        max_length=16,
                        verbose_name="category",
                    ),
                ),
                ("reason", models.TextField(verbose_name="reason")),
                ("fingerprint", models.CharField(max_length=16, verbose_name="fingerprint")),
                ("error_type", models.TextField(verbose_name="error type")),
                ("message", models.TextField(verbose_name="message")),
                ("causes", models.TextField(verbose_name="causes")),
                ("traceback", models.TextField(verbose_name="traceback")),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="history",
                        to="django_deadletter.job",
                    ),
                ),
            ],
            options={
                "verbose_name": "attempt",
                "verbose_name_plural": "attempts",
                "ordering": ["number"],
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Key",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("idempotency", "Idempotency key"),
                            ("ordering", "Ordering key"),
                            ("limit", "Limit"),
                            ("task_pause", "Paused task"),
                            ("queue_pause", "Paused queue"),
                        ],
                        db_default="idempotency",
                        max_length=16,
                    ),
                ),
                ("digest", models.CharField(max_length=64)),
                ("task", models.TextField()),
                ("holders", models.JSONField(default=list)),
                ("succeeded_by", models.BigIntegerField(null=True)),
                ("limits", models.TextField(db_default="")),
                ("limits_at", models.FloatField(db_default=0)),
                ("starts", models.JSONField(default=list)),
                ("failures", models.IntegerField(db_default=0)),
                ("paused_at", models.FloatField(null=True)),
                ("paused_until", models.FloatField(null=True)),
                ("note", models.TextField(db_default="")),
                ("check_at", models.FloatField(null=True)),
                (
                    "used_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now()
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["used_at"], name="deadletter_key_age"),
                    models.Index(
                        condition=models.Q(("failures__gt", 0), ("succeeded_by__isnull", False)),
                        fields=["digest"],
                        name="deadletter_key_overtaken",
                    ),
                    models.Index(
                        condition=models.Q(("failures__gt", 1)),
                        fields=["digest"],
                        name="deadletter_key_died_again",
                    ),
                    models.Index(
                        condition=models.Q(("check_at__isnull", False)),
                        fields=["check_at"],
                        name="deadletter_key_due",
                    ),
                    models.Index(
                        condition=models.Q(("paused_at__isnull", False)),
                        fields=["kind"],
                        name="deadletter_key_paused",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("digest", "task"), name="deadletter_key_once")
                ],
            },
        ),
        migrations.CreateModel(
            name="Pause",
            fields=[],
            options={
                "verbose_name": "pause",
                "verbose_name_plural": "pauses",
                "abstract": False,
                "proxy": True,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [],
                "constraints": [],
            },
            bases=("django_deadletter.key",),
        ),
        migrations.CreateModel(
            name="Replay",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[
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
                (
                    "state_changed_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="state changed",
                    ),
                ),
                ("is_bulk", models.BooleanField(db_default=True)),
                ("halt_failed", models.IntegerField(db_default=0)),
                ("halt_tried", models.IntegerField(db_default=0)),
                ("actor", models.TextField(verbose_name="by")),
                ("actor_id", models.TextField(db_default="")),
                ("approver", models.TextField(db_default="", verbose_name="approved by")),
                ("reason", models.TextField(verbose_name="reason")),
                (
                    "created_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(),
                        verbose_name="confirmed",
                    ),
                ),
                (
                    "start_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now(), verbose_name="starts"
                    ),
                ),
                (
                    "finished_at",
                    django_deadletter.models.base.InstantField(null=True, verbose_name="finished"),
                ),
            ],
            options={
                "verbose_name": "replay",
                "verbose_name_plural": "replays",
                "abstract": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        condition=models.Q(("finished_at__isnull", True)),
                        fields=["start_at"],
                        name="deadletter_replay_unfinished",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="ReplayItem",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("waiting", "Waiting"),
                            ("released", "Running again"),
                            ("succeeded", "Succeeded"),
                            ("failed_same", "Failed the same way"),
                            ("failed_new", "Failed in a new way"),
                            ("blocked", "Blocked"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=16,
                        verbose_name="state",
                    ),
                ),
                ("task", models.TextField(verbose_name="task")),
                ("released_at", django_deadletter.models.base.InstantField(null=True)),
                ("was_retried", models.BooleanField(db_default=False)),
                ("cause", models.CharField(db_default="", max_length=32)),
                ("other_job", models.BigIntegerField(null=True)),
                (
                    "letter",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="replay_items",
                        to="django_deadletter.deadletter",
                    ),
                ),
                (
                    "replay",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="items",
                        to="django_deadletter.replay",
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
            name="Tag",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.TextField(verbose_name="tag")),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="tags",
                        to="django_deadletter.job",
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
            name="Watch",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("topic", models.CharField(max_length=32)),
                ("subject", models.TextField()),
                ("mark", models.BigIntegerField()),
                ("gain", models.BigIntegerField()),
                ("moved_at", django_deadletter.models.base.InstantField()),
                ("quiet_until", django_deadletter.models.base.InstantField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(
                        fields=("topic", "subject"), name="deadletter_watch_once"
                    )
                ],
            },
        ),
        migrations.AddIndex(
            model_name="deadletter",
            index=models.Index(fields=["state", "died_at"], name="deadletter_letter_state"),
        ),
        migrations.AddIndex(
            model_name="deadletter",
            index=models.Index(fields=["died_at"], name="deadletter_letter_died"),
        ),
        migrations.AddIndex(
            model_name="deadletter",
            index=models.Index(
                condition=models.Q(("state__in", ["resolved", "dismissed"])),
                fields=["state_changed_at"],
                name="deadletter_letter_closed",
            ),
        ),
        migrations.AddIndex(
            model_name="deadletter",
            index=models.Index(fields=["fingerprint", "state"], name="deadletter_letter_group"),
        ),
        migrations.AddConstraint(
            model_name="deadletter",
            constraint=models.CheckConstraint(
                condition=models.Q(("state__in", ["open", "replaying", "resolved", "dismissed"])),
                name="deadletter_letter_known_state",
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(
                fields=("job", "number"), name="deadletter_attempt_once"
            ),
        ),
        migrations.AddIndex(
            model_name="replayitem",
            index=models.Index(
                fields=["replay", "state", "task", "id"], name="deadletter_item_state"
            ),
        ),
        migrations.AddIndex(
            model_name="replayitem",
            index=models.Index(
                condition=models.Q(("released_at__isnull", False)),
                fields=["replay", "released_at"],
                name="deadletter_item_released",
            ),
        ),
        migrations.AddConstraint(
            model_name="replayitem",
            constraint=models.UniqueConstraint(
                models.F("letter"),
                models.Case(models.When(state__in=("waiting", "released"), then=1)),
                name="deadletter_one_replay_at_a_time",
            ),
        ),
        migrations.AddIndex(
            model_name="tag",
            index=models.Index(fields=["name", "job"], name="deadletter_tag_name"),
        ),
    ]
