"""
Waking waiting jobs when their time has come or the jobs that they wait for have ended.

A parent waits for one member at a time, and then looks for another that has not ended. So the end
of a member writes nothing that other members write. Two transactions can miss each other's change,
so maintenance looks at each parent too: often at first, and later seldom.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from ..core.timings import timings
from . import db, events, members, transitions, wakeups
from .db import EFFECT, EVENT, JOB, POSTGRES, Prepare

BATCH = 1000
_FIRST_CHECK = 1.0


class _Waiting(NamedTuple):
    id: int
    entry: int | None
    is_gather: bool
    accepts_dead: bool
    due_at: float | None
    # It is cancelled, its deadline has passed, or its event has come.
    is_over: bool
    waits_for: int | None
    is_still_pending: bool | None
    waited: float
    now: float


def begin(job_ids: Collection[int]) -> None:
    """Check the jobs that have just begun to wait, because their wait may be over already."""
    if job_ids:
        events.begin_waits()
        _check("id", job_ids)


def note_ends(job_ids: Collection[int]) -> None:
    """Check the jobs that wait for these, which have ended or whose dead letters have changed."""
    if job_ids:
        _check("waits_for", job_ids)


def next_due_sql() -> str:
    """Return a query for the seconds until a waiting job has to be checked, or null."""
    first = f"(SELECT run_at FROM {JOB} WHERE state = 'waiting' ORDER BY run_at LIMIT 1)"
    new_event = f"EXISTS ({events.NEW_EVENTS_SQL})"
    return f"SELECT CASE WHEN {new_event} THEN 0 ELSE -{db.dialect().age(first)} END"


def seconds_to_next() -> float:
    seconds = db.query(next_due_sql())[0][0]
    return math.inf if seconds is None else float(seconds)


def check_due() -> tuple[int, bool]:
    """Check a batch of the jobs that are due. Return how many woke, and whether more may be due."""
    due = db.query(
        f"""SELECT id FROM {JOB} WHERE state = 'waiting' AND run_at <= {db.dialect().now}
            ORDER BY run_at LIMIT {BATCH}"""
    )
    if not due:
        return 0, False
    with db.transaction():
        return _check("id", [job_id for (job_id,) in due]), len(due) == BATCH


def check_parents() -> int:
    """Check each job that waits for one which has ended, due or not. Return how many woke."""
    ended = db.query(
        f"""SELECT waits_for FROM {JOB} AS parent WHERE waits_for IS NOT NULL AND NOT EXISTS (
                SELECT 1 FROM {JOB} WHERE id = parent.waits_for AND finished_at IS NULL
            )"""
    )
    if not ended:
        return 0
    with db.transaction():
        return _check("waits_for", {job_id for (job_id,) in ended})


def _check(column: str, ids: Collection[int]) -> int:
    """Wake the waiting jobs with these values in a column, or set what they wait for next."""
    woken, waiting = [], []
    for job in _lock(column, ids):
        if not (job.is_gather or job.waits_for):
            woken += [job.id] * job.is_over
        elif job.is_over or not (waits_for := _next_pending(job)):
            woken.append(job.id)
        else:
            is_new = waits_for != job.waits_for
            pause = min(0 if is_new else job.waited / 4, timings().unwoken_service_interval)
            check_at = min(job.now + max(pause, _FIRST_CHECK), job.due_at or math.inf)
            waiting.append({"id": job.id, "other": waits_for, "at": check_at})
    if waiting:
        sql = db.dialect()
        db.query(
            f"""UPDATE {JOB} SET waits_for = v.other, run_at = {sql.from_epoch("v.at")}
                FROM {sql.rows(id="bigint", other="bigint", at="float8")} WHERE {db.by_id(JOB)}""",
            rows=waiting,
        )
    if woken:
        wakeups.send_on_commit()
    return len(transitions.apply_to_ids(transitions.WAKE, woken))


def _next_pending(job: _Waiting) -> int | None:
    if job.is_still_pending:
        return job.waits_for
    return members.last_pending(job.entry, bool(job.accepts_dead)) if job.entry else None


def _lock(column: str, ids: Collection[int]) -> list[_Waiting]:
    sql = db.dialect()
    now = sql.epoch(sql.now)
    found = db.query(
        f"""SELECT own.id, entry.id, entry.kind = 'gather', accepts_dead, due_at,
                own.cancel <> '' OR coalesce(due_at <= {now}, false)
                    OR (SELECT id FROM {EVENT} WHERE digest = entry.event) IS NOT NULL,
                own.waits_for, (
                    SELECT {members.is_pending_sql("coalesce(accepts_dead, false)")}
                    FROM {JOB} AS job WHERE job.id = own.waits_for
                ), {sql.age("own.state_changed_at")}, {now}
            FROM {sql.rows(id="bigint")}
            CROSS JOIN {JOB} AS own LEFT JOIN {EFFECT} AS entry ON entry.id = own.waits_in
            WHERE {sql.matches(f"own.{column}", "v.id")} AND own.state || '' = 'waiting'
            {"FOR NO KEY UPDATE OF own SKIP LOCKED" if sql is POSTGRES else ""}""",
        rows=[{"id": each} for each in ids],
        prepare=Prepare.IF_DEDICATED,
    )
    return [_Waiting(*row) for row in found]
