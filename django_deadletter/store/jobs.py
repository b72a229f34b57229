"""Writing new jobs, and the reads and writes of a running job that leave its state alone."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from ..core.compat import Task
from ..core.records import Claim, Enqueuer
from ..errors import ClaimLost
from ..models import Job, Key, Tag
from ..policy.definitions import Definition
from . import db, task_retention, transitions, wakeups
from .connections import shared
from .db import JOB, Dialect, Prepare
from .sets import id_set

_CHUNK_ROWS = 5000
_CHUNK_BYTES = 32 * 1024 * 1024
# A debounced job is due at most so many periods after its first request.
_MOST_PERIODS = 10


class NewJob(Struct, omit_defaults=True, gc=False):
    """The columns and tags that differ between the jobs of one `insert`."""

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
    fair_key: str = ""
    fair_digest: str | None = None
    unique_digest: str | None = None
    tags: Sequence[str] = ()


_COLUMNS = [name for name in NewJob.__struct_fields__ if name != "tags"]
# A waiting job stands in for a new one with its `unique_key` only if these are equal too.
_OTHER_KEYS = ("key_digest", "order_digest", "limit_digest")
_other_keys = attrgetter(*_OTHER_KEYS)


class Stored(Struct, gc=False):
    """The job that one `NewJob` became, or was merged into."""

    id: int
    enqueued_at: float
    # False where it shares its job with a stored one, or with a later one of the same call.
    is_new: bool = True


class _Upserted(NamedTuple):
    id: int
    enqueued_at: float
    digest: str | None
    merged: int
    state: str
    is_due: bool
    blocked_on: int


def insert(
    jobs: Sequence[NewJob],
    task: "Task[Any, Any]",
    definition: Definition,
    backend: str,
    run_after: float | None,
    enqueuer: Enqueuer | None = None,
) -> list[Stored]:
    """Write jobs in the caller's transaction, all or none."""
    params = {
        "task": definition.name,
        "backend": backend,
        "queue": task.queue_name,
        "priority": int(task.priority),
        "version": definition.policy.version,
        "run_after": run_after,
        "debounce": definition.policy.debounce,
    }
    if enqueuer:
        params |= enqueuer._asdict()
    if retention := definition.policy.retention:
        task_retention.remember(definition.names, retention)
    chunks = list(_chunks(jobs))
    has_tags = any(map(attrgetter("tags"), jobs))
    # Empty columns are left to their defaults, which is quicker to send and to plan.
    columns = tuple(name for name in _COLUMNS if any(map(attrgetter(name), jobs)))
    is_unique = "unique_digest" in columns
    is_debounced = is_unique and bool(definition.policy.debounce)
    statement = _insert_statement(
        db.dialect(), columns, run_after is not None, bool(enqueuer), is_debounced
    )
    write = _write_unique if is_unique else _write
    # A single statement needs no transaction, which saves round trips.
    with db.transaction() if has_tags or is_unique or len(chunks) > 1 else nullcontext():
        stored = [row for chunk in chunks for row in write(statement, params, chunk)]
        if has_tags:
            newest = {row.id: job.tags for row, job in zip(stored, jobs, strict=True)}
            tags = [Tag(job_id=pk, name=name) for pk, names in newest.items() for name in names]
            Tag.objects.bulk_create(tags, batch_size=_CHUNK_ROWS)
    wakeups.send_on_commit()
    return stored


def _write(statement: str, params: dict[str, Any], jobs: Sequence[NewJob]) -> list[Stored]:
    # Ids are drawn in the order of the rows, but RETURNING promises no order.
    return list(starmap(Stored, sorted(db.query(statement, params, jobs, Prepare.ALWAYS))))


def _write_unique(statement: str, params: dict[str, Any], jobs: Sequence[NewJob]) -> list[Stored]:
    """Write jobs, of which those with a `unique_key` may update a waiting job instead."""
    # A statement cannot write one key twice, so the newest request takes the place of the first.
    slots = [job.unique_digest or index for index, job in enumerate(jobs)]
    newest = dict(zip(slots, jobs, strict=True))
    rows = _upsert(statement, params, list(newest.values()))
    plain = (row for row in rows if not row.digest)
    by_digest = {row.digest: row for row in rows}
    found = {slot: by_digest[slot] if isinstance(slot, str) else next(plain) for slot in newest}
    if merged := [row for row in rows if row.merged]:
        Tag.objects.filter(job__in=id_set([row.id for row in merged])).delete()
        _follow_due_times(merged, is_debounced=bool(params["debounce"]))
        _leave_paused_queue([row for row in merged if row.blocked_on], params["queue"])
    return [
        Stored(row.id, row.enqueued_at, is_new=not row.merged and newest[slot] is job)
        for slot, job, row in zip(slots, jobs, map(found.__getitem__, slots), strict=True)
    ]


def _follow_due_times(merged: list[_Upserted], is_debounced: bool) -> None:
    """Give the updated jobs the state that their new times call for."""
    moves = [(transitions.PROMOTE, True)]
    if is_debounced:
        moves += [(transitions.PUT_OFF, False), (transitions.PUT_OFF_BLOCKED, False)]
    for move, is_due in moves:
        ids = [row.id for row in merged if (row.state, row.is_due) == (move.source, is_due)]
        transitions.apply_to_ids(move, ids)


def _upsert(statement: str, params: dict[str, Any], jobs: list[NewJob]) -> list[_Upserted]:
    """
    Write each job once, and return the rows by id.

    A stored job that cannot stand in for the new one gives up its unique key. Later requests then
    update the newer job, so that older arguments never come after newer ones.
    """
    rows: list[_Upserted] = []
    while jobs:
        # This comes first, so that ids follow the order of the calls, as an `ordering_key` needs.
        if any(any(_other_keys(job)) for job in jobs):
            db.query(_release_statement(db.dialect()), rows=[*map(_digests, jobs)])
        rows += starmap(_Upserted, db.query(statement, params, jobs, Prepare.ALWAYS))
        # A job is left only if the statement found a row that it could not update, and locked it.
        written = {row.digest for row in rows}
        jobs = [job for job in jobs if job.unique_digest and job.unique_digest not in written]
        if jobs:
            refusing = [job.unique_digest for job in jobs]
            Job.objects.filter(unique_digest__in=refusing).update(unique_digest=None)
    return sorted(rows)


def _digests(job: NewJob) -> dict[str, str | None]:
    return {name: getattr(job, name) for name in ("unique_digest", *_OTHER_KEYS)}


def _release_statement(sql: Dialect) -> str:
    """Return the update that takes the unique key from stored jobs whose other keys differ."""
    return f"""UPDATE {JOB} AS job SET unique_digest = NULL
        FROM {sql.rows(**dict.fromkeys(("unique_digest", *_OTHER_KEYS), "text"))}
        WHERE job.unique_digest = v.unique_digest AND (job.key_digest <> v.key_digest
            OR job.order_digest <> v.order_digest OR job.limit_digest <> v.limit_digest)"""


def _leave_paused_queue(blocked: list[_Upserted], queue: str) -> None:
    """Queue the jobs that wait for the pause of a queue in which they no longer are."""
    if blocked:
        keys = Key.objects.filter(pk__in=id_set([row.blocked_on for row in blocked]))
        left = {*keys.filter(kind=Key.Kind.QUEUE_PAUSE).exclude(task=queue).values_list("pk")}
        freed = [row.id for row in blocked if (row.blocked_on,) in left]
        transitions.apply_to_ids(transitions.UNBLOCK, freed)


def _chunks(jobs: Sequence[NewJob]) -> Iterator[Sequence[NewJob]]:
    """Split jobs into statements. In each, the jobs with one unique key share their other keys."""
    start = size = 0
    seen: dict[str, object] = {}
    for index, job in enumerate(jobs):
        digest = job.unique_digest
        differs = digest and seen.setdefault(digest, _other_keys(job)) != _other_keys(job)
        if differs or index - start == _CHUNK_ROWS or size > _CHUNK_BYTES:
            yield jobs[start:index]
            start, size, seen = index, 0, {digest: _other_keys(job)} if digest else {}
        size += len(job.payload) + len(job.secrets) + len(job.metadata)
    yield jobs[start:]


@cache
def _insert_statement(
    sql: Dialect, columns: tuple[str, ...], is_delayed: bool, has_enqueuer: bool, is_debounced: bool
) -> str:
    least, greatest = ("least", "greatest") if sql is db.POSTGRES else ("min", "max")
    values = {name: f"%({name})s" for name in ("task", "backend", "queue", "priority", "version")}
    for name in columns:
        values[name] = name if name in ("unique_digest", "fair_digest") else f"coalesce({name}, '')"
    values["state"] = "'queued'"
    if has_enqueuer:
        values |= {name: f"%({name})s" for name in Enqueuer._fields}
    due, period = sql.now, "CAST(%(debounce)s AS float8)"
    if is_delayed:
        values["scheduled_at"] = due = sql.from_epoch("CAST(%(run_after)s AS float8)")
    if is_debounced:
        quiet = f"{greatest}({due}, {sql.after(period)})"
        due = f"CASE WHEN unique_digest IS NULL THEN {due} ELSE {quiet} END"
    if is_delayed or is_debounced:
        values["state"] = f"CASE WHEN {due} > {sql.now} THEN 'scheduled' ELSE 'queued' END"
        values["run_at"] = due
    insert = f"""INSERT INTO {JOB} ({", ".join(values)}) SELECT {", ".join(values.values())}
        FROM {sql.rows(**dict.fromkeys(columns, "text"))}"""
    if "unique_digest" not in columns:
        return f"{insert} RETURNING id, {sql.epoch('enqueued_at')}"

    newest = ("task", "backend", "queue", "version", *Enqueuer._fields, *_COLUMNS)
    matched = ("unique_digest", *_OTHER_KEYS)
    replaced = (f"{name} = excluded.{name}" for name in newest if name not in matched)
    asked_for = f"{least}({JOB}.scheduled_at, excluded.scheduled_at)"
    due = f"{least}({JOB}.run_at, excluded.run_at)"
    if is_debounced:
        latest = sql.from_epoch(f"{sql.epoch(f'{JOB}.enqueued_at')} + {_MOST_PERIODS} * {period}")
        due = f"{greatest}({asked_for}, {least}({sql.after(period)}, {latest}))"
    # The update also locks the waiting job, so no worker claims it before the caller commits.
    return f"""{insert} WHERE true
        ON CONFLICT (unique_digest) WHERE unique_digest IS NOT NULL
        DO UPDATE SET merged = {JOB}.merged + 1, {", ".join(replaced)},
            run_at = {due}, scheduled_at = {asked_for},
            priority = {greatest}({JOB}.priority, excluded.priority)
        WHERE {JOB}.state <> 'running' AND {JOB}.key_digest = excluded.key_digest
            AND {JOB}.order_digest = excluded.order_digest
            AND {JOB}.limit_digest = excluded.limit_digest
        RETURNING id, {sql.epoch("enqueued_at")}, unique_digest, merged,
            state, run_at <= {sql.now}, blocked_on"""


def load_large_parts(claim: Claim) -> None:
    """Read the claim's payload and other JSON, if they were too large to come with it."""
    if claim.payload is None:
        job = Job.objects.filter(pk=claim.id)
        with shared.borrow():
            parts = job.values_list("payload", "metadata", "checkpoint", "secrets").get()
        claim.payload, claim.metadata, claim.checkpoint, claim.secrets = parts


def update_held(claim: Claim, **changes: object) -> None:
    """Update a running job, or raise `ClaimLost` if the claim no longer holds."""
    # An UPDATE locks the row, so it waits for a reaper's uncommitted write and then sees it.
    held = Job.objects.filter(pk=claim.id, token=claim.token, state=Job.State.RUNNING)
    if not held.update(**changes):
        raise ClaimLost(f"Job {claim.id} now belongs to another worker.")
