"""Writing new jobs, and the reads and writes of a running job that leave its state alone."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from ..errors import ClaimLost
from ..models import Job, Tag
from ..records import Claim
from . import db, wakeups
from .db import JOB, Dialect

_CHUNK_ROWS = 5000
_CHUNK_BYTES = 32 * 1024 * 1024


class NewJob(Struct):
    payload: str
    secrets: str = ""
    metadata: str = ""
    idempotency_key: str = ""
    key_digest: str = ""
    key_scope: str = ""
    ordering_key: str = ""
    order_digest: str = ""
    concurrency_key: str = ""
    limit_digest: str = ""
    limits: str = ""
    unique_digest: str | None = None
    tags: Sequence[str] = ()


_COLUMNS = [name for name in NewJob.__struct_fields__ if name != "tags"]


class Stored(NamedTuple):
    id: int
    enqueued_at: float
    # False where a waiting job with its `unique_key` stands in for it.
    is_new: bool


def insert(
    jobs: Sequence[NewJob],
    *,
    task: str,
    backend: str,
    queue: str,
    priority: int,
    version: int,
    run_after: float | None,
) -> list[Stored]:
    """Write jobs in the caller's transaction, all or none."""
    params = {
        "task": task,
        "backend": backend,
        "queue": queue,
        "priority": priority,
        "version": version,
        "run_after": run_after,
    }
    # One statement cannot meet the same unique key twice.
    first_of = {job.unique_digest: job for job in reversed(jobs) if job.unique_digest}
    distinct = [job for job in jobs if first_of.get(job.unique_digest or "", job) is job]
    statement = _insert_statement(db.dialect(), unique=bool(first_of))
    chunks = list(_chunks(distinct))
    # A single statement needs no transaction, which saves round trips.
    is_single = len(chunks) == 1 and not any(job.tags for job in jobs)
    with nullcontext() if is_single else db.transaction():
        # Ids are drawn in the order of the rows, but RETURNING promises no order.
        rows = sorted(row for chunk in chunks for row in db.query(statement, params, chunk))
        plain = (Stored(job_id, at, True) for job_id, at, digest, _ in rows if not digest)
        unique = {digest: Stored(job_id, at, not merged) for job_id, at, digest, merged in rows}
        stored = []
        for job in jobs:
            stored.append(unique[job.unique_digest] if job.unique_digest else next(plain))
            if job.unique_digest:
                unique[job.unique_digest] = stored[-1]._replace(is_new=False)
        if not is_single:
            new = ((row.id, job.tags) for row, job in zip(stored, jobs, strict=True) if row.is_new)
            tags = [Tag(job_id=job_id, name=name) for job_id, names in new for name in names]
            Tag.objects.bulk_create(tags, batch_size=_CHUNK_ROWS)
    wakeups.send_on_commit()
    return stored


def _chunks(jobs: Sequence[NewJob]) -> Iterator[Sequence[NewJob]]:
    start = size = 0
    for index, job in enumerate(jobs, 1):
        size += len(job.payload) + len(job.secrets) + len(job.metadata)
        if index - start == _CHUNK_ROWS or size > _CHUNK_BYTES or index == len(jobs):
            yield jobs[start:index]
            start, size = index, 0


@cache
def _insert_statement(sql: Dialect, unique: bool) -> str:
    # The update locks the waiting job, so that no worker claims it before the caller commits.
    merge = f"""WHERE true ON CONFLICT (unique_digest) WHERE unique_digest IS NOT NULL
                DO UPDATE SET merged = {JOB}.merged + 1"""
    columns = ", ".join(_COLUMNS)
    due = f"coalesce({sql.from_epoch('CAST(%(run_after)s AS float8)')}, {sql.now})"
    return f"""
        INSERT INTO {JOB}
            (task, backend, queue, priority, version, state, scheduled_at, run_at, {columns})
        SELECT %(task)s, %(backend)s, %(queue)s, %(priority)s, %(version)s,
            CASE WHEN {due} > {sql.now} THEN 'scheduled' ELSE 'queued' END, {due}, {due}, {columns}
        FROM {sql.rows(**dict.fromkeys(_COLUMNS, "text"))}
        {merge if unique else ""}
        RETURNING id, {sql.epoch("enqueued_at")}, unique_digest, merged
    """


def load_large_parts(claim: Claim) -> None:
    if claim.payload is None:
        job = Job.objects.filter(pk=claim.id)
        parts = job.values_list("payload", "metadata", "checkpoint", "secrets").get()
        claim.payload, claim.metadata, claim.checkpoint, claim.secrets = parts


def update_held(claim: Claim, **changes: object) -> None:
    # An UPDATE locks the row, so it waits for a reaper's uncommitted write and then sees it.
    held = Job.objects.filter(pk=claim.id, token=claim.token, state=Job.State.RUNNING)
    if not held.update(**changes):
        raise ClaimLost(f"Job {claim.id} now belongs to another worker.")
