"""Finding the rows that are old enough to go, and deleting them in small batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.conf import config
from ..models import (
    AuditEvent,
    AuditSubject,
    BacklogPeak,
    BulkDecision,
    EffectTag,
    FailureGroup,
    JobProgress,
    Replay,
    ReplayItem,
    Tag,
    TaskActivity,
)
from ..models.job import FINISHED_SQL, UNFINISHED_STATES
from . import audit, db, tags, task_names, task_retention
from .db import ATTEMPT, EFFECT, EVENT, JOB, KEY, LETTER, MEMBER

# A batch is small enough that SQLite's write lock is held for some milliseconds.
BATCH = 500

_BULK = BulkDecision._meta.db_table
_ITEM, _REPLAY = ReplayItem._meta.db_table, Replay._meta.db_table
_OPEN = "state = 'open'"
# A dead job counts while it is there, because even a closed dead letter can be reopened.
_MAY_RUN = "(job.finished_at IS NULL OR job.state = 'dead')"


@dataclass(frozen=True)
class Rule:
    """Deletes a table's rows whose `time` is older than a period and that satisfy a condition."""

    name: str
    # A field of `conf.Retention`, or None if `time` is when the row expires.
    period: str | None
    table: str
    time: str
    # SQL about the row `old`. It may use `{cutoff}`, and `{has_retention}` about its task.
    condition: str = "true"
    # It deletes the rows that belong to these and must go with them.
    delete_first: Callable[[Sequence[int]], None] | None = None
    pk: str = "id"
    # For rows that belong to tasks, the condition of the index by task and `time`. Each task is
    # then pruned by itself, so the rows that one keeps are never read.
    by_task: str | None = None


def _delete(table: str, column: str, values: Sequence[int | str], returning: str = "") -> list[int]:
    sql = db.dialect()
    listed = sql.rows(id="text" if values and isinstance(values[0], str) else "bigint")
    rows = db.query(
        f"""DELETE FROM {table} WHERE {column} {sql.among(f"SELECT id FROM {listed}")}
            {returning and f"RETURNING {returning}"}""",
        rows=[{"id": value} for value in values],
    )
    return [value for (value,) in rows]


def _delete_parts_of_jobs(ids: Sequence[int]) -> None:
    tags.leave_to_effects(ids)
    _delete(ATTEMPT, "job_id", ids)
    _delete(MEMBER, "job_id", ids)
    _delete(JobProgress._meta.db_table, "job_id", ids)
    _delete(Tag._meta.db_table, "job_id", ids)


def _delete_letters_and_jobs(ids: Sequence[int]) -> None:
    _delete(_ITEM, "letter_id", ids)
    jobs = _delete(LETTER, "id", ids, returning="job_id")
    _delete_parts_of_jobs(jobs)
    _delete(JOB, "id", jobs)


def _audit_and_delete_letters(ids: Sequence[int]) -> None:
    days = (config().RETENTION.open_dead_letters or 0) / 86400
    reason = f"RETENTION keeps open dead letters for {days:g} days."
    actor = audit.Actor.system("retention")
    audit.record(AuditEvent.Action.PRUNE, ids, actor=actor, reason=reason, details={})
    _delete_letters_and_jobs(ids)


def _delete_parts_of_effects(ids: Sequence[int]) -> None:
    _delete(MEMBER, "gather_id", ids)
    _delete(EffectTag._meta.db_table, "effect_id", ids)


def _delete_subjects(ids: Sequence[int]) -> None:
    _delete(AuditSubject._meta.db_table, "event_id", ids)
    _delete(_BULK, "event_id", ids)


# No job holds the key or waits for it, and it is not paused. A pause's row is never deleted,
# because there is only one for each name.
_KEY_KINDS = "kind IN ('idempotency', 'ordering', 'limit')"
_KEY_IS_IDLE = f"""holders = '[]' AND paused_at IS NULL
    AND NOT EXISTS (SELECT 1 FROM {JOB} WHERE state = 'blocked' AND blocked_on = old.id)"""
_HAS_UNCLOSED_LETTER = f"id IN (SELECT job_id FROM {LETTER} WHERE state IN ('open', 'replaying'))"
# A limit's digest has no index, so those in use are listed once, through the states' indexes.
_UNFINISHED_LIMITS = " UNION ".join(
    f"SELECT limit_digest FROM {JOB} WHERE state = '{state}'" for state in UNFINISHED_STATES
)
# The journal of a long wait is older than its job's end, so the period counts from that too.
_KEEPS_JOURNAL = f"({_MAY_RUN} OR job.finished_at >= {{cutoff}} OR {{has_retention}})"
# An undo that is still under way must not meet new work under the same key.
_IS_BEING_UNDONE = f"""{EFFECT} AS entry JOIN {JOB} AS job
    ON job.id = entry.undo_job AND {_MAY_RUN}"""
# A key is kept while any of its effects must be. Effects are deleted after their key and all
# together, because if only some were left, a later job would repeat the rest.
_KEY_IS_USED = f"""(
    EXISTS (SELECT 1 FROM {JOB} AS job
        WHERE key_digest = old.digest AND key_digest > '' AND {_MAY_RUN})
    OR EXISTS (SELECT 1 FROM {JOB}
        WHERE order_digest = old.digest AND order_digest > '' AND finished_at IS NULL)
    OR EXISTS (SELECT 1 FROM {EFFECT}
        WHERE owner = old.digest AND (state = 'started' OR state_changed_at >= {{cutoff}}))
    OR EXISTS (SELECT 1 FROM {EFFECT} AS entry JOIN {JOB} AS job ON job.id = entry.job_id
        WHERE entry.owner = old.digest AND entry.task = old.task AND {_KEEPS_JOURNAL})
    OR EXISTS (SELECT 1 FROM {_IS_BEING_UNDONE} WHERE entry.owner = old.digest)
    OR {{has_retention}} AND EXISTS (SELECT 1 FROM {JOB} WHERE id = old.succeeded_by)
    OR old.kind = 'ordering' AND old.digest IN (
        SELECT order_digest FROM {JOB} WHERE {_HAS_UNCLOSED_LETTER})
    OR old.kind = 'limit' AND old.digest IN (
        {_UNFINISHED_LIMITS} UNION SELECT limit_digest FROM {JOB} WHERE {_HAS_UNCLOSED_LETTER}))"""
_EFFECT_IS_USED = f"""(
    EXISTS (SELECT 1 FROM {JOB} AS job WHERE job.id = old.job_id AND {_KEEPS_JOURNAL})
    OR EXISTS (SELECT 1 FROM {JOB} AS job
        WHERE key_digest = old.owner AND key_digest > '' AND {_MAY_RUN})
    OR EXISTS (SELECT 1 FROM {EFFECT} WHERE owner = old.owner AND state = 'started')
    OR EXISTS (SELECT 1 FROM {KEY} WHERE digest = old.owner AND task = old.task))"""
# A woken job may be held up before it reads its event, and a dead one reads it when it is replayed.
_NO_WAIT_NEEDS_IT = f"""NOT EXISTS (
        SELECT 1 FROM {EFFECT} WHERE state = 'waiting' AND event = old.digest
    ) AND digest NOT IN (
        SELECT event FROM {LETTER} AS letter JOIN {EFFECT} AS entry
            ON entry.owner = coalesce(nullif(letter.key_digest, ''), 'job:' || letter.job_id)
        WHERE letter.state IN ('open', 'replaying') AND letter.category = 'wait_expired'
            AND entry.state = 'expired' AND event IS NOT NULL
    )"""
# A replay that has not finished needs its items to decide whether to halt.
_NO_REPLAY_NEEDS_IT = f"""NOT EXISTS (
    SELECT 1 FROM {_ITEM} JOIN {_REPLAY} AS replay ON replay.id = replay_id
    WHERE letter_id = old.id AND replay.finished_at IS NULL)"""


def _no_gather_needs(job_id: str) -> str:
    """Return the condition that a job is no member of a gather whose handler can still run."""
    return f"""NOT EXISTS (
        SELECT 1 FROM {MEMBER} AS member JOIN {EFFECT} AS gather ON gather.id = member.gather_id
        WHERE member.job_id = {job_id} AND (
            EXISTS (SELECT 1 FROM {JOB} AS job WHERE job.id = gather.job_id AND {_MAY_RUN})
            OR EXISTS (SELECT 1 FROM {KEY}
                WHERE digest = gather.owner AND task = gather.task AND succeeded_by IS NULL)))"""


# In this order, the rows that one rule frees are deleted in the same pass.
RULES = (
    Rule(
        "jobs",
        "jobs",
        JOB,
        "finished_at",
        f"NOT EXISTS (SELECT 1 FROM {LETTER} WHERE job_id = old.id)"
        f" AND {_no_gather_needs('old.id')}",
        _delete_parts_of_jobs,
        by_task=FINISHED_SQL,
    ),
    Rule(
        "dead_letters",
        "dead_letters",
        LETTER,
        "state_changed_at",
        f"{_NO_REPLAY_NEEDS_IT} AND {_no_gather_needs('old.job_id')}",
        _delete_letters_and_jobs,
        by_task="state IN ('resolved', 'dismissed')",
    ),
    Rule(
        "open_dead_letters",
        "open_dead_letters",
        LETTER,
        "died_at",
        f"state_changed_at < {{cutoff}} AND {_NO_REPLAY_NEEDS_IT}"
        f" AND {_no_gather_needs('old.job_id')}",
        _audit_and_delete_letters,
        by_task=_OPEN,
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
    Rule(
        "keys", "keys", KEY, "used_at", f"{_KEY_IS_IDLE} AND NOT {_KEY_IS_USED}", by_task=_KEY_KINDS
    ),
    Rule(
        "effects",
        "keys",
        EFFECT,
        "state_changed_at",
        f"NOT {_EFFECT_IS_USED}",
        _delete_parts_of_effects,
        by_task="starts >= 0",
    ),
    Rule("events", "keys", EVENT, "sent_at", f"delivered_at IS NOT NULL AND {_NO_WAIT_NEEDS_IT}"),
    Rule(
        "audit_entries",
        "audit_entries",
        AuditEvent._meta.db_table,
        "at",
        f"NOT EXISTS (SELECT 1 FROM {_BULK} WHERE event_id = old.id AND finished_at IS NULL)",
        _delete_subjects,
    ),
    Rule("task_history", None, TaskActivity._meta.db_table, "expires_at"),
    Rule("backlog_history", None, BacklogPeak._meta.db_table, "expires_at"),
)


def _expired(rule: Rule) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each condition under which the rule deletes the row `old`, with its parameters."""
    setting = getattr(config().RETENTION, rule.period) if rule.period else 0
    usual = math.inf if setting is None else setting
    # Only the jobs themselves can go sooner than the setting says.
    least = 0 if rule.table == JOB else usual
    if least == math.inf:
        return
    if not rule.by_task:
        yield _older(rule, usual), {}
        return
    ages = _ages_by_task(rule)
    for task, (own, is_current) in task_retention.look_up(ages).items():
        period = usual if own is None else max(own, least if is_current else usual)
        if ages[task] > period:
            older = _older(rule, period, has_retention=own is not None)
            yield f"{rule.by_task} AND old.task = %(task)s AND {older}", {"task": task}


def _older(rule: Rule, period: float, has_retention: bool = False) -> str:
    cutoff = db.dialect().after(f"{-period}")
    condition = rule.condition.format(cutoff=cutoff, has_retention=has_retention)
    return f"old.{rule.time} < {cutoff} AND {condition}"


def _ages_by_task(rule: Rule) -> dict[str, float]:
    """Return the age of each task's oldest row."""
    age, rows = db.dialect().age, f"FROM {rule.table} WHERE {rule.by_task}"
    if rule.by_task == _OPEN:  # Few projects prune these, so they have no such index.
        return dict(db.query(f"SELECT task, {age(f'min({rule.time})')} {rows} GROUP BY task"))
    oldest = f"(SELECT {rule.time} {rows} AND task = names.task ORDER BY {rule.time} LIMIT 1)"
    statement = f"""WITH RECURSIVE {task_names.table_sql(rule.table, f"{rule.by_task}")}
        SELECT task, {age(oldest)} FROM names WHERE task IS NOT NULL"""
    return dict(db.query(statement))


def _oldest(rule: Rule, condition: str, limit: int) -> str:
    # The order keeps the planner on the time's index.
    return f"""SELECT old.{rule.pk} FROM {rule.table} AS old WHERE {condition}
        ORDER BY old.{rule.time} LIMIT {limit}"""


def _select(statement: str, params: dict[str, str]) -> list[Any]:
    # The planner prices every subquery for each key, and would compile for seconds.
    with db.for_large_joins():
        return [value for (value,) in db.query(statement, params)]


def due() -> list[Rule]:
    """Return the rules that have something to delete. It locks none of their rows."""
    return [
        rule
        for rule in RULES
        if any(_select(_oldest(rule, condition, 1), params) for condition, params in _expired(rule))
    ]


def count(rule: Rule) -> int:
    return sum(
        int(_select(f"SELECT count(*) FROM {rule.table} AS old WHERE {condition}", params)[0])
        for condition, params in _expired(rule)
    )


def prune_batch(rule: Rule) -> int:
    """
    Delete one batch of a rule's rows, and return how many.

    Locked rows are skipped, so several workers can prune at once, and a person can reopen a dead
    letter meanwhile.
    """
    lock = "FOR UPDATE OF old SKIP LOCKED" if db.dialect() is db.POSTGRES else ""
    # This imports tasks, so it comes before the transaction.
    if not (expired := list(_expired(rule))):
        return 0
    ids: list[Any] = []
    with db.transaction():
        for condition, params in expired:
            if room := BATCH - len(ids):
                ids += _select(f"{_oldest(rule, condition, room)} {lock}", params)
        if ids:
            if rule.delete_first:
                rule.delete_first(ids)
            _delete(rule.table, rule.pk, ids)
    return len(ids)
