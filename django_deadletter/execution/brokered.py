"""What becomes of a brokered job after a failed attempt. Its source decides about retries."""

import msgspec

from ..core.records import Claim, Ending, Failure, Outcome
from ..core.timings import timings
from ..errors import Category, OutcomeUnknown, UnknownTask
from ..models import Job
from ..payloads.envelopes import Envelope
from ..policy import retries
from ..policy.definitions import Definition, find_definition
from .doubts import account_for_doubt
from .failures import describe_loss


def after_failure(
    claim: Claim, definition: Definition, failure: Failure, seconds: float, retry_in: float | None
) -> Outcome:
    """`retry_in` is when its source will deliver it again. If that never comes, we send it."""
    outcome = Outcome(claim.id, claim.token, Ending.RETRY, reason=failure.reason, seconds=seconds)
    outcome.failure = failure
    if retry_in is None:
        return retries.give_up(definition.policy, outcome, "")
    outcome.delay = max(retry_in, 0.0) + timings().message_lost
    outcome.budget = msgspec.json.encode(retries.charge(claim.budget, failure)).decode()
    return outcome


def after_loss(
    claim: Claim, failure: Failure, seconds: float, may_return: bool = True
) -> Outcome | None:
    """For an attempt that never answered. None if the job is not a brokered one."""
    job = Job.objects.filter(pk=claim.id, is_brokered=True).values_list("replays", "envelope")
    if (found := job.first()) is None:
        return None
    (replays, envelope), definition = found, find_definition(claim.task)
    if replays and failure.category == Category.WORKER_LOST:
        message = f"Its replay started and never answered. {failure.message}"
        failure = describe_loss(claim.task, OutcomeUnknown(message, reason="outcome unknown"))
        outcome = after_failure(claim, definition, failure, seconds, None)
        outcome.ending = Ending.DIE  # Also for a best effort: a person asked for this run.
    else:
        losses = retries.charge(claim.budget, failure).failures[failure.category]
        returns = may_return and not replays and losses < _deliveries(envelope)
        outcome = after_failure(claim, definition, failure, seconds, 0.0 if returns else None)
    return account_for_doubt(outcome, claim, definition)


def _deliveries(envelope: str | None) -> int:
    try:
        return Envelope.load(envelope or "").deliveries
    except UnknownTask:
        return 1
