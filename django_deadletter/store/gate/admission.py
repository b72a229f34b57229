"""Letting claimed jobs pass the gate, or blocking them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ...core.records import Claim
from ...models import Job, Key
from .. import counters, db, transitions
from ..db import JOB, QUEUED_INDEX, Prepare
from ..dead_letters import opening
from . import locking, waking
from .locking import KeyName
from .rules import LockedKey, idempotency, ordering, pause

DUPLICATE = "duplicate"
# How far down a queue to look for more jobs that a key would refuse.
_BACKLOG_BATCH = 5000

Kind = Key.Kind


def admit(claims: Sequence[Claim]) -> tuple[list[Claim], list[Claim]]:
    """Return the claims that may run and those skipped as duplicates. Block the rest."""
    if not claims:
        return [], []
    pauses = _pauses_in_force()
    needs: dict[int, list[KeyName]] = {}
    for claim in claims:
        # A cancelled job passes, to a child that ends it without running it.
        is_gated = (claim.key_scope or pauses) and not claim.cancel
        if is_gated and (names := list(_keys_needed(claim, pauses))):
            needs[claim.id] = names
    admitted, duplicates = _check_keys(claims, needs) if needs else (list(claims), [])
    # An admitted job may read its data at any moment, so it must not absorb a newer enqueue.
    if unique := [claim.id for claim in admitted if claim.is_unique]:
        Job.objects.filter(pk__in=unique).update(unique_digest=None)
    return admitted, duplicates


def _pauses_in_force() -> dict[tuple[str, str], str]:
    """Return the digest of each pause, by its kind and the name of its task or queue."""
    rows = db.query(pause.all_in_force_sql(), prepare=Prepare.IF_DEDICATED)
    return {(kind, name): digest for kind, name, digest in rows}


def _keys_needed(claim: Claim, pauses: dict[tuple[str, str], str]) -> Iterator[KeyName]:
    """Yield the keys that a job must pass. It is blocked on the first one that refuses it."""
    scope = claim.key_scope.split()
    if claim.key_digest:
        yield from ((claim.key_digest, task, Kind.IDEMPOTENCY) for task in scope)
    if claim.order_digest:
        yield claim.order_digest, scope[-1], Kind.ORDERING
    for kind, name in (Kind.QUEUE_PAUSE, claim.queue), (Kind.TASK_PAUSE, claim.task):
        if digest := pauses.get((kind, name)):
            yield digest, name, kind
    if claim.limit_digest:
        yield claim.limit_digest, scope[-1], Kind.LIMIT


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
                blocked.append({"token": claim.token, **_blocked_on(closed, claim.id)})
                refusing.add(closed)
            else:
                admitted.append(claim)
                for key in own:
                    key.take(claim.id, now)
                continue
            # One of these may have woken the job, and can give the place to its next job.
            not_taken |= {key.row.id: key for key in own}

        transitions.apply(transitions.BLOCK, blocked)
        _skip(duplicates)
        _block_backlog({claim.queue for claim in claims}, refusing)
        waking.wake(list(not_taken.values()), now)
    return admitted, duplicates


def _blocked_on(key: LockedKey, job_id: int) -> dict[str, Any]:
    return {"id": job_id, "reason": key.reason, "key_id": key.row.id}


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


def _block_backlog(queues: Collection[str], refusing: Collection[LockedKey]) -> None:
    """Block the queued jobs that these keys would refuse. One by one, they would delay others."""
    if not (keys := {backlog: key for key in refusing if (backlog := key.backlog())}):
        return
    sql = db.dialect()
    found: dict[int, LockedKey] = {}
    for queue in queues:
        head = db.query(
            f"""SELECT id, order_digest, task, limit_digest
                FROM {JOB} {sql.indexed_by(QUEUED_INDEX)}
                WHERE state = 'queued' AND is_brokered = false AND queue = %(queue)s AND cancel = ''
                ORDER BY priority DESC, id LIMIT {_BACKLOG_BATCH}""",
            {"queue": queue},
        )
        for job_id, order, task, limit in head:
            # The keys are tried in the order of `_keys_needed`.
            own = ("order_digest", order), ("queue", queue), ("task", task), ("limit_digest", limit)
            for backlog in own:
                if (key := keys.get(backlog)) and key.blocks_in_bulk(job_id):
                    found[job_id] = key
                    break
    if found:
        unlocked = db.query(
            f"""SELECT id FROM {JOB}
                WHERE id {sql.among(f"SELECT id FROM {sql.rows(id='bigint')}")} {sql.skip_locked}
            """,
            rows=[{"id": job_id} for job_id in found],
        )
        rows = [_blocked_on(found[job_id], job_id) for (job_id,) in unlocked]
        transitions.apply(transitions.BLOCK_BACKLOG, rows)
