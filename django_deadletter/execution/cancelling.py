"""Cancelling a job, or ending its wait, because a person asked for it."""

from collections.abc import Collection, Sequence

from django.db.models import OuterRef, Subquery, TextField, Value
from django.db.models.functions import Coalesce

from ..core.records import Claim, Outcome
from ..models import Attempt, DeadLetter, Effect, Job
from ..models.job import A_PERSON
from ..policy.definitions import find_definition
from ..store import db, effects, outcomes, transitions, wakeups
from ..store.dead_letters import undos
from ..store.sets import id_set, ids_of
from . import endings


def cancel(job_id: int, reason: str) -> str | None:
    """
    Cancel a job in the caller's transaction. Return its new state, or None if it had ended.

    A running job is only marked. Its worker stops it at the next heartbeat.
    """
    with db.transaction():
        if not cancel_all([job_id], reason):
            return None
        return Job.objects.values_list("state", flat=True).get(pk=job_id)


def cancel_all(job_ids: Collection[int], reason: str) -> int:
    """
    Cancel jobs in the caller's transaction, and return how many had not ended.

    They end together, so that none is let through by the end of another.
    """
    with db.transaction():
        jobs = Job.objects.filter(pk__in=id_set(job_ids), finished_at=None)
        if count := jobs.update(cancel=reason):
            undos.leave_line(job_ids)
            # A waiting job is claimed first, so that it ends by the same path as every other job.
            claims = [claim for job_id in job_ids for claim in transitions.claim_by_id(job_id)]
            outcomes.record(_before_starts(claims))
            _restore_last_starts([claim.id for claim in claims])
        return count


def _before_starts(claims: Sequence[Claim]) -> list[Outcome]:
    """Return `before_start` of each claim. Most need no query of their own, and locks are held."""
    owners = [effects.owner_of(claim) for claim in claims]
    begun = Effect.objects.filter(owner__in=owners, state=Effect.State.STARTED)
    letters = DeadLetter.objects.filter(job_id__in=id_set(claim.id for claim in claims))
    may_die = {*ids_of(begun, "job_id"), *ids_of(letters, "job_id")}
    return [
        before_start(claim)
        if claim.id in may_die
        else endings.plain_cancellation(
            endings.cancellation(claim.cancel, has_started=False), claim
        )
        for claim in claims
    ]


def _restore_last_starts(job_ids: Collection[int]) -> None:
    """Put back when and where jobs last ran, which the claims to cancel them have overwritten."""
    ran = Attempt.objects.filter(job=OuterRef("pk")).exclude(worker=A_PERSON).order_by("-number")
    Job.objects.filter(pk__in=id_set(job_ids)).update(
        attempted_at=Subquery(ran.values("started_at")[:1]),
        worker=Coalesce(Subquery(ran.values("worker")[:1]), Value("", TextField())),
    )


def run_now(job_id: int) -> bool:
    """Queue a scheduled job at once. Return whether it was scheduled."""
    with db.transaction():
        wakeups.send_on_commit()
        return bool(transitions.apply_to_ids(transitions.RUN_NOW, [job_id]))


def before_start(claim: Claim) -> Outcome:
    """Return the outcome of a claimed job that was cancelled before its handler began."""
    report = endings.cancellation(claim.cancel, has_started=False)
    return endings.decide(report, claim, find_definition(claim.task))
