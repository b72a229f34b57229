"""What the gate asks of every kind of key."""

import math
from collections.abc import Collection, Iterable
from typing import ClassVar, Self

from django.db.models import Q
from msgspec import Struct

from ....core.records import Claim, Ending, Outcome
from ... import db
from ...db import JOB, Prepare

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
    # What to write to `arguments`, if anything.
    new_use: str | None = None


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

    def lock_jobs_to_wake(self, now: float, most: int) -> tuple[list[int], float]:
        """Lock up to `most` of the blocked jobs that may wake. Return them, and how many may."""
        if not (room := self.room(now)):
            return [], 0
        # Longest blocked first, so that a breaker probes with a different job each time.
        order = "state_changed_at" if self.row.paused_at is not None else "priority DESC, id"
        found = db.query(
            f"""SELECT id FROM {JOB} WHERE state = 'blocked' AND blocked_on = %(key)s
                ORDER BY {order} LIMIT %(limit)s {db.dialect().skip_locked}""",
            {"key": self.row.id, "limit": int(min(room, most))},
            prepare=Prepare.IF_DEDICATED,
        )
        return [job_id for (job_id,) in found], room

    def backlog(self) -> tuple[str, str] | None:
        """Return the column and value of the queued jobs to block in bulk after one is refused."""
        return None

    def blocks_in_bulk(self, job_id: int) -> bool:
        """Return whether this job of the `backlog` would be refused too."""
        return True
