"""Letting claimed jobs through, or making them wait."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.records import Claim
from ...models import Job, Key
from .. import counters, db, key_uses, letters, transitions
from ..db import JOB
from ..sessions import Often
from . import rows, rules, waking
from .rules import Kind

DUPLICATE = "duplicate"
# How far down a queue to look for more jobs that would be refused like one just was.
_BACKLOG_BATCH = 5000

# A key's digest, task and kind.
Name = tuple[str, str, str]


def admit(claims: Sequence[Claim]) -> tuple[list[Claim], list[Claim]]:
    """Returns the claims that may run and those skipped as duplicates. The rest are blocked."""
    if not claims:
        return [], []
    pauses = {(kind, task): digest for digest, task, kind in _pauses()}
    # A cancelled job goes through, to a child that will end it without running it.
    gated = {
        claim.id: names
        for claim in claims
        if (claim.key_scope or pauses) and not claim.cancel and (names := [*_names(claim, pauses)])
    }
    admitted, duplicates = _pass(claims, gated) if gated else (list(claims), [])
    # From here on it may read its data, so it must not swallow a newer request.
    if unique := [claim.id for claim in admitted if claim.is_unique]:
        Job.objects.filter(pk__in=unique).update(unique_digest=None)
    return admitted, duplicates


def _pauses() -> list[Name]:
    paused = rows.paused_now(Kind.TASK_PAUSE, Kind.QUEUE_PAUSE)
    return db.query(f"SELECT digest, task, kind {paused}", often=Often.READ)


def _names(claim: Claim, pauses: dict[tuple[str, str], str]) -> Iterator[Name]:
    """The first that refuses is the one that it waits for."""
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


def _pass(claims: Sequence[Claim], gated: dict[int, list[Name]]) -> tuple[list[Claim], list[Claim]]:
    wanted = {name for names in gated.values() for name in names}
    rows.create(wanted)
    admitted, duplicates, skips, blocks = [], [], [], []
    refusing: dict[int, Key] = {}
    passed_over: dict[int, Key] = {}
    with rows.locked({digest for digest, _, _ in wanted}) as keys:
        now, turns = db.now(), rows.next_in_order(keys)
        by_name = {(key.digest, key.task): key for key in keys}

        used = Key.objects.filter(
            pk__in=[k.pk for k in keys if k.succeeded_by and rows.was_used(k)]
        )
        uses = dict(used.values_list("pk", "arguments"))

        def refuses(key: Key, claim: Claim) -> bool:
            if key.kind == Kind.ORDERING:
                return turns[key.digest] != claim.id
            if key.kind == Kind.LIMIT:
                rules.adopt(key, claim.limits, claim.enqueued_at)
            return claim.id not in key.holders and not rules.room(key, now)

        for claim in claims:
            mine = [by_name[digest, task] for digest, task, _ in gated.get(claim.id, ())]
            row = {"id": claim.id, "token": claim.token}
            done = next((key for key in mine if key.succeeded_by), None)
            claim.key_was_used = any(map(rows.was_used, mine))
            claim.duplicate_of = done.succeeded_by if done else None
            # Any other duplicate goes to a child, which compares by the task's own rules.
            if done and key_uses.is_plain_duplicate(claim, uses.get(done.pk, "")):
                duplicates.append(claim)
                skips.append({**row, "reason": DUPLICATE, "original": done.succeeded_by})
                for key in mine:
                    key.holders = [holder for holder in key.holders if holder != claim.id]
            elif busy := next((key for key in mine if refuses(key, claim)), None):
                blocks.append(row | _waiting_for(busy))
                refusing[busy.pk] = busy
            else:
                admitted.append(claim)
                for key in mine:
                    rules.take(key, claim.id, now)
                continue
            # It may have been woken for one of these, whose next job then deserves the place.
            passed_over |= {key.pk: key for key in mine}

        transitions.apply(transitions.BLOCK, blocks)
        letters.resolve(transitions.apply(transitions.SKIP_DUPLICATE, skips))
        counts = Counter(("finished", claim.queue, "skipped") for claim in duplicates)
        counters.add(counts + Counter(("skipped", claim.task, DUPLICATE) for claim in duplicates))
        if crowded := [key for key in refusing.values() if key.kind != Kind.IDEMPOTENCY]:
            _sweep({claim.queue for claim in claims}, crowded, turns)
        waking.wake(list(passed_over.values()), now)
    return admitted, duplicates


def _waiting_for(key: Key) -> dict[str, Any]:
    return {"reason": rules.REASONS[Kind(key.kind)], "key_id": key.pk}


def _sweep(queues: set[str], crowded: list[Key], turns: dict[str, int]) -> None:
    """Block a backlog in bulk. Claimed and refused one by one, it would hold up other jobs."""
    sql = db.dialect()
    refusing = {
        (key.kind, key.task if key.kind.endswith("pause") else key.digest): key for key in crowded
    }
    found: dict[int, Key] = {}
    for queue in queues:
        head = db.query(
            f"""SELECT id, order_digest, task, limit_digest {transitions.queued(sql)}
                AND queue = %(queue)s AND cancel = ''
                ORDER BY priority DESC, id LIMIT {_BACKLOG_BATCH}""",
            {"queue": queue},
        )
        for job_id, order, task, limit in head:
            key = (
                (turns.get(order) != job_id and refusing.get((Kind.ORDERING, order)))
                or refusing.get((Kind.QUEUE_PAUSE, queue))
                or refusing.get((Kind.TASK_PAUSE, task))
                or refusing.get((Kind.LIMIT, limit))
            )
            if key:
                found[job_id] = key
    if found:
        free = db.query(
            f"""SELECT job.id FROM {JOB} AS job
                WHERE id IN (SELECT id FROM {sql.rows(id="bigint")}) {sql.skip_locked}""",
            rows=[{"id": job_id} for job_id in found],
        )
        transitions.apply(
            transitions.BLOCK_BACKLOG, [{"id": n} | _waiting_for(found[n]) for (n,) in free]
        )
