"""The rules of an `idempotency_key`."""

import math
from collections.abc import Sequence

from django.db.models import Q

from ....core.records import Claim, Ending, Outcome
from ... import key_uses
from .base import FINAL_ENDINGS, LockedKey


class IdempotencyKey(LockedKey):
    """
    Lets one job at a time hold the key, through its retries, until a job has succeeded with it.

    It uses `holders` (that job), `succeeded_by`, `failures` (the deaths of its jobs) and
    `arguments` (a `KeyUse`). A task has one row for each of its names, all with one digest.
    """

    reason = "another job holds its key"
    released_by = (*FINAL_ENDINGS, Ending.DIE)
    still_holds = Q(finished_at=None)

    def room(self, now: float) -> float:
        # After a success every job passes, to be skipped as a duplicate or to die of a conflict.
        return math.inf if self.row.succeeded_by else 1 - len(self.row.holders)

    def release(self, outcome: Outcome, now: float) -> None:
        if outcome.ending is Ending.DIE:
            self.row.failures += 1
        if outcome.id in self.row.holders:
            self.drop_holder(outcome.id)
            self.row.new_use = outcome.key_use or self.row.new_use
            if outcome.ending is Ending.SUCCEED:
                self.row.succeeded_by = outcome.id


def check_duplicate(claim: Claim, keys: Sequence[LockedKey]) -> bool:
    """
    Tell the claim how its key has been used, and return whether to skip the job as a duplicate.

    A duplicate whose arguments may differ goes to a child, which compares by the task's own rules.
    """
    for key in keys:  # Other kinds of key have neither a use nor a success.
        claim.key_was_used |= key.stored_use is not None
    for key in keys:
        if key.row.succeeded_by:
            claim.duplicate_of = key.row.succeeded_by
            return key_uses.is_plain_duplicate(claim, key.stored_use or "")
    return False
