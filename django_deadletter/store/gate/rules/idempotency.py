"""The rules of an `idempotency_key`."""

import math
from collections.abc import Sequence

from django.db.models import Q

from ....core.records import Claim, Ending, Outcome
from ....models import Key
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

    # `arguments` may be large, so it is read and written apart from the rest of the row.
    stored_use = ""
    new_use = ""

    @property
    def was_used(self) -> bool:
        return bool(vars(self.row)["has_arguments"])

    def room(self, now: float) -> float:
        # After a success every job passes, to be skipped as a duplicate or to die of a conflict.
        return math.inf if self.row.succeeded_by else 1 - len(self.row.holders)

    def release(self, outcome: Outcome, now: float) -> None:
        if outcome.ending is Ending.DIE:
            self.row.failures += 1
        if outcome.id in self.row.holders:
            self.drop_holder(outcome.id)
            self.new_use = outcome.key_use or self.new_use
            if outcome.ending is Ending.SUCCEED:
                self.row.succeeded_by = outcome.id


def load_uses(keys: Sequence[LockedKey]) -> None:
    """Read the `stored_use` of each idempotency key with which a job has succeeded."""
    used = {k.row.pk: k for k in IdempotencyKey.among(keys) if k.row.succeeded_by and k.was_used}
    for pk, arguments in Key.objects.filter(pk__in=used).values_list("pk", "arguments"):
        used[pk].stored_use = arguments


def save_uses(keys: Sequence[LockedKey]) -> None:
    key_uses.write({key.row.pk: key.new_use for key in IdempotencyKey.among(keys) if key.new_use})


def check_duplicate(claim: Claim, keys: Sequence[LockedKey]) -> bool:
    """
    Tell the claim how its key has been used, and return whether to skip the job as a duplicate.

    A duplicate whose arguments may differ goes to a child, which compares by the task's own rules.
    """
    own = IdempotencyKey.among(keys)
    done = next((key for key in own if key.row.succeeded_by), None)
    claim.key_was_used = any(key.was_used for key in own)
    claim.duplicate_of = done.row.succeeded_by if done else None
    return done is not None and key_uses.is_plain_duplicate(claim, done.stored_use)
