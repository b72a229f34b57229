"""What the gate asks of every kind of key."""

import math
from collections.abc import Collection, Iterable
from typing import ClassVar, Self

from django.db.models import Q
from msgspec import Struct

from ....core.records import Claim, Ending, Outcome
from ... import db
from ...db import JOB, Prepare
from ...picking import fairness
from ...picking.fairness import Place

# After these endings a job never runs again. A dead job can, by a replay.
FINAL_ENDINGS = (
    Ending.SUCCEED,
    Ending.SKIP,
    Ending.DUPLICATE,
    Ending.CANCEL,
    Ending.CANCEL_UNSTARTED,
)


class KeyRow(Struct, omit_defaults=True, gc=False):
    """The columns of a `Key` that the rules may change. They replace a list, and never edit it."""

    id: int
    holders: list[int] = []
    starts: list[list[float]] = []
    succeeded_by: int | None = None
    last_job: int | None = None
    limits: str = ""
    limits_at: float = 0.0
    failures: int = 0
    paused_at: float | None = None
    paused_until: float | None = None
    note: str = ""
    check_at: float | None = None
    breaker: str = ""
    last_turn: str = ""
    # What to write to `arguments`, if anything.
    new_use: str | None = None


class Queued(Struct, gc=False):
    """What the gate needs to know of a queued job to block it without a claim."""

    id: int
    order_digest: str
    task: str
    limit_digest: str
    limits: str
    budget: str
    window_used: float
    is_brokered: bool = False


class LockedKey:
    """A `Key` row that this transaction has locked. `locking.lock` saves what the rules change."""

    # What a job that is blocked on the key shows as its `reason`.
    reason: ClassVar[str]
    # The endings of an attempt that make its job release the key.
    released_by: ClassVar[Collection[Ending]] = ()
    # The condition on a job for it to stay in `holders`. Maintenance drops the other holders.
    still_holds: ClassVar[Q] = Q()

    def __init__(self, digest: str, task: str, row: KeyRow, stored_use: str | None = None) -> None:
        self.digest, self.task, self.row = digest, task, row
        # The row's `arguments`, or None. They may be large, so this is "" until a job succeeds.
        self.stored_use = stored_use

    @classmethod
    def among(cls, keys: Iterable["LockedKey"]) -> list[Self]:
        """Return the keys of this kind."""
        return [key for key in keys if isinstance(key, cls)]

    def room(self, now: float) -> float:
        """Return how many more jobs may pass now."""
        raise NotImplementedError

    def lets_pass(self, claim: Claim, now: float) -> bool:
        return claim.id in self.row.holders or bool(self.room(now))

    def take(self, claim: Claim, now: float) -> None:
        """Record that a job has passed all its keys and is about to run."""
        self.add_holder(claim.id)

    def release(self, outcome: Outcome, now: float) -> None:
        """Record that a job's attempt has ended with one of `released_by`."""
        self.drop_holder(outcome.id)

    def add_holder(self, job_id: int) -> None:
        if job_id not in self.row.holders:
            self.row.holders = [*self.row.holders, job_id]

    def drop_holder(self, job_id: int) -> None:
        self.row.holders = [holder for holder in self.row.holders if holder != job_id]

    def resume(self) -> None:
        """End a pause, or reset a breaker."""
        row = self.row
        row.paused_at, row.paused_until, row.note, row.failures = None, None, "", 0
        row.breaker = ""

    def opens_at(self, now: float) -> float:
        """Return the next time at which `room` grows although no job ends."""
        return math.inf

    def lock_jobs_to_wake(self, now: float, most: int) -> tuple[list[int], float]:
        """Lock up to `most` of the blocked jobs that may wake. Return them, and how many may."""
        if not (room := self.room(now)):
            return [], 0
        return self._lock_next(int(min(room, most))), room

    def _lock_next(self, limit: int) -> list[int]:
        """Lock the next blocked jobs: the most urgent first, and with the fair keys in turns."""
        places = self._lock_blocked(limit)
        places = fairness.in_turns(
            places, fairness.AT_THE_GATE, {"key": self.row.id}, self.row.last_turn
        )
        self.row.last_turn = fairness.last_turn(places) or self.row.last_turn
        return [place.id for place in places]

    def _lock_blocked(
        self,
        limit: int,
        condition: str = "true",
        order: str = "priority DESC, id",
        prepare: Prepare | None = Prepare.IF_DEDICATED,
    ) -> list[Place]:
        found = db.query(
            f"""SELECT id, priority, fair_digest FROM {JOB}
                WHERE state = 'blocked' AND blocked_on = %(key)s AND {condition}
                ORDER BY {order} LIMIT %(limit)s {db.dialect().skip_locked}""",
            {"key": self.row.id, "limit": limit},
            prepare=prepare,
        )
        return [Place(*row) for row in found]

    def blocks_in_bulk(self, job: Queued, now: float) -> bool:
        """Return whether a queued job that needs this key would be refused too."""
        return True

    def expiry(self, job: Claim | Queued, now: float) -> float | None:
        """Return when a job that this key refuses has to give up, or None if it may wait."""
        return None
