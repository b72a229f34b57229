"""Claiming jobs, and the queries that tell a worker whether there are any to claim."""

import math
from collections.abc import Collection

from django.db.models import Max

from ..core.records import Claim
from ..models import Job
from ..models.job import A_PERSON
from . import db, gate, jobs, key_uses, transitions, wakeups
from .db import JOB, Prepare
from .picking import heads
from .picking.picker import Picker

# A job runs alone once its process has died this often while it ran several jobs. The ranges are of
# `shared_losses`.
ALONE_AFTER = 2
UNSUSPECTED = range(1)
MAY_SHARE = range(ALONE_AFTER)
MUST_RUN_ALONE = range(ALONE_AFTER, 2**15)

BATCH = 1000
_WORKER_LOST = "its worker is lost"


def take(
    worker: str, queues: Collection[str], limit: int, losses: range, picker: Picker | None = None
) -> tuple[list[Claim], list[Claim], int]:
    """Claim jobs. Return those to run, those skipped as duplicates, and the number claimed."""
    with db.transaction():
        claims = (picker or Picker()).claim(worker, queues, limit, losses)
        return (*gate.admit(claims), len(claims))


def peek(queues: Collection[str]) -> int | None:
    """Return the most `shared_losses` at a queue's head, or None if no job is queued."""
    rows = db.query(peek_sql(queues), rows=db.queue_rows(queues), prepare=Prepare.IF_DEDICATED)
    losses: int | None = rows[0][0]
    return losses


def peek_sql(queues: Collection[str]) -> str:
    sql = db.dialect()
    table = heads.queues_table(sql, every_queue=not queues)
    return f"WITH RECURSIVE {table} {heads.peek_sql(sql)}"


def any_due(queues: Collection[str]) -> bool:
    """Return whether a scheduled job of these queues is due."""
    statement = f"""SELECT 1 FROM {JOB}
        WHERE state = 'scheduled' AND run_at <= {db.dialect().now} AND {db.in_queues(queues)}
        LIMIT 1"""
    return bool(db.query(statement, rows=db.queue_rows(queues)))


def next_due_sql() -> str:
    """Return a query for the seconds until a scheduled job is due, or null."""
    # With `min`, stale statistics would let the planner read every scheduled job.
    first = f"(SELECT run_at FROM {JOB} WHERE state = 'scheduled' ORDER BY run_at LIMIT 1)"
    return f"SELECT -{db.dialect().age(first)}"


def promote() -> tuple[int, float]:
    """Queue a batch of due jobs. Return how many, and the seconds until it is worth repeating."""
    sql = db.dialect()
    wait = db.query(next_due_sql())[0][0]
    if wait is None or wait > 0:
        return 0, math.inf if wait is None else wait
    with db.transaction():
        due = db.query(
            f"""SELECT id FROM {JOB} WHERE state = 'scheduled' AND run_at <= {sql.now}
                ORDER BY run_at LIMIT {BATCH} {sql.skip_locked}"""
        )
        moved = transitions.apply_to_ids(transitions.PROMOTE, (id for (id,) in due))
        wakeups.send_on_commit()
    return len(moved), 0.0 if len(moved) == BATCH else 0.05


def end_wait(job_id: int) -> None:
    """Make a scheduled job due, as if the time until then had passed. Tests use it."""
    sql = db.dialect()
    db.query(
        f"""UPDATE {JOB} SET run_at = {sql.now}, window_used = window_used
                - CASE WHEN window_since IS NULL THEN 0 ELSE {sql.age("run_at")} END
            WHERE run_at > {sql.now} AND id = %(id)s""",
        {"id": job_id},
    )


def held_by(worker: str, lock: bool = False) -> list[Claim]:
    """Return the claims of a worker's running jobs, or with `lock` those that it could lock."""
    sql = db.dialect()
    rows = db.query(
        f"""SELECT {transitions.claim_columns(sql)} FROM {JOB}
            WHERE state = 'running' AND worker = %(worker)s {sql.skip_locked if lock else ""}""",
        {"worker": worker},
    )
    return [Claim(*row) for row in rows]


def take_to_cancel(job_ids: Collection[int], reason: str) -> list[Claim]:
    """Claim those of these jobs that wait. The caller has locked them, and ends them next."""
    sql, how = db.dialect(), transitions.CLAIM_TO_CANCEL
    rows = db.query(
        f"""UPDATE {JOB} SET {transitions.assignments(how, sql)}, cancel = %(reason)s
            WHERE id {sql.among(f"SELECT id FROM {sql.rows(id='bigint')}")}
                AND state || '' IN {how.sources_sql}
            RETURNING {transitions.claim_columns(sql)}""",
        {"reason": reason, **transitions.claim_params(A_PERSON)},
        [{"id": job_id} for job_id in job_ids],
    )
    return [Claim(*row) for row in rows]


def as_if_replayed(job: Job) -> Claim:
    """Return the claim that a worker would get for a dead job's replay, without claiming it."""
    statement = f"SELECT {transitions.claim_columns(db.dialect())} FROM {JOB} WHERE id = %(id)s"
    claim = Claim(*db.query(statement, {"id": job.pk})[0])
    claim.attempts, claim.budget, claim.window_used = job.attempts + 1, "", 0.0
    claim.is_expired = False
    jobs.load_large_parts(claim)
    if job.key_digest:
        claim.key_was_used = True
        claim.duplicate_of = key_uses.keys_of(job).aggregate(job=Max("succeeded_by"))["job"]
    return claim


def succeeded(claims: Collection[tuple[int, int]]) -> set[tuple[int, int]]:
    """Return those of these job ids and tokens that ended in success."""
    if not claims:
        return set()
    done = Job.objects.filter(pk__in=[job_id for job_id, _ in claims], state=Job.State.SUCCEEDED)
    return {claim for claim in done.values_list("pk", "token") if claim in claims}  # type: ignore[misc]


def begin_reaping(claim: Claim) -> float | None:
    """
    Record that a reaper is loading a lost job's policy, which may hang or kill the reaper.

    Return None if this reaper is the first, or else the seconds since another one began.
    """
    sql = db.dialect()
    params = {"id": claim.id, "token": claim.token, "reason": _WORKER_LOST}
    marked = db.query(
        f"""UPDATE {JOB} SET reason = %(reason)s, state_changed_at = {sql.now}
            WHERE id = %(id)s AND token = %(token)s AND state = 'running' AND reason = ''
            RETURNING id""",
        params,
    )
    if marked:
        return None
    rows = db.query(
        f"""SELECT {sql.age("state_changed_at")} FROM {JOB}
            WHERE id = %(id)s AND token = %(token)s AND state = 'running'""",
        params,
    )
    return float(rows[0][0]) if rows else 0.0


def end_reaping(claim: Claim) -> None:
    Job.objects.filter(pk=claim.id, token=claim.token, reason=_WORKER_LOST).update(reason="")
