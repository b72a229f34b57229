"""
Fill the new columns, and build the indexes of 0.2.0.

On PostgreSQL the tables can be read and written meanwhile. Each step commits by itself and can be
repeated, so after an interruption `migrate` is simply run again.
"""

from typing import Any

from django.db import migrations, models
from django.db.models import Max

from django_deadletter.models.deadletter import stack_signature

from ._operations import AddIndexWithoutLock, RemoveIndexWithoutLock, ValidateCheck

# The search finds a pruned job's effects by these tags.
KEYS_OF_PRUNED_JOBS = """
    INSERT INTO django_deadletter_effecttag (effect_id, name)
    SELECT min(id), idempotency_key FROM django_deadletter_effect AS effect
    WHERE idempotency_key <> ''
        AND NOT EXISTS (SELECT 1 FROM django_deadletter_job WHERE id = effect.job_id)
        AND NOT EXISTS (SELECT 1 FROM django_deadletter_effecttag
            WHERE effect_id = effect.id AND name = effect.idempotency_key)
    GROUP BY job_id, idempotency_key"""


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
    effects = rows_of(apps, schema_editor, "Effect")
    settled = effects.filter(note__startswith="settled by ", settled_at=None)
    settled.update(settled_at=models.F("state_changed_at"), was_in_doubt=True)


def note_last_ordered_jobs(apps: Any, schema_editor: Any) -> None:
    """Only the keys that have a dead job need it."""
    ordered = rows_of(apps, schema_editor, "Job").filter(order_digest__gt="")
    dead = ordered.filter(state="dead").values("order_digest")
    started = ordered.filter(order_digest__in=dead, started_at__isnull=False)
    for digest, last in list(started.values_list("order_digest").annotate(Max("pk"))):
        rows_of(apps, schema_editor, "Key").filter(digest=digest).update(last_job=last)


def words(size: str, text: str) -> str:
    letters = f"""regexp_split_to_array(lower(({text}) COLLATE "C"), '[^a-z]+')"""
    digits = f"""regexp_split_to_array(({text}) COLLATE "C", '[^0-9]+')"""
    both = f"array_remove({letters} || {digits}, '')"
    indexed = f"CASE WHEN {size} > 2000 THEN '{{*}}'::text[] ELSE {both} END"
    # The writer that fills the pending list has to merge it, so it is kept short.
    return f"USING gin (({indexed})) WITH (gin_pending_list_limit = 256)"


ARGUMENTS = "CASE WHEN state = 'dead' OR replays > 0 THEN payload ELSE '' END"
OF_JOB = words(
    f"octet_length(idempotency_key) + octet_length(reason) + octet_length({ARGUMENTS})",
    f"idempotency_key || ' ' || reason || ' ' || {ARGUMENTS}",
)
OF_TAG = words("octet_length(name)", "name")
# SQLite has no such indexes, so the models cannot declare them.
OF_WORDS = {
    "deadletter_job_words": f"""django_deadletter_job {OF_JOB}
        WHERE state = 'dead' OR replays > 0
            OR (finished_at IS NOT NULL OR state = 'scheduled' OR state = 'waiting')
            AND (idempotency_key <> '' OR reason <> '')""",
    "deadletter_tag_words": f"django_deadletter_tag {OF_TAG}",
    "deadletter_effecttag_words": f"django_deadletter_effecttag {OF_TAG}",
}


def drop_word_indexes(apps: Any, schema_editor: Any) -> None:
    _for_each_index(schema_editor, "DROP INDEX {how} IF EXISTS {name}")


def create_word_indexes(apps: Any, schema_editor: Any) -> None:
    # A run that was interrupted may have left an index, or an invalid one.
    drop_word_indexes(apps, schema_editor)
    _for_each_index(schema_editor, "CREATE INDEX {how} {name} ON {definition}")


def _for_each_index(schema_editor: Any, statement: str) -> None:
    if schema_editor.connection.vendor == "postgresql":
        how = "" if schema_editor.connection.in_atomic_block else "CONCURRENTLY"
        for name, definition in OF_WORDS.items():
            schema_editor.execute(statement.format(how=how, name=name, definition=definition))


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_deadletter", "0002_tables_and_columns")]

    operations = [
        migrations.RunPython(
            sign_failure_groups, migrations.RunPython.noop, hints={"model_name": "failuregroup"}
        ),
        migrations.RunPython(
            mark_settled_effects, migrations.RunPython.noop, hints={"model_name": "effect"}
        ),
        migrations.RunPython(
            note_last_ordered_jobs, migrations.RunPython.noop, hints={"model_name": "key"}
        ),
        migrations.RunSQL(
            [KEYS_OF_PRUNED_JOBS], migrations.RunSQL.noop, hints={"model_name": "effecttag"}
        ),
        ValidateCheck("job", "deadletter_job_state"),
        AddIndexWithoutLock(
            "deadletter",
            models.Index(
                condition=models.Q(("state__in", ["resolved", "dismissed"])),
                fields=["task", "state_changed_at"],
                name="deadletter_closed_by_task",
            ),
        ),
        AddIndexWithoutLock(
            "effect",
            models.Index(
                condition=models.Q(("state", "done"), ("state", "not_performed"), _connector="OR"),
                fields=["key"],
                name="deadletter_effect_key",
            ),
        ),
        AddIndexWithoutLock(
            "effect",
            models.Index(
                condition=models.Q(("state", "waiting")),
                fields=["event"],
                name="deadletter_effect_waiting",
            ),
        ),
        AddIndexWithoutLock(
            "effect",
            models.Index(
                condition=models.Q(("starts__gte", 0)),
                fields=["task", "state_changed_at"],
                name="deadletter_effect_age_by_task",
            ),
        ),
        AddIndexWithoutLock(
            "failuregroup",
            models.Index(
                condition=models.Q(("signature__isnull", False)),
                fields=["signature"],
                name="deadletter_group_signature",
            ),
        ),
        AddIndexWithoutLock(
            "job",
            models.Index(
                condition=models.Q(("parent__isnull", False)),
                fields=["parent"],
                name="deadletter_job_parent",
            ),
        ),
        AddIndexWithoutLock(
            "job",
            models.Index(
                condition=models.Q(("request_id__isnull", False)),
                fields=["request_id"],
                name="deadletter_job_request",
            ),
        ),
        AddIndexWithoutLock(
            "job",
            models.Index(
                condition=models.Q(("fair_digest__isnull", False), ("state", "queued")),
                fields=["is_brokered", "queue", "priority", "fair_digest", "id"],
                name="deadletter_job_fair_queued",
            ),
        ),
        AddIndexWithoutLock(
            "job",
            models.Index(
                condition=models.Q(("fair_digest__isnull", False), ("state", "blocked")),
                fields=["blocked_on", "priority", "fair_digest", "id"],
                name="deadletter_job_fair_blocked",
            ),
        ),
        AddIndexWithoutLock(
            "job",
            models.Index(
                condition=models.Q(("expires_at__isnull", False), ("state", "blocked")),
                fields=["blocked_on", "expires_at"],
                name="deadletter_job_expiring",
            ),
        ),
        AddIndexWithoutLock(
            "job",
            models.Index(
                condition=models.Q(("state", "waiting")),
                fields=["run_at", "is_brokered", "queue", "task", "state_changed_at"],
                name="deadletter_job_waiting",
            ),
        ),
        AddIndexWithoutLock(
            "job",
            models.Index(
                condition=models.Q(("waits_for__isnull", False)),
                fields=["waits_for"],
                name="deadletter_job_waits_for",
            ),
        ),
        AddIndexWithoutLock(
            "job",
            models.Index(
                condition=models.Q(
                    ("replays", 0), ("state__in", ["succeeded", "skipped", "cancelled"])
                ),
                fields=["task", "finished_at"],
                name="deadletter_job_ended_by_task",
            ),
        ),
        AddIndexWithoutLock(
            "key",
            models.Index(
                condition=models.Q(("failures__gt", 0), ("kind", "outage")),
                fields=["task"],
                name="deadletter_key_failing",
            ),
        ),
        AddIndexWithoutLock(
            "key",
            models.Index(
                condition=models.Q(("kind__in", ["idempotency", "ordering", "limit"])),
                fields=["task", "used_at"],
                name="deadletter_key_age_by_task",
            ),
        ),
        migrations.RunPython(create_word_indexes, drop_word_indexes, hints={"model_name": "job"}),
        # It gains a column.
        RemoveIndexWithoutLock("effect", "deadletter_effect_dead"),
        AddIndexWithoutLock(
            "effect",
            models.Index(
                condition=models.Q(("has_dead_job", True), ("state", "started"), _connector="OR"),
                fields=["owner", "task", "name", "kind", "state", "starts", "id"],
                name="deadletter_effect_dead",
            ),
        ),
        # The indexes by task, above, take the place of these.
        RemoveIndexWithoutLock("deadletter", "deadletter_letter_closed"),
        RemoveIndexWithoutLock("effect", "deadletter_effect_age"),
        RemoveIndexWithoutLock("job", "deadletter_job_ended"),
        RemoveIndexWithoutLock("key", "deadletter_key_age"),
    ]
