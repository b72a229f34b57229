"""Every change of a job's state. Each is one guarded write, and nothing else writes `state`."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Any

from msgspec import Struct

from ..core.records import Claim
from ..models.job import TERMINAL, JobState
from ..payloads.encryption import readable_copy_sql
from . import db
from .db import JOB, Dialect
from .sessions import Often

# Payloads up to this size travel with the claim. It keeps a ticket inside one datagram.
INLINE_BYTES = 8192


@dataclass(frozen=True, eq=False)
class Transition:
    source: JobState | tuple[JobState, ...]
    target: JobState
    # Assignments besides the state and its times. They may use the columns of the row `v`.
    changes: tuple[str, ...] = ()
    columns: dict[str, str] = field(default_factory=dict)


_DROP_CLAIM = "token = NULL"
_REFUND = (
    _DROP_CLAIM,
    "attempts = attempts - 1",
    "started_at = CASE WHEN attempts > 1 THEN started_at END",
    "attempted_at = CASE WHEN attempts > 1 THEN attempted_at END",
)
# The window's stopwatch goes back to where it stood at the claim, and stops until the next one.
_STOP_WINDOW = ("window_used = window_used + {window_at_claim}", "window_since = NULL")
_REASON = "reason = v.reason"
# A job that was cancelled meanwhile comes back at once, to be ended.
_WAIT = (_REASON, "run_at = CASE WHEN cancel = '' THEN {after_delay} ELSE {now} END")
_REASON_COLUMN = {"reason": "text"}
_WAIT_COLUMNS = {"reason": "text", "delay": "float8"}

S = JobState
PROMOTE = Transition(S.SCHEDULED, S.QUEUED)
UNBLOCK = Transition(S.BLOCKED, S.QUEUED, ("blocked_on = NULL", "reason = ''"))
CLAIM = Transition(
    S.QUEUED,
    S.RUNNING,
    (
        "attempts = attempts + 1",
        "worker = %(worker)s",
        "token = %(token)s",
        "reason = ''",
        "attempted_at = {now}",
        "started_at = coalesce(started_at, {now})",
        "window_since = coalesce(window_since, {now})",
    ),
)
# A person's claim on a waiting job, which the same transaction then ends.
CLAIM_TO_CANCEL = Transition(
    (S.SCHEDULED, S.BLOCKED, S.QUEUED), S.RUNNING, (*CLAIM.changes, "blocked_on = NULL")
)
# Another system's worker has the job's message. A retry of theirs may come before it is due here.
DELIVER = Transition(
    (S.SCHEDULED, S.QUEUED),
    S.RUNNING,
    (
        *CLAIM.changes,
        "sent_at = NULL",
        "run_at = CASE WHEN run_at < {now} THEN run_at ELSE {now} END",
    ),
)
RUN_NOW = Transition(S.SCHEDULED, S.QUEUED, ("run_at = {now}",))
BLOCK_BACKLOG = Transition(
    S.QUEUED,
    S.BLOCKED,
    (
        _REASON,
        "blocked_on = v.key_id",
        "window_used = window_used + {window_so_far}",
        "window_since = NULL",
    ),
    {"reason": "text", "key_id": "bigint"},
)
BLOCK = Transition(
    S.RUNNING,
    S.BLOCKED,
    (*_REFUND, *_STOP_WINDOW, _REASON, "blocked_on = v.key_id"),
    {"reason": "text", "key_id": "bigint"},
)
SKIP_DUPLICATE = Transition(
    S.RUNNING,
    S.SKIPPED,
    (*_REFUND, _REASON, "duplicate_of = v.original"),
    {"reason": "text", "original": "bigint"},
)
SKIP_TICK = Transition(S.QUEUED, S.SKIPPED, (_REASON,), _REASON_COLUMN)
HAND_BACK = Transition(S.RUNNING, S.QUEUED, (*_REFUND, *_STOP_WINDOW))
SUSPECT = Transition(
    S.RUNNING, S.QUEUED, (_DROP_CLAIM, *_STOP_WINDOW, "shared_losses = shared_losses + 1")
)
DEFER = Transition(S.RUNNING, S.SCHEDULED, (*_REFUND, *_WAIT), _WAIT_COLUMNS)
RETRY = Transition(
    S.RUNNING,
    S.SCHEDULED,
    (_DROP_CLAIM, *_WAIT, "budget = v.budget"),
    {**_WAIT_COLUMNS, "budget": "text"},
)
# It keeps the token, so that a worker can tell a job that it finished from one that it lost.
SUCCEED = Transition(
    S.RUNNING, S.SUCCEEDED, (_REASON, "result = v.result"), {"reason": "text", "result": "text"}
)
SKIP = Transition(S.RUNNING, S.SKIPPED, (_DROP_CLAIM, _REASON), _REASON_COLUMN)
DIE = Transition(S.RUNNING, S.DEAD, (_DROP_CLAIM, _REASON, "overrides = ''"), _REASON_COLUMN)
CANCEL = Transition(S.RUNNING, S.CANCELLED, (_DROP_CLAIM, _REASON), _REASON_COLUMN)
CANCEL_UNSTARTED = Transition(S.RUNNING, S.CANCELLED, (*_REFUND, _REASON), _REASON_COLUMN)
# `shared_losses` stays: a job that takes workers down still runs alone when it is replayed.
REPLAY = Transition(
    S.DEAD,
    S.QUEUED,
    (
        "replays = replays + 1",
        "finished_at = NULL",
        "run_at = {now}",
        "reason = ''",
        "budget = ''",
        "window_used = 0",
        "window_since = NULL",
    ),
)


class Moved(Struct, gc=False):
    id: int
    key_digest: str
    order_digest: str
    limit_digest: str
    attempts: int
    replays: int
    has_effects: bool | int
    task: str
    queue: str
    # Seconds from when it was due to its last claim and, if it has died, since it was enqueued.
    waited: float | None
    age: float


def apply(transition: Transition, rows: Sequence[Any]) -> list[Moved]:
    """
    Move the jobs that are still in the expected state, and return those that moved.

    Each row has an `id`, the transition's columns and, to leave `running`, the claim's `token`.
    """
    if not rows:
        return []
    return list(starmap(Moved, db.query(_statement(transition, db.dialect()), rows=rows)))


def apply_to_ids(transition: Transition, ids: Iterable[int]) -> list[Moved]:
    return apply(transition, [{"id": job_id} for job_id in ids])


@cache
def _statement(transition: Transition, sql: Dialect) -> str:
    fenced = transition.source == S.RUNNING
    # `|| ''` keeps the planner off the state's partial index, which it believes to be empty.
    return f"""
        UPDATE {JOB} SET {_assignments(transition, sql)}
        FROM {sql.rows(id="bigint", token="bigint", **transition.columns)}
        WHERE {db.by_id(JOB)} AND state || '' = '{transition.source}'
            {f"AND {JOB}.token = v.token" if fenced else ""}
        RETURNING {JOB}.id, key_digest, order_digest, limit_digest, attempts, replays,
            has_effects, task, queue,
            {_waited(sql)},
            {sql.age("enqueued_at") if transition.target == S.DEAD else 0}
    """


def waits(job_ids: Sequence[int]) -> dict[int, float]:
    """For each of these running jobs, the seconds from when it was due to its claim."""
    if not job_ids:
        return {}
    sql = db.dialect()
    statement = (
        f"SELECT v.id, {_waited(sql)} FROM {sql.rows(id='bigint')}, {JOB} WHERE {db.by_id(JOB)}"
    )
    return dict(db.query(statement, rows=[{"id": job_id} for job_id in job_ids]))


def _waited(sql: Dialect) -> str:
    return f"{sql.epoch('attempted_at')} - {sql.epoch('run_at')}"


def _assignments(transition: Transition, sql: Dialect) -> str:
    changes = [f"state = '{transition.target}'", "state_changed_at = {now}", *transition.changes]
    if transition.target in TERMINAL:
        changes += ["finished_at = {now}", "unique_digest = NULL", "cancel = ''"]
        if transition.target != S.DEAD:  # Only a dead job can run again.
            changes += [
                "secrets = ''",
                "original_secrets = ''",
                "checkpoint = ''",
                f"metadata = {readable_copy_sql('metadata')}",
                "envelope = NULL",
            ]
    return ", ".join(changes).format(
        now=sql.now,
        after_delay=sql.after("v.delay"),
        window_at_claim=_window_at_claim(sql),
        window_so_far=f"coalesce({sql.age('window_since')}, 0)",
    )


def _window_at_claim(sql: Dialect) -> str:
    return f"({sql.epoch('attempted_at')} - {sql.epoch('window_since')})"


def claim(worker: str, queues: Collection[str], limit: int, losses: range) -> list[Claim]:
    """Take the most urgent queued jobs whose `shared_losses` is in `losses`."""
    params = {
        "worker": worker,
        "token": secrets.randbits(62),
        "limit": limit,
        "fewest": losses.start,
        "most": losses.stop - 1,
    }
    statement = _claim_statement(db.dialect(), every_queue=not queues)
    # Only a plan made for the occasion can use the index of suspects.
    often = None if losses.start else Often.READ
    claims = list(starmap(Claim, db.query(statement, params, db.queue_rows(queues), often)))
    claims.sort(key=attrgetter("id"))
    claims.sort(key=attrgetter("priority"), reverse=True)
    return claims


@cache
def _claim_statement(sql: Dialect, every_queue: bool) -> str:
    # The head of each queue is read apart, so one queue's backlog costs the others nothing.
    head = f"""
        {queued(sql)} AND queue = queues.name
            AND shared_losses BETWEEN %(fewest)s AND %(most)s
        ORDER BY priority DESC, id LIMIT %(limit)s {sql.skip_locked}
    """
    if sql is db.POSTGRES:
        heads = f"queues, LATERAL (SELECT id, priority {head}) AS head"
        picked = "= ANY(ARRAY(SELECT id FROM picked))"
    else:
        heads = f"queues CROSS JOIN {JOB} AS head ON head.id IN (SELECT id {head})"
        picked = "IN (SELECT id FROM picked)"
    return f"""
        WITH RECURSIVE {queues_table(sql, every_queue)},
        picked AS MATERIALIZED (
            SELECT head.id FROM {heads} ORDER BY head.priority DESC, head.id LIMIT %(limit)s
        )
        UPDATE {JOB} SET {_assignments(CLAIM, sql)} WHERE id {picked}
        RETURNING {claim_columns(sql)}
    """


def claim_by_id(
    job_id: int, how: Transition = CLAIM_TO_CANCEL, worker: str = "(a person)"
) -> list[Claim]:
    sql, waiting = db.dialect(), ", ".join(f"'{state}'" for state in how.source)
    rows = db.query(
        f"""UPDATE {JOB} SET {_assignments(how, sql)} WHERE id = %(id)s AND state IN ({waiting})
            RETURNING {claim_columns(sql)}""",
        {"id": job_id, "worker": worker, "token": secrets.randbits(62)},
    )
    return [Claim(*row) for row in rows]


def queued(sql: Dialect, brokered: bool = False) -> str:
    """The jobs that our workers may claim, or else those that wait for another system's."""
    # After ANALYZE on a full queue, SQLite would rather scan and sort the table.
    index = "INDEXED BY deadletter_job_queued" if sql is db.SQLITE else ""
    return f"FROM {JOB} {index} WHERE state = 'queued' AND is_brokered = {brokered}"


def queues_table(sql: Dialect, every_queue: bool) -> str:
    """`queues(name)`: those in `queue_rows`, or every queue with work, by index hops."""
    if not every_queue:
        return f"queues AS (SELECT name FROM {sql.rows(name='text')})"
    first = f"SELECT queue {queued(sql)} {{}} ORDER BY queue LIMIT 1"
    return f"""queues(name) AS (
        SELECT ({first.format("")}) UNION ALL
        SELECT ({first.format("AND queue > name")}) FROM queues WHERE name IS NOT NULL
    )"""


def claim_columns(sql: Dialect) -> str:
    """The fields of a `Claim`, in their order."""
    times = ("enqueued_at", "scheduled_at", "started_at", "attempted_at")
    large = ("payload", "metadata", "checkpoint", "secrets")
    size = " + ".join(map(sql.size, large))
    return ", ".join(
        [
            "id, token, task, backend, queue, priority, attempts, worker, shared_losses, budget",
            f"window_used + {_window_at_claim(sql)}",
            *map(sql.epoch, times),
            "key_digest, key_scope, version, has_effects, overrides",
            "order_digest, limit_digest, limits, unique_digest IS NOT NULL, cancel",
            "original_payload <> '', is_brokered",
            *(f"CASE WHEN {size} <= {INLINE_BYTES} THEN {name} END" for name in large),
        ]
    )
