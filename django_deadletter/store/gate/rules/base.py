"""What the gate asks of every kind of key."""

import math
from collections.abc import Collection, Iterable
from typing import ClassVar, Self

from django.db.models import Q, QuerySet

from ....core.records import Claim, Ending, Outcome
from ....models import Job, Key

# After these endings a job never runs again. A dead job can, by a replay.
FINAL_ENDINGS = (
    Ending.SUCCEED,
    Ending.SKIP,
    Ending.DUPLICATE,
    Ending.CANCEL,
    Ending.CANCEL_UNSTARTED,
)


class LockedKey:
    """A `Key` row that this transaction has locked. `locking.lock` saves what the rules change."""

    # What a job that is blocked on the key shows as its `reason`.
    reason: ClassVar[str]
    # The endings of an attempt that make its job release the key.
    released_by: ClassVar[Collection[Ending]] = ()
    # The condition on a job for it to stay in `holders`. Maintenance drops the other holders.
    still_holds: ClassVar[Q] = Q()

    def __init__(self, row: Key) -> None:
        self.row = row

    @classmethod
    def among(cls, keys: Iterable["LockedKey"]) -> list[Self]:
        """Return the keys of this kind."""
        return [key for key in keys if isinstance(key, cls)]

    def room(self, now: float) -> float:
        """Return how many more jobs may pass now."""
        raise NotImplementedError

    def lets_pass(self, claim: Claim, now: float) -> bool:
        return claim.id in self.row.holders or bool(self.room(now))

    def take(self, job_id: int, now: float) -> None:
        """Record that a job has passed all its keys and is about to run."""
        if job_id not in self.row.holders:
            self.row.holders = [*self.row.holders, job_id]

    def release(self, outcome: Outcome, now: float) -> None:
        """Record that a job's attempt has ended with one of `released_by`."""
        self.drop_holder(outcome.id)

    def drop_holder(self, job_id: int) -> None:
        self.row.holders = [holder for holder in self.row.holders if holder != job_id]

    def resume(self) -> None:
        """End a pause, or reset a breaker."""
        row = self.row
        row.paused_at, row.paused_until, row.note, row.failures = None, None, "", 0

    def opens_at(self, now: float) -> float:
        """Return the next time at which `room` grows although no job ends."""
        return math.inf

    def jobs_to_wake(self, now: float) -> tuple[QuerySet[Job], float]:
        """Return the blocked jobs in the order in which to wake them, and how many may wake."""
        blocked = Job.objects.filter(state=Job.State.BLOCKED, blocked_on=self.row.pk)
        # Longest blocked first, so that a breaker probes with a different job each time.
        order = ["state_changed_at"] if self.row.paused_at is not None else ["-priority", "id"]
        return blocked.order_by(*order), self.room(now)

    def backlog(self) -> tuple[str, str] | None:
        """Return the column and value of the queued jobs to block in bulk after one is refused."""
        return None

    def blocks_in_bulk(self, job_id: int) -> bool:
        """Return whether this job of the `backlog` would be refused too."""
        return True
