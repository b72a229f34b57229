"""What an effect with an unknown outcome does to the outcome of its attempt."""

from msgspec.structs import replace

from ..core.records import Claim, Ending, Outcome
from ..errors import Category, EffectInDoubt
from ..models import Effect
from ..policy.definitions import Definition
from ..store import db, effects
from .failures import describe_loss, fingerprint

State = Effect.State
# These stop a job before it comes to the doubt, and need an answer of their own first.
_STOPPED_EARLIER = (Category.EFFECT_CHANGED, Category.KEY_CONFLICT)


def in_doubt(name: str) -> EffectInDoubt:
    message = f"The effect {name!r} began, and nobody knows whether it happened."
    return EffectInDoubt(message, reason=f"effect {name!r} in doubt")


def account_for_doubt(outcome: Outcome, claim: Claim, definition: Definition) -> Outcome:
    """A job with an unsettled effect may only go on if a later attempt could settle it."""
    if outcome.ending in (Ending.HAND_BACK, Ending.DEFER, Ending.DUPLICATE):
        return outcome
    if outcome.failure and outcome.failure.category in _STOPPED_EARLIER:
        return replace(outcome, ending=Ending.DIE)
    unsettled = effects.of_job(claim, definition.names).filter(state=State.STARTED)
    if outcome.ending is Ending.CANCEL_UNSTARTED:  # Another job with its key may be at work.
        unsettled = unsettled.filter(job_id=claim.id)
    if outcome.ending is Ending.RETRY:
        unsettled = unsettled.filter(can_settle_itself=False)
    if not (names := db.patiently(lambda: list(unsettled.values_list("name", flat=True)[:1]))):
        return outcome

    failure = describe_loss(claim.task, in_doubt(names[0]))
    if cause := outcome.failure:
        # What went wrong stays the error on record, because it tells a person where to look.
        reason = failure.reason
        if cause.category != Category.EFFECT_IN_DOUBT:
            reason = f"{reason} after {cause.reason}"
        group = fingerprint(failure.fingerprint, cause.fingerprint)
        failure = replace(cause, category=failure.category, reason=reason, fingerprint=group)
    owner = definition.policy.owner
    return replace(
        outcome, ending=Ending.DIE, reason=failure.reason, owner=owner, failure=failure, delay=0.0
    )
