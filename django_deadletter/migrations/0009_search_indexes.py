"""
Index what the search looks for. On PostgreSQL it locks no table, and can be run again if it fails.
"""

from typing import Any

from django.db import migrations, models

from ._operations import AddIndexWithoutLock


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
PROVIDER_KEY = models.Index(
    name="deadletter_effect_key",
    fields=["key"],
    condition=models.Q(state="done") | models.Q(state="not_performed"),
)
KEYS_OF_PRUNED_JOBS = """
    INSERT INTO django_deadletter_effecttag (effect_id, name)
    SELECT min(id), idempotency_key FROM django_deadletter_effect AS effect
    WHERE idempotency_key <> ''
        AND NOT EXISTS (SELECT 1 FROM django_deadletter_job WHERE id = effect.job_id)
        AND NOT EXISTS (SELECT 1 FROM django_deadletter_effecttag
            WHERE effect_id = effect.id AND name = effect.idempotency_key)
    GROUP BY job_id, idempotency_key"""


def drop_indexes(apps: Any, schema_editor: Any) -> None:
    _for_each_index(schema_editor, "DROP INDEX {how} IF EXISTS {name}")


def create_indexes(apps: Any, schema_editor: Any) -> None:
    # A run that was interrupted may have left an index, or an invalid one.
    drop_indexes(apps, schema_editor)
    _for_each_index(schema_editor, "CREATE INDEX {how} {name} ON {definition}")


def _for_each_index(schema_editor: Any, statement: str) -> None:
    if schema_editor.connection.vendor == "postgresql":
        how = "" if schema_editor.connection.in_atomic_block else "CONCURRENTLY"
        for name, definition in OF_WORDS.items():
            schema_editor.execute(statement.format(how=how, name=name, definition=definition))


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("django_deadletter", "0008_task_activity"),
    ]

    operations = [
        migrations.RunSQL(
            [KEYS_OF_PRUNED_JOBS], migrations.RunSQL.noop, hints={"model_name": "effecttag"}
        ),
        AddIndexWithoutLock("Effect", PROVIDER_KEY),
        migrations.RunPython(create_indexes, drop_indexes, hints={"model_name": "job"}),
    ]
