"""Taking jobs, and looking for jobs to take."""

from collections.abc import Collection

from ..models import Job
from ..records import Claim
from . import db, gate, transitions, wakeups
from .db import JOB

# After this many losses among other jobs, a job runs alone.
ALONE_AFTER = 2
UNSUSPECTED = range(1)
MAY_SHARE = range(ALONE_AFTER)
MUST_RUN_ALONE = range(ALONE_AFTER, 2**15)

BATCH = 1000


def take(
    worker: str, queues: Collection[str], limit: int, losses: range
) -> tuple[list[Claim], list[Claim], int]:
    """Returns the jobs to run, those skipped as duplicates, and how many were claimed in all."""
    with db.transaction():
        claims = transitions.claim(worker, queues, limit, losses)
        return (*gate.admit(claims), len(claims))


def peek(queues: Collection[str]) -> int | None:
    """None if nothing is queued, else the most `shared_losses` among what is. It takes no lock."""
    wanted = f"AND queue IN (SELECT name FROM {db.dialect().rows(name='text')})" if queues else ""
    queued = f"FROM {JOB} WHERE state = 'queued' {wanted}"
    any_queue, losses = db.query(
        f"""SELECT (SELECT queue {queued} ORDER BY queue LIMIT 1),
                   (SELECT max(shared_losses) {queued} AND shared_losses > 0)""",
        rows=transitions.queue_rows(queues),
    )[0]
    return None if any_queue is None else losses or 0


def promote() -> float | None:
    """Queue a batch of due jobs. Returns the seconds until the next one, or 0 if some moved."""
    sql = db.dialect()
    age = db.query(f"SELECT {sql.age('min(run_at)')} FROM {JOB} WHERE state = 'scheduled'")[0][0]
    if age is None or age < 0:
        return age and float(-age)
    with db.transaction():
        due = db.query(
            f"""SELECT id FROM {JOB} WHERE state = 'scheduled' AND run_at <= {sql.now}
                ORDER BY run_at LIMIT {BATCH} {sql.skip_locked}"""
        )
        wakeups.send_on_commit()
        return 0.0 if transitions.apply_to_ids(transitions.PROMOTE, (id for (id,) in due)) else None


def running_under(worker: str) -> dict[int, int]:
    """The token of each job that the database says this worker holds."""
    jobs = Job.objects.filter(state=Job.State.RUNNING, worker=worker)
    return dict(jobs.values_list("pk", "token"))  # type: ignore[arg-type]
