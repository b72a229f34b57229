"""Writing new jobs, and the reads and writes of a running job that leave its state alone."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import chain, starmap
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..compat import Task
from ..errors import ClaimLost
from ..models import Job, Tag
from ..policy.definitions import Definition
from ..records import Claim
from . import db, wakeups
from .db import JOB, Dialect
from .sessions import Often

_CHUNK_ROWS = 5000
_CHUNK_BYTES = 32 * 1024 * 1024


class NewJob(Struct, omit_defaults=True, gc=False):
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


class Stored(Struct, gc=False):
    id: int
    enqueued_at: float
    # False where a waiting job with its `unique_key` stands in for it.
    is_new: bool = True


def insert(
    jobs: Sequence[NewJob],
    task: "Task[Any, Any]",
    definition: Definition,
    backend: str,
    run_after: float | None,
) -> list[Stored]:
    """Write jobs in the caller's transaction, all or none."""
    params = {
        "task": definition.name,
        "backend": backend,
        "queue": task.queue_name,
        "priority": int(task.priority),
        "version": definition.policy.version,
        "run_after": run_after,
    }
    # One statement cannot meet the same unique key twice.
    first_of = {job.unique_digest: job for job in reversed(jobs) if job.unique_digest}
    distinct = [job for job in jobs if not job.unique_digest or first_of[job.unique_digest] is job]
    chunks = list(_chunks(distinct))
    has_tags = any(map(attrgetter("tags"), jobs))
    # The others are left to their defaults, which is quicker to send and to plan.
    columns = tuple(name for name in _COLUMNS if any(map(attrgetter(name), jobs)))
    statement = _insert_statement(db.dialect(), columns, is_delayed=run_after is not None)
    # A single statement needs no transaction, which saves round trips.
    with db.transaction() if has_tags or len(chunks) > 1 else nullcontext():
        # Ids are drawn in the order of the rows, but RETURNING promises no order.
        rows = sorted(chain(*(db.query(statement, params, chunk, Often.WRITE) for chunk in chunks)))
        stored = _with_merged(jobs, rows) if first_of else list(starmap(Stored, rows))
        if has_tags:
            new = ((row.id, job.tags) for row, job in zip(stored, jobs, strict=True) if row.is_new)
            tags = [Tag(job_id=job_id, name=name) for job_id, names in new for name in names]
            Tag.objects.bulk_create(tags, batch_size=_CHUNK_ROWS)
    wakeups.send_on_commit()
    return stored


def _with_merged(jobs: Sequence[NewJob], rows: list[Any]) -> list[Stored]:
    plain = (Stored(job_id, at) for job_id, at, digest, _ in rows if not digest)
    unique = {digest: Stored(job_id, at, not merged) for job_id, at, digest, merged in rows}
    stored = []
    for job in jobs:
        stored.append(unique[job.unique_digest] if job.unique_digest else next(plain))
        if job.unique_digest:
            unique[job.unique_digest] = replace(stored[-1], is_new=False)
    return stored


def _chunks(jobs: Sequence[NewJob]) -> Iterator[Sequence[NewJob]]:
    start = size = 0
    for index, job in enumerate(jobs, 1):
        size += len(job.payload) + len(job.secrets) + len(job.metadata)
        if index - start == _CHUNK_ROWS or size > _CHUNK_BYTES or index == len(jobs):
            yield jobs[start:index]
            start, size = index, 0


@cache
def _insert_statement(sql: Dialect, columns: tuple[str, ...], is_delayed: bool) -> str:
    given = {name: f"%({name})s" for name in ("task", "backend", "queue", "priority", "version")}
    given |= {
        name: name if name == "unique_digest" else f"coalesce({name}, '')" for name in columns
    }
    given["state"] = "'queued'"
    if is_delayed:
        due = sql.from_epoch("CAST(%(run_after)s AS float8)")
        state = f"CASE WHEN {due} > {sql.now} THEN 'scheduled' ELSE 'queued' END"
        given |= {"state": state, "scheduled_at": due, "run_at": due}
    ending = f"RETURNING id, {sql.epoch('enqueued_at')}"
    if "unique_digest" in columns:
        # The update locks the waiting job, so that no worker claims it before the caller commits.
        ending = f"""WHERE true ON CONFLICT (unique_digest) WHERE unique_digest IS NOT NULL
                     DO UPDATE SET merged = {JOB}.merged + 1 {ending}, unique_digest, merged"""
    return f"""INSERT INTO {JOB} ({", ".join(given)}) SELECT {", ".join(given.values())}
               FROM {sql.rows(**dict.fromkeys(columns, "text"))} {ending}"""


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
