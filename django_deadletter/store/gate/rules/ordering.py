"""The rules of an `ordering_key`."""

from collections.abc import Iterable

from django.db.models import Q

from ....core.records import Claim, Ending
from ....models.deadletter import UNCLOSED
from ....policy.keys import DEBOUNCED
from ... import db
from ...db import JOB, Prepare
from .base import FINAL_ENDINGS, LockedKey, Queued


class OrderingKey(LockedKey):
    """
    Lets its jobs run one at a time, in the order of their ids.

    It uses `holders` (the job whose turn has begun) and `last_job` (the highest id that has
    passed). A dead job keeps the key until a person replays it or closes its dead letter. The
    key that `debounce` makes is the exception, because a newer request replaces a dead one.

    `store.turns` does `release` and `take` in SQL, for a success whose next job is blocked here.
    """

    reason = "an earlier job with its ordering key comes first"
    released_by = FINAL_ENDINGS
    still_holds = Q(finished_at=None) | Q(dead_letter__state__in=UNCLOSED)

    # The id of the job whose turn it is. `load_turns` sets it.
    turn: int | None = None
    # That job if it is blocked here and could be locked, and whether it is blocked here at all.
    # `lock_turns` sets it, for many keys in one statement.
    to_wake: tuple[list[int], float]

    @classmethod
    def is_released(cls, digest: str, ending: Ending) -> bool:
        return ending in cls.released_by or (ending is Ending.DIE and digest.startswith(DEBOUNCED))

    def lets_pass(self, claim: Claim, now: float) -> bool:
        return claim.id == self.turn

    def take(self, claim: Claim, now: float) -> None:
        super().take(claim, now)
        self.row.last_job = max(self.row.last_job or 0, claim.id)

    def lock_jobs_to_wake(self, now: float, most: int) -> tuple[list[int], float]:
        return self.to_wake

    def blocks_in_bulk(self, job: Queued, now: float) -> bool:
        return job.id != self.turn


def load_turns(keys: Iterable[LockedKey]) -> None:
    """Set the `turn` of each ordering key: its holder, or else its earliest unfinished job."""
    free = {}
    for key in OrderingKey.among(keys):
        if key.row.holders:
            # A holder keeps its turn, also when an earlier job commits late or is replayed.
            key.turn = key.row.holders[0]
        else:
            free[key.row.id] = key
    if free:
        earliest = db.query(
            f"""SELECT v.id, ({earliest_sql("v.digest")})
                FROM {db.dialect().rows(id="bigint", digest="text")}""",
            rows=[{"id": pk, "digest": key.digest} for pk, key in free.items()],
            prepare=Prepare.IF_DEDICATED,
        )
        for pk, job_id in earliest:
            free[pk].turn = job_id


def earliest_sql(digest: str, other_than: str = "0") -> str:
    """Return a query for the id of the earliest unfinished job with an ordering key."""
    # With `=`, the planner may look for it among all jobs, in the order of their ids.
    return f"""SELECT id FROM {JOB}
        WHERE order_digest BETWEEN {digest} AND {digest} AND order_digest > ''
            AND finished_at IS NULL AND id <> {other_than}
        ORDER BY order_digest, id LIMIT 1"""


def lock_turns(keys: Iterable[LockedKey]) -> None:
    """Set the `to_wake` of each ordering key."""
    if not (own := {key.row.id: key for key in OrderingKey.among(keys)}):
        return
    load_turns(own.values())
    sql = db.dialect()
    blocked = f"SELECT id FROM {JOB} WHERE id = v.turn AND blocked_on + 0 = v.id"
    found = db.query(
        f"""SELECT v.id, ({blocked} {sql.skip_locked}), ({blocked}) IS NOT NULL
            FROM {sql.rows(id="bigint", turn="bigint")}""",
        rows=[{"id": pk, "turn": key.turn} for pk, key in own.items()],
        prepare=Prepare.IF_DEDICATED,
    )
    for pk, job_id, is_blocked in found:
        own[pk].to_wake = [job_id] if job_id else [], int(is_blocked)
