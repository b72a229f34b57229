"""Ending a job because a person asked for it."""

from msgspec.structs import replace

from ..core.records import Claim, Ending, Outcome
from ..errors import Cancelled
from ..models import DeadLetter, Job
from ..policy.definitions import find_definition
from ..store import db, outcomes, transitions, wakeups
from .doubts import account_for_doubt
from .failures import describe_loss


def cancel(job_id: int, reason: str) -> str | None:
    """
    In the caller's transaction. Returns the job's state afterwards, or None if it had ended.

    A running job is only marked. Its worker stops it at the next heartbeat.
    """
    with db.transaction():
        job = Job.objects.filter(pk=job_id, finished_at=None)
        if not job.update(cancel=reason):
            return None
        # As a claim, so that it ends by the same path as every other job.
        for claim in transitions.claim_by_id(job_id):
            outcomes.record([ending_for(claim, started=False)])
        return Job.objects.values_list("state", flat=True).get(pk=job_id)


def run_now(job_id: int) -> bool:
    """False unless it was scheduled."""
    with db.transaction():
        wakeups.send_on_commit()
        return bool(transitions.apply_to_ids(transitions.RUN_NOW, [job_id]))


def ending_for(claim: Claim, started: bool, seconds: float = 0.0) -> Outcome:
    definition = find_definition(claim.task)
    reason = f"cancelled: {claim.cancel}"
    ending = Ending.CANCEL if started else Ending.CANCEL_UNSTARTED
    outcome = Outcome(
        claim.id, claim.token, ending, reason=reason, seconds=seconds, is_cancelled=True
    )
    failure = describe_loss(claim.task, Cancelled(reason, reason="cancelled"))
    outcome.failure = failure if started else None
    outcome = account_for_doubt(outcome, claim, definition)
    # Only a success or a skip closes a dead letter. It opens again, with the diagnosis it had.
    letter = DeadLetter.objects.filter(job_id=claim.id)
    diagnosis = letter.values("category", "reason", "error_type", "fingerprint").first()
    if diagnosis and outcome.ending is not Ending.DIE:
        outcome.ending, outcome.owner = Ending.DIE, definition.policy.owner
        outcome.failure = replace(failure, **diagnosis)
    return outcome
