"""What became of a delivery, as plain data that can wait out an outage, and its job's outcome."""

from msgspec import Struct
from msgspec.structs import replace

from ..core.records import Claim, Ending, Failure, Outcome
from ..execution import brokered, cancelling
from ..execution.doubts import account_for_doubt
from ..policy import retries
from .message import Message


class Report(Struct, omit_defaults=True):
    # RETRY stands for every failed attempt, and DEFER for a message that waits unrun.
    ending: Ending
    seconds: float = 0.0
    reason: str = ""
    failure: Failure | None = None
    # When its source will deliver it again, if it will.
    retry_in: float | None = None
    # The process that ran it is gone, and another one reports it.
    is_lost: bool = False
    # An atomic job has written its own success.
    is_recorded: bool = False
    # As in `Outcome`.
    key_use: str = ""
    original: int | None = None

    def outcome(self, claim: Claim, message: Message) -> Outcome | None:
        definition, failure, seconds = message.definition, self.failure, self.seconds
        if self.ending is Ending.CANCEL:
            return cancelling.ending_for(replace(claim, cancel=self.reason), self.is_lost)
        if failure and self.is_lost:
            return brokered.after_loss(claim, failure, seconds, self.retry_in is not None)
        if not failure:
            outcome = Outcome(claim.id, claim.token, self.ending, reason=self.reason)
            outcome.seconds, outcome.is_recorded = seconds, self.is_recorded
            outcome.key_use, outcome.original = self.key_use, self.original
        elif message.is_brokered:
            outcome = brokered.after_failure(claim, definition, failure, seconds, self.retry_in)
        else:
            outcome = retries.rule(definition.policy, claim, failure, seconds)
        if claim.has_effects and not self.is_recorded:
            return account_for_doubt(outcome, claim, definition)
        return outcome
