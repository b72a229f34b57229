"""The rows of messages that another system's process runs, and that process's lease on each."""

from typing import Any, NamedTuple

from msgspec.structs import asdict

from ...core.conf import config
from ...core.records import Claim
from ...models import Job, Tag
from .. import claims, db, transitions
from ..db import JOB, WORKER
from ..jobs import NewJob


class Row(NamedTuple):
    """The columns of a message's job that a bridge decides by."""

    id: int
    state: str
    attempts: int
    replays: int
    worker: str
    budget: str


def find(source: str, origin: str, lock: bool = False) -> Row | None:
    jobs = Job.objects.filter(source=source, origin=origin)
    found = (jobs.select_for_update(no_key=True) if lock else jobs).values_list(*Row._fields)
    return next((Row(*row) for row in found), None)


def add(job: NewJob, source: str, origin: str, worker: str, ago: float, **columns: Any) -> Row:
    """
    Store a message's job, in the transaction that claims it, and return the locked row.

    If another process stored it first, the row's `worker` is that process.
    """
    columns |= {name: value for name, value in asdict(job).items() if name != "tags"}
    new = Job(source=source, origin=origin, worker=worker, state=Job.State.QUEUED, **columns)
    Job.objects.bulk_create([new], ignore_conflicts=True)
    row = find(source, origin, lock=True)
    assert row
    if row.worker == worker:
        Tag.objects.bulk_create(Tag(job_id=row.id, name=name) for name in job.tags)
        _backdate(row.id, ago, "enqueued_at", "scheduled_at", "run_at", "started_at")
    return row


def claim(row: Row, source: str, worker: str, ago: float) -> Claim:
    """Claim a locked job that is queued or scheduled, for an attempt begun `ago` seconds ago."""
    (claimed,) = transitions.claim_by_id(row.id, transitions.DELIVER, worker)
    _backdate(row.id, ago, "attempted_at")
    now = db.dialect().now
    db.query(
        f"""INSERT INTO {WORKER}
                (name, source, code_version, lease, queues, slots, started_at, heartbeat_at)
            VALUES (%(name)s, %(source)s, %(code)s, %(lease)s, '[]', '[]', {now}, {now})""",
        {"name": worker, "source": source, "code": config().CODE_VERSION, "lease": config().LEASE},
    )
    return claimed


def take_over(row: Row) -> Claim:
    """Return the claim of a locked, running job."""
    return next(held for held in claims.held_by(row.worker) if held.id == row.id)


def renew(worker: str) -> None:
    """Renew a lease. One that was reaped stays ended, because its only job is gone."""
    statement = f"UPDATE {WORKER} SET heartbeat_at = {db.dialect().now} WHERE name = %(name)s"
    db.query(statement, {"name": worker})


def end_lease(worker: str) -> None:
    db.query(f"DELETE FROM {WORKER} WHERE name = %(name)s", {"name": worker})


def lock_spools() -> None:
    """Let one transaction at a time write a spool's entries, so that they keep their order."""
    if db.dialect() is db.POSTGRES:  # SQLite has only one writer.
        db.query("SELECT pg_advisory_xact_lock(hashtext('django_deadletter.spool'))")


def _backdate(job_id: int, seconds: float, *columns: str) -> None:
    if seconds:
        times = ", ".join(f"{name} = {db.dialect().after('%(back)s')}" for name in columns)
        db.query(f"UPDATE {JOB} SET {times} WHERE id = %(id)s", {"id": job_id, "back": -seconds})
