"""Cancelling a job, or ending its wait, because a person asked for it."""

from ..core.records import Claim, Outcome
from ..models import Attempt, Job
from ..policy.definitions import find_definition
from ..store import db, outcomes, transitions, wakeups
from . import endings


def cancel(job_id: int, reason: str) -> str | None:
    """
    Cancel a job in the caller's transaction. Return its new state, or None if it had ended.

    A running job is only marked. Its worker stops it at the next heartbeat.
    """
    with db.transaction():
        job = Job.objects.filter(pk=job_id, finished_at=None)
        if not job.update(cancel=reason):
            return None
        # A waiting job is claimed first, so that it ends by the same path as every other job.
        for claim in transitions.claim_by_id(job_id):
            outcomes.record([before_start(claim)])
            _restore_last_start(claim)
        return Job.objects.values_list("state", flat=True).get(pk=job_id)


def _restore_last_start(claim: Claim) -> None:
    """Put back when and where a job last ran, which the claim to cancel it has overwritten."""
    ran = Attempt.objects.filter(job_id=claim.id).exclude(worker=claim.worker)
    started_at, worker = ran.values_list("started_at", "worker").last() or (None, "")
    Job.objects.filter(pk=claim.id).update(attempted_at=started_at, worker=worker)


def run_now(job_id: int) -> bool:
    """Queue a scheduled job at once. Return whether it was scheduled."""
    with db.transaction():
        wakeups.send_on_commit()
        return bool(transitions.apply_to_ids(transitions.RUN_NOW, [job_id]))


def before_start(claim: Claim) -> Outcome:
    """Return the outcome of a claimed job that was cancelled before its handler began."""
    report = endings.cancellation(claim.cancel, has_started=False)
    return endings.decide(report, claim, find_definition(claim.task))
