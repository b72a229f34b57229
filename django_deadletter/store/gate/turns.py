"""
Claiming the next job of an ordering key in the transaction that ends the one before.

It saves queueing the job, a notification, a claim and a commit. It applies only where a claim would
have got the same job: nothing is queued or paused, and the job needs no other key.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache

from ...core.records import Claim
from .. import db, transitions
from ..db import JOB, Dialect
from .rules import LockedKey, OrderingKey, ordering, pause


@dataclass
class NextTurns:
    """What a worker would claim after it has written its outcomes, and what it has got by then."""

    worker: str
    queues: Collection[str]
    limit: int
    losses: range
    claimed: list[Claim] = field(default_factory=list)


def claim_next(keys: Sequence[LockedKey], turns: NextTurns, now: float) -> list[Claim]:
    """Claim the blocked jobs whose turn has come, and give them their keys."""
    free = {key.digest: key for key in OrderingKey.among(keys) if not key.row.holders}
    if not free or (limit := turns.limit - len(turns.claimed)) <= 0:
        return []
    claims = transitions.claim_picked(
        _statement(db.dialect(), every_queue=not turns.queues),
        *(turns.worker, turns.queues, limit, turns.losses),
        keys=db.to_json([{"id": key.row.id, "digest": key.digest} for key in free.values()]),
    )
    for claim in claims:
        free[claim.order_digest].take(claim.id, now)
    return claims


@cache
def _statement(sql: Dialect, every_queue: bool) -> str:
    picked = f"""SELECT job.id FROM {sql.rows("keys", id="bigint", digest="text")}
        CROSS JOIN {JOB} AS job
        WHERE {sql.matches("job.id", f"({ordering.earliest_sql('v.digest')})")}
            AND blocked_on + 0 = v.id AND v.id + 0 = v.id
            AND key_digest || limit_digest || cancel = '' AND NOT is_brokered
            AND shared_losses BETWEEN %(fewest)s AND %(most)s
            AND {"true" if every_queue else "queue IN (SELECT name FROM queues)"}
            AND ({transitions.peek_sql(sql)}) IS NULL AND NOT EXISTS ({pause.all_in_force_sql()})
        ORDER BY priority DESC, job.id LIMIT %(limit)s {sql.skip_locked}"""
    return transitions.claim_sql(sql, transitions.CLAIM_IN_TURN, every_queue, picked)
