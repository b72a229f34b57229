"""Letting claimed jobs pass the gate, or blocking them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import starmap
from typing import Any

from ...core.records import Claim, limits_of
from ...models import Job, Key
from .. import counters, db, transitions
from ..db import JOB, QUEUED_INDEX, Prepare
from ..dead_letters import opening
from . import locking, waking
from .locking import KeyName, named
from .rules import IdempotencyKey, LockedKey, Queued, idempotency, ordering, pause

DUPLICATE = "duplicate"
# How far down a queue to look for more jobs that a key would refuse.
_BACKLOG_BATCH = 5000

Kind = Key.Kind


def admit(claims: Sequence[Claim]) -> tuple[list[Claim], list[Claim]]:
    """Return the claims that may run and those skipped as duplicates. Block the rest."""
    if not claims:
        return [], []
    in_force = _in_force()
    needs: dict[int, list[KeyName]] = {}
    for claim in claims:
        # A cancelled job passes, to a child that ends it without running it.
        is_gated = (claim.key_scope or in_force) and not claim.cancel
        if is_gated and (names := list(_keys_needed(claim, in_force))):
            needs[claim.id] = names
    admitted, duplicates = _check_keys(claims, needs) if needs else (list(claims), [])
    # An admitted job may read its data at any moment, so it must not absorb a newer enqueue.
    if unique := [claim.id for claim in admitted if claim.is_unique]:
        Job.objects.filter(pk__in=unique).update(unique_digest=None)
    return admitted, duplicates


def _in_force() -> set[tuple[str, str]]:
    """Return the kind of each pause and outage, with the name of its task, queue or service."""
    return {*db.query(pause.all_in_force_sql(), prepare=Prepare.IF_DEDICATED)}


def _keys_needed(claim: Claim, in_force: Collection[tuple[str, str]]) -> Iterator[KeyName]:
    """Yield the keys that a job must pass. It is blocked on the first one that refuses it."""
    scope = claim.key_scope.split()
    if claim.key_digest:
        yield from ((claim.key_digest, task, Kind.IDEMPOTENCY) for task in scope)
    if claim.order_digest:
        yield claim.order_digest, scope[-1], Kind.ORDERING
    if claim.is_expired:  # It passes to a child that ends it without running it.
        return
    if in_force:
        holds = _possible_holds(claim.task, claim.queue, claim.limits)
        yield from (name for name in holds if (name[2], name[1]) in in_force)
    if claim.limit_digest:
        yield claim.limit_digest, scope[-1], Kind.LIMIT
    if claim.limits:
        yield from _service_limits(claim.limits)


@lru_cache(1000)
def _possible_holds(task: str, queue: str, limits: str) -> list[KeyName]:
    """Return the pauses and outages that would hold a job. They are needed only while in force."""
    services = limits_of(limits).services
    return [
        named(Kind.QUEUE_PAUSE, queue),
        named(Kind.TASK_PAUSE, task),
        *(named(Kind.SERVICE_PAUSE, service) for service in services),
        *(named(Kind.SERVICE_OUTAGE, service) for service in services),
        named(Kind.OUTAGE, task),
    ]


def _service_limits(limits: str) -> list[KeyName]:
    return [named(Kind.SERVICE_LIMIT, service) for service in limits_of(limits).services]


def _check_keys(
    claims: Sequence[Claim], needs: dict[int, list[KeyName]]
) -> tuple[list[Claim], list[Claim]]:
    """Do the work of `admit`. A job takes all its keys or none."""
    # A new key will probably be held by the first job that needs it.
    needed = {name: [job_id] for job_id, names in reversed(needs.items()) for name in names}
    admitted, duplicates, blocked = [], [], []
    refusing: set[LockedKey] = set()
    not_taken: dict[int, LockedKey] = {}
    with locking.lock(needed=needed) as (keys, now):
        ordering.load_turns(keys)
        by_name = {(key.digest, key.task): key for key in keys}

        for claim in claims:
            own = [by_name[digest, task] for digest, task, _ in needs.get(claim.id, ())]
            if idempotency.check_duplicate(claim, own):
                duplicates.append(claim)
                for key in own:
                    key.drop_holder(claim.id)
            elif closed := next((key for key in own if not key.lets_pass(claim, now)), None):
                blocked.append({"token": claim.token, **_blocked_on(closed, claim, now)})
                refusing.add(closed)
            else:
                admitted.append(claim)
                for key in own:
                    key.take(claim, now)
                continue
            # One of these may have woken the job, and can give the place to its next job.
            not_taken |= {key.row.id: key for key in own}

        transitions.apply(transitions.BLOCK, blocked)
        _skip(duplicates)
        _block_backlog({claim.queue for claim in claims}, refusing, now)
        waking.wake(list(not_taken.values()), now)
    return admitted, duplicates


def _blocked_on(key: LockedKey, job: Claim | Queued, now: float) -> dict[str, Any]:
    expiry = key.expiry(job, now)
    return {"id": job.id, "reason": key.reason, "key_id": key.row.id, "expiry": expiry}


def _skip(duplicates: Sequence[Claim]) -> None:
    if not duplicates:
        return
    rows = [
        {"id": claim.id, "token": claim.token, "reason": DUPLICATE, "original": claim.duplicate_of}
        for claim in duplicates
    ]
    opening.resolve(transitions.apply(transitions.SKIP_DUPLICATE, rows))
    counts = Counter(("finished", claim.queue, "skipped") for claim in duplicates)
    counters.add(counts + Counter(("skipped", claim.task, DUPLICATE) for claim in duplicates))


def _block_backlog(queues: Collection[str], refusing: Collection[LockedKey], now: float) -> None:
    """Block the queued jobs that these keys would refuse. One by one, they would delay others."""
    if not (keys := {key.digest: key for key in refusing if not isinstance(key, IdempotencyKey)}):
        return
    sql = db.dialect()
    found: dict[int, dict[str, Any]] = {}
    for queue in queues:
        head = db.query(
            f"""SELECT id, order_digest, task, limit_digest, limits, budget,
                    window_used + coalesce({sql.age("window_since")}, 0)
                FROM {JOB} {sql.indexed_by(QUEUED_INDEX)}
                WHERE state = 'queued' AND is_brokered = false AND queue = %(queue)s
                    AND cancel = '' AND expires_at IS NULL
                ORDER BY priority DESC, id LIMIT {_BACKLOG_BATCH}""",
            {"queue": queue},
        )
        for job in starmap(Queued, head):
            # The keys are tried in the order of `_keys_needed`.
            holds, services = _shared_digests(job.task, queue, job.limits)
            for digest in job.order_digest, *holds, job.limit_digest, *services:
                if (key := keys.get(digest)) and key.blocks_in_bulk(job, now):
                    found[job.id] = _blocked_on(key, job, now)
                    break
    if found:
        unlocked = db.query(
            f"""SELECT id FROM {JOB}
                WHERE id {sql.among(f"SELECT id FROM {sql.rows(id='bigint')}")} {sql.skip_locked}
            """,
            rows=[{"id": job_id} for job_id in found],
        )
        transitions.apply(transitions.BLOCK_BACKLOG, [found[job_id] for (job_id,) in unlocked])


@lru_cache(1000)
def _shared_digests(task: str, queue: str, limits: str) -> tuple[list[str], list[str]]:
    holds, services = _possible_holds(task, queue, limits), _service_limits(limits)
    return [name[0] for name in holds], [name[0] for name in services]
