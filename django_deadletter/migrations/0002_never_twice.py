from typing import Any

from django.db import migrations, models
from django.db.models import Max

import django_deadletter.models.base
from django_deadletter.models.deadletter import stack_signature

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
    ("unexpected", "Unexpected"),
]


def rows_of(apps: Any, schema_editor: Any, model: str) -> Any:
    return apps.get_model("django_deadletter", model).objects.using(schema_editor.connection.alias)


def sign_failure_groups(apps: Any, schema_editor: Any) -> None:
    """Let later deaths find the groups whose fingerprints included this package's frames."""
    groups, letters, attempts = (
        rows_of(apps, schema_editor, model) for model in ("FailureGroup", "DeadLetter", "Attempt")
    )
    for pk, task, category, error_type in list(
        groups.values_list("pk", "task", "category", "error_type")
    ):
        jobs = letters.filter(fingerprint=pk).order_by("-pk").values_list("job_id", flat=True)
        # Several, because an erased job has no traceback.
        told = attempts.filter(job_id__in=list(jobs[:20]), fingerprint=pk).exclude(traceback="")
        traceback = told.values_list("traceback", flat=True).last() or ""
        if signature := stack_signature(task, category, error_type, traceback):
            groups.filter(pk=pk).update(signature=signature)


def mark_settled_effects(apps: Any, schema_editor: Any) -> None:
    settled = rows_of(apps, schema_editor, "Effect").filter(note__startswith="settled by ")
    settled.update(settled_at=models.F("state_changed_at"), was_in_doubt=True)


def note_last_ordered_jobs(apps: Any, schema_editor: Any) -> None:
    """Only the keys that have a dead job need it."""
    ordered = rows_of(apps, schema_editor, "Job").filter(order_digest__gt="")
    dead = ordered.filter(state="dead").values("order_digest")
    started = ordered.filter(order_digest__in=dead, started_at__isnull=False)
    for digest, last in list(started.values_list("order_digest").annotate(Max("pk"))):
        rows_of(apps, schema_editor, "Key").filter(digest=digest).update(last_job=last)


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="deadletter",
            name="corrected_at",
            field=django_deadletter.models.base.InstantField(null=True),
        ),
        migrations.AddField(
            model_name="effect",
            name="named_by",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="effect",
            name="refusal",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="effect",
            name="renews_key",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="effect",
            name="settled_at",
            field=django_deadletter.models.base.InstantField(null=True, verbose_name="settled"),
        ),
        migrations.AddField(
            model_name="effect",
            name="settles_within",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="effect",
            name="successor",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="effect",
            name="was_in_doubt",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="failuregroup",
            name="signature",
            field=models.CharField(max_length=16, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="original_version",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="key",
            name="arguments",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="key",
            name="last_job",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="category",
            field=models.CharField(choices=CATEGORIES, max_length=16, verbose_name="category"),
        ),
        migrations.AlterField(
            model_name="deadletter",
            name="category",
            field=models.CharField(choices=CATEGORIES, max_length=16, verbose_name="category"),
        ),
        migrations.AlterField(
            model_name="failuregroup",
            name="category",
            field=models.CharField(choices=CATEGORIES, max_length=16, verbose_name="category"),
        ),
        migrations.AddIndex(
            model_name="failuregroup",
            index=models.Index(
                condition=models.Q(("signature__isnull", False)),
                fields=["signature"],
                name="deadletter_group_signature",
            ),
        ),
        migrations.RunPython(
            sign_failure_groups, migrations.RunPython.noop, hints={"model_name": "failuregroup"}
        ),
        migrations.RunPython(
            mark_settled_effects, migrations.RunPython.noop, hints={"model_name": "effect"}
        ),
        migrations.RunPython(
            note_last_ordered_jobs, migrations.RunPython.noop, hints={"model_name": "key"}
        ),
    ]
