"""
How an attempt ends: from a report of what happened to the transition of its job.

Everything that ran or lost an attempt calls `decide`: a worker's child, its supervisor, the reaper,
a bridge and a dry run.
"""

from collections.abc import Callable

from django.db.models import QuerySet
from msgspec import Struct
from msgspec.structs import replace

from ..core.records import Claim, Ending, Failure, Outcome, Symptom
from ..core.timings import timings
from ..errors import Cancelled, Category, EffectInDoubt, OutcomeUnknown, UnknownTask
from ..models import DeadLetter, Effect, Job
from ..payloads.envelopes import Envelope
from ..policy import retries
from ..policy.definitions import Definition
from ..policy.options import Policy, for_one_run
from ..store import journals
from ..store.connections import shared
from .failures import describe_loss, fingerprint

# These failures stop a job before it comes to an effect in doubt, and need an answer first.
_STOPPED_BEFORE_DOUBT = (Category.EFFECT_CHANGED, Category.KEY_CONFLICT)
# With these endings the handler has not run to any result, so a doubt changes nothing.
_UNDECIDED = (Ending.HAND_BACK, Ending.DEFER, Ending.DUPLICATE, Ending.SUSPECT)


class AttemptReport(Struct, omit_defaults=True, gc=False):
    """What happened in one attempt. It is plain data, so a bridge can keep it during an outage."""

    # Here RETRY means only "failed": `decide` may turn it into DIE or SKIP. DEFER is for a bridge's
    # message that waits unrun.
    ending: Ending
    seconds: float = 0.0
    reason: str = ""
    failure: Failure | None = None
    # For a brokered job: the seconds until its broker delivers it again, or None if it will not.
    retry_in: float | None = None
    # The process that ran the attempt is gone, and another one reports it.
    is_lost: bool = False
    # For a lost attempt: the seconds since its last sign of life, and whether other jobs were
    # lost with it.
    lost_ago: float = 0.0
    is_shared_loss: bool = False
    # The attempt knows that none of the job's effects is in doubt.
    has_no_doubt: bool = False
    # These are as in `Outcome`.
    is_recorded: bool = False
    key_use: str = ""
    original: int | None = None
    result: str = ""
    log: str = ""
    done_effects: tuple[int, ...] = ()
    entry: int | None = None

    @classmethod
    def of_loss(
        cls, failure: Failure, seconds: float, *, ago: float = 0.0, is_shared: bool = False
    ) -> "AttemptReport":
        """Report an attempt that crashed or was stopped at its time-out."""
        report = cls(Ending.RETRY, seconds, failure=failure, retry_in=0.0, is_lost=True)
        return replace(report, lost_ago=ago, is_shared_loss=is_shared)

    def as_outcome(self, claim: Claim) -> Outcome:
        """Return the outcome that takes this report as it stands."""
        return Outcome(
            claim.id,
            claim.token,
            self.ending,
            self.result,
            self.reason,
            failure=self.failure,
            seconds=self.seconds,
            is_recorded=self.is_recorded,
            key_use=self.key_use,
            original=self.original,
            entry=self.entry,
        )


def decide(
    report: AttemptReport,
    claim: Claim,
    definition: Definition | None,
    before_queries: Callable[[], None] | None = None,
) -> Outcome:
    """
    Return the outcome of an attempt.

    A caller that must not load the task passes no `definition`. The default policy then applies,
    and the database is not asked. `before_queries` is called once the project's code has run.
    """
    outcome = _outcome(report, claim, definition, before_queries)
    if report.log and (outcome.failure or (definition and definition.policy.keep_log)):
        outcome.log = report.log
    if outcome.symptom and definition:
        outcome.limits = definition.policy.limits
    # Any other job can run again, where a doubt is better than a done effect with no result.
    if report.done_effects and outcome.ending in (Ending.SUCCEED, Ending.SKIP):
        outcome.done_effects = report.done_effects
    return outcome


def _outcome(
    report: AttemptReport,
    claim: Claim,
    definition: Definition | None,
    before_queries: Callable[[], None] | None,
) -> Outcome:
    if definition and report.ending is Ending.CANCEL:
        return _after_cancellation(report, claim, definition)
    if report.failure:
        policy = for_one_run(definition.policy, claim.overrides) if definition else Policy()
        outcome = _after_failure(report, report.failure, claim, policy)
        if not definition:  # Only the task's own policy can allow it to wait.
            outcome.symptom = None
    else:
        outcome = report.as_outcome(claim)
    # The claim of a lost attempt is from before any effect that the attempt began.
    may_have_doubt = (claim.has_effects or report.is_lost) and not report.has_no_doubt
    if definition and may_have_doubt and not report.is_recorded:
        if before_queries:
            before_queries()
        return _after_doubt(outcome, claim, definition)
    return outcome


def cancellation(reason: str, *, has_started: bool, seconds: float = 0.0) -> AttemptReport:
    """Report an attempt that a person has stopped, or prevented."""
    return AttemptReport(Ending.CANCEL, seconds, reason, is_lost=has_started)


def cancelled_because(reason: str) -> str:
    return f"cancelled: {reason}"


def plain_cancellation(report: AttemptReport, claim: Claim) -> Outcome:
    """Return a cancelled job's outcome, before its effects and its dead letter are looked at."""
    reason = cancelled_because(report.reason)
    ending = Ending.CANCEL if report.is_lost else Ending.CANCEL_UNSTARTED
    return replace(report.as_outcome(claim), ending=ending, reason=reason, is_cancelled=True)


def in_doubt(name: str) -> EffectInDoubt:
    message = f"The effect {name!r} began, and nobody knows whether it happened."
    return EffectInDoubt(message, reason=f"effect {name!r} in doubt")


def _after_failure(
    report: AttemptReport, failure: Failure, claim: Claim, policy: Policy
) -> Outcome:
    """Decide whether a failed attempt is retried, and when."""
    if report.is_shared_loss:
        # Any of the jobs may have been the cause, so the attempt counts for none of them.
        return Outcome(claim.id, claim.token, Ending.SUSPECT, failure=failure)
    if not claim.is_brokered:
        return retries.apply_policy(policy, claim, failure, report.seconds, report.lost_ago)

    # A brokered job is retried by its broker, and not by the policy.
    outcome = replace(report.as_outcome(claim), reason=failure.reason)
    budget, retry_in = retries.count_failure(claim.budget, failure), report.retry_in
    if report.is_lost:
        replays, envelope = Job.objects.values_list("replays", "envelope").get(pk=claim.id)
        if replays and failure.category == Category.WORKER_LOST:
            message = f"Its replay started and never answered. {failure.message}"
            failure = describe_loss(claim.task, OutcomeUnknown(message, reason="outcome unknown"))
            # Even a best-effort job dies here, because a person asked for this run.
            return _died(outcome, failure, policy)
        if replays or budget.failures[failure.category] >= _most_deliveries(envelope):
            retry_in = None
    if retry_in is None:
        return retries.give_up(policy, outcome)
    # If the broker's retry has not come by then, the outbox sends the job.
    outcome.delay, outcome.budget = max(retry_in, 0.0) + timings().message_lost, budget.dump()
    return outcome


def _after_cancellation(report: AttemptReport, claim: Claim, definition: Definition) -> Outcome:
    outcome = plain_cancellation(report, claim)
    failure = describe_loss(claim.task, Cancelled(outcome.reason, reason="cancelled"))
    if report.is_lost:
        outcome.failure = failure
    outcome = _after_doubt(outcome, claim, definition)
    # Only a success or a skip closes a dead letter. It opens again, with the diagnosis it had.
    letter = DeadLetter.objects.filter(job_id=claim.id)
    with shared.borrow():
        diagnosis = letter.values("category", "reason", "error_type", "fingerprint").first()
    if diagnosis and outcome.ending is not Ending.DIE:
        outcome.ending, outcome.owner = Ending.DIE, definition.policy.owner
        outcome.failure = replace(failure, **diagnosis)
    return outcome


def _after_doubt(outcome: Outcome, claim: Claim, definition: Definition) -> Outcome:
    """Make a job with an effect in doubt a dead letter, unless a retry could settle the effect."""
    if outcome.ending in _UNDECIDED:
        return outcome
    if outcome.failure and outcome.failure.category in _STOPPED_BEFORE_DOUBT:
        return replace(outcome, ending=Ending.DIE)
    unsettled = journals.of_job(claim, definition.names).filter(state=Effect.State.STARTED)
    if outcome.ending is Ending.CANCEL_UNSTARTED:  # Another job with its key may be at work.
        unsettled = unsettled.filter(job_id=claim.id)
    name = None
    if outcome.ending is Ending.RETRY or outcome.symptom:
        name = _first_name(unsettled.filter(can_settle_itself=False))
    # The other doubts end a job only if it is not retried. An outage may still hold it.
    may_wait = outcome.symptom and not name
    if outcome.ending is not Ending.RETRY:
        name = name or _first_name(unsettled)
    if not name:
        return outcome
    if not may_wait:
        is_down = (cause := outcome.own_failure) and cause.category in retries.OF_AN_OUTAGE
        outcome = replace(outcome, symptom=Symptom.DOUBT if is_down else None)

    failure = describe_loss(claim.task, in_doubt(name))
    if cause := outcome.failure:
        # What went wrong stays the error on record, because it tells a person where to look.
        reason = failure.reason
        if cause.category != Category.EFFECT_IN_DOUBT:
            reason = f"{reason} after {cause.reason}"
        group = fingerprint(failure.fingerprint, cause.fingerprint)
        failure = replace(cause, category=failure.category, reason=reason, fingerprint=group)
    return _died(outcome, failure, definition.policy)


def _first_name(found: QuerySet[Effect]) -> str | None:
    return shared.patiently(lambda: journals.first_name(found))


def _died(outcome: Outcome, failure: Failure, policy: Policy) -> Outcome:
    outcome = replace(outcome, ending=Ending.DIE, owner=policy.owner, delay=0.0)
    return replace(outcome, failure=failure, reason=failure.reason)


def _most_deliveries(envelope: str | None) -> int:
    try:
        return Envelope.load(envelope or "").deliveries
    except UnknownTask:
        return 1
