"""What is old enough to go, and deleting it in small batches. Many workers may do so at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.conf import config
from ..models import AuditEvent, AuditSubject, Effect, FailureGroup, Key, Replay, ReplayItem, Tag
from ..models.deadletter import UNCLOSED
from ..models.job import FINISHED_SQL, TERMINAL, JobState
from . import audit, db
from .db import ATTEMPT, JOB, KEY, LETTER

# Small enough that SQLite's write lock is held for some milliseconds.
BATCH = 500

_EFFECT = Effect._meta.db_table
_ITEM, _REPLAY = ReplayItem._meta.db_table, Replay._meta.db_table
# A dead job counts while it is there, because even a closed dead letter can be reopened.
_MAY_RUN = "(job.finished_at IS NULL OR job.state = 'dead')"


@dataclass(frozen=True)
class Rule:
    name: str
    # A field of `conf.Retention`.
    period: str
    table: str
    time: str
    # SQL about the row `old`. It may use `{cutoff}`.
    condition: str = "true"
    # For rows that belong to these, and must go with them.
    first: Callable[[Sequence[int]], None] | None = None
    pk: str = "id"


def _delete(table: str, column: str, values: Sequence[int | str], returning: str = "") -> list[int]:
    sql = db.dialect()
    listed = sql.rows(id="text" if values and isinstance(values[0], str) else "bigint")
    # As an array, so that PostgreSQL uses the index however few rows it believes there are.
    among = "= ANY(ARRAY(SELECT id FROM {}))" if sql is db.POSTGRES else "IN (SELECT id FROM {})"
    rows = db.query(
        f"""DELETE FROM {table} WHERE {column} {among.format(listed)}
            {returning and f"RETURNING {returning}"}""",
        rows=[{"id": value} for value in values],
    )
    return [value for (value,) in rows]


def _parts_of_jobs(ids: Sequence[int]) -> None:
    _delete(ATTEMPT, "job_id", ids)
    _delete(Tag._meta.db_table, "job_id", ids)


def _letters_and_their_jobs(ids: Sequence[int]) -> None:
    _delete(_ITEM, "letter_id", ids)
    jobs = _delete(LETTER, "id", ids, returning="job_id")
    _parts_of_jobs(jobs)
    _delete(JOB, "id", jobs)


def _open_letters(ids: Sequence[int]) -> None:
    days = (config().RETENTION.open_dead_letters or 0) / 86400
    reason = f"RETENTION keeps open dead letters for {days:g} days."
    audit.record(
        AuditEvent.Action.PRUNE, ids, actor="(retention)", actor_id="", reason=reason, details={}
    )
    _letters_and_their_jobs(ids)


def _subjects(ids: Sequence[int]) -> None:
    _delete(AuditSubject._meta.db_table, "event_id", ids)


def _jobs(condition: str) -> str:
    return f"EXISTS (SELECT 1 FROM {JOB} AS job WHERE {condition})"


def _key_is_idle() -> str:
    """Nothing holds it, waits for it or has paused it. A pause's own row is one for each name."""
    kinds = f"'{Key.Kind.IDEMPOTENCY}', '{Key.Kind.ORDERING}', '{Key.Kind.LIMIT}'"
    return f"""kind IN ({kinds}) AND holders = '[]' AND paused_at IS NULL
        AND NOT {_jobs("state = 'blocked' AND blocked_on = old.id")}"""


def _key_is_used() -> str:
    # A limit's digest has no index, so those in use are listed once, through the states' indexes.
    unfinished = (f"state = '{state}'" for state in JobState.values if state not in TERMINAL)
    unclosed = f"id IN (SELECT job_id FROM {LETTER} WHERE state IN {UNCLOSED})"
    limits = (f"SELECT limit_digest FROM {JOB} WHERE {some}" for some in (*unfinished, unclosed))
    # Its effects go together, and only after it: one that stayed behind would let the rest repeat.
    kept_effects = f"""EXISTS (SELECT 1 FROM {_EFFECT} WHERE owner = old.digest
        AND (state = 'started' OR state_changed_at >= {{cutoff}}))"""
    return f"""({_jobs(f"key_digest = old.digest AND key_digest > '' AND {_MAY_RUN}")}
        OR {_jobs("order_digest = old.digest AND order_digest > '' AND finished_at IS NULL")}
        OR {kept_effects}
        OR old.kind = '{Key.Kind.ORDERING}'
            AND old.digest IN (SELECT order_digest FROM {JOB} WHERE {unclosed})
        OR old.kind = '{Key.Kind.LIMIT}' AND old.digest IN ({" UNION ".join(limits)}))"""


_EFFECT_IS_USED = f"""({_jobs(f"job.id = old.job_id AND {_MAY_RUN}")}
    OR {_jobs(f"key_digest = old.owner AND key_digest > '' AND {_MAY_RUN}")}
    OR EXISTS (SELECT 1 FROM {_EFFECT} WHERE owner = old.owner AND state = 'started')
    OR EXISTS (SELECT 1 FROM {KEY} WHERE digest = old.owner AND task = old.task))"""
# A replay that has not finished still judges itself by its items.
_NO_REPLAY_NEEDS_IT = f"""NOT EXISTS (
    SELECT 1 FROM {_ITEM} JOIN {_REPLAY} AS replay ON replay.id = replay_id
    WHERE letter_id = old.id AND replay.finished_at IS NULL)"""

# In this order, what one rule sets free goes in the same pass.
RULES = (
    Rule(
        "jobs",
        "jobs",
        JOB,
        "finished_at",
        f"{FINISHED_SQL} AND NOT EXISTS (SELECT 1 FROM {LETTER} WHERE job_id = old.id)",
        _parts_of_jobs,
    ),
    Rule(
        "dead_letters",
        "dead_letters",
        LETTER,
        "state_changed_at",
        f"state IN ('resolved', 'dismissed') AND {_NO_REPLAY_NEEDS_IT}",
        _letters_and_their_jobs,
    ),
    Rule(
        "open_dead_letters",
        "open_dead_letters",
        LETTER,
        "died_at",
        f"state = 'open' AND state_changed_at < {{cutoff}} AND {_NO_REPLAY_NEEDS_IT}",
        _open_letters,
    ),
    Rule(
        "replays",
        "dead_letters",
        _REPLAY,
        "finished_at",
        f"NOT EXISTS (SELECT 1 FROM {_ITEM} WHERE replay_id = old.id)",
    ),
    Rule(
        "failure_groups",
        "dead_letters",
        FailureGroup._meta.db_table,
        "last_seen_at",
        f"NOT EXISTS (SELECT 1 FROM {LETTER} WHERE fingerprint = old.fingerprint)",
        pk="fingerprint",
    ),
    Rule("keys", "keys", KEY, "used_at", f"{_key_is_idle()} AND NOT {_key_is_used()}"),
    Rule("effects", "keys", _EFFECT, "state_changed_at", f"NOT {_EFFECT_IS_USED}"),
    Rule("audit_entries", "audit_entries", AuditEvent._meta.db_table, "at", first=_subjects),
)


def _expired(rule: Rule) -> str:
    """FROM and WHERE."""
    if (period := getattr(config().RETENTION, rule.period)) is None:
        return f"FROM {rule.table} AS old WHERE false"
    cutoff = db.dialect().after(f"{-period}")
    return f"""FROM {rule.table} AS old WHERE old.{rule.time} < {cutoff}
        AND {rule.condition.format(cutoff=cutoff)}"""


def _oldest(rule: Rule, limit: int) -> str:
    # The order keeps the planner on the time's index.
    order = f"ORDER BY old.{rule.time}"
    return f"SELECT old.{rule.pk} {_expired(rule)} {order} LIMIT {limit}"


def _select(statement: str) -> list[Any]:
    # The planner charges each key for every subquery, and would compile for seconds.
    with db.for_large_joins():
        return db.query(statement)


def due() -> list[Rule]:
    """The rules that have something to delete. One query, and no lock."""
    found = _select("SELECT " + ", ".join(f"({_oldest(rule, 1)})" for rule in RULES))[0]
    return [rule for rule, pk in zip(RULES, found, strict=True) if pk is not None]


def count(rule: Rule) -> int:
    return int(_select(f"SELECT count(*) {_expired(rule)}")[0][0])


def prune_batch(rule: Rule) -> int:
    """It leaves rows that are locked: by another worker that prunes, or a person who reopens."""
    lock = "FOR UPDATE OF old SKIP LOCKED" if db.dialect() is db.POSTGRES else ""
    with db.transaction():
        if not (ids := [pk for (pk,) in _select(f"{_oldest(rule, BATCH)} {lock}")]):
            return 0
        if rule.first:
            rule.first(ids)
        _delete(rule.table, rule.pk, ids)
    return len(ids)
