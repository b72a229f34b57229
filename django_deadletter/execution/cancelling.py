"""Cancelling a job, or ending its wait, because a person asked for it."""

from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from django.db.models import OuterRef, QuerySet, Subquery, TextField, Value
from django.db.models.functions import Coalesce

from ..core.records import Claim, Ending, Outcome
from ..core.text import one_line
from ..models import Attempt, DeadLetter, Effect, Job
from ..models.job import A_PERSON
from ..policy.definitions import find_definition
from ..store import claims, db, journals, outcomes, transitions, wakeups
from ..store.dead_letters import undos
from ..store.sets import id_set, ids_of
from . import endings

_BATCH = 1000
_READ = ("id", "task", "state", "attempts", "key_digest", "has_effects")


def lock(jobs: QuerySet[Job]) -> Sequence[int]:
    """
    Lock those of these jobs that have not ended, and return their ids in order.

    All are locked before any key is, as the gate does. So none starts because another has ended.
    """
    rows = jobs.filter(finished_at=None).order_by("pk").select_for_update(no_key=True)
    return array("q", rows.values_list("pk", flat=True).iterator(10 * _BATCH))


def cancel_locked(job_ids: Sequence[int], reason: str) -> Counter[str]:
    """Cancel jobs that `lock` has returned, a batch at a time. Return how many of each task."""
    tasks, reason = Counter[str](), one_line(" ".join(reason.split()))
    # The newest go first, so that few are woken only to be cancelled.
    for end in range(len(job_ids), 0, -_BATCH):
        batch = job_ids[max(0, end - _BATCH) : end]
        undos.leave_line(batch)
        rows = Job.objects.filter(pk__in=id_set(batch))
        jobs: list[Any] = list(rows.values_list(*_READ, named=True))
        tasks.update(job.task for job in jobs)
        if running := [job.id for job in jobs if job.state == Job.State.RUNNING]:
            Job.objects.filter(pk__in=id_set(running)).update(cancel=reason)
        waiting = [job for job in jobs if job.state != Job.State.RUNNING]
        may_die = _may_die(waiting)
        ended = partial(Outcome, reason=endings.cancelled_because(reason), is_cancelled=True)
        plain = [ended(j.id, 0, Ending.CANCEL_UNSTARTED) for j in waiting if j.id not in may_die]
        outcomes.record(plain, is_claimed=False)
        if may_die:
            # A dead letter needs an attempt, and so a claim.
            outcomes.record([*map(before_start, claims.take_to_cancel(may_die, reason))])
        if claimed := may_die | {job.id for job in waiting if job.attempts}:
            _restore_last_starts(claimed)
    return tasks


def _may_die(jobs: Sequence[Any]) -> set[int]:
    """Return the ids of those of these jobs that have an effect in doubt or a dead letter."""
    ids = {job.id for job in jobs}
    begun = journals.in_doubt_of(job for job in jobs if job.has_effects or job.key_digest)
    letters = DeadLetter.objects.filter(job_id__in=id_set(ids))
    return ids & {*ids_of(begun, "job_id"), *ids_of(letters, "job_id")}


def _restore_last_starts(job_ids: Collection[int]) -> None:
    """Put back when and where jobs last ran, which later claims may have overwritten."""
    ran = Attempt.objects.filter(job=OuterRef("pk")).exclude(worker=A_PERSON).order_by("-number")
    Job.objects.filter(pk__in=id_set(job_ids)).update(
        attempted_at=Subquery(ran.values("started_at")[:1]),
        worker=Coalesce(Subquery(ran.values("worker")[:1]), Value("", TextField())),
    )


def run_now(job_id: int) -> bool:
    """Queue a job that is scheduled or asleep at once. Return whether it was."""
    with db.transaction():
        wakeups.send_on_commit()
        if sleep_of(job_id).update(due_at=db.now() - 1):
            return bool(transitions.apply_to_ids(transitions.WAKE, [job_id]))
        return bool(transitions.apply_to_ids(transitions.RUN_NOW, [job_id]))


def sleep_of(job_id: int) -> QuerySet[Effect]:
    """Return the sleep that a job waits in, if it does."""
    waits_in = Job.objects.filter(pk=job_id).values("waits_in")
    return Effect.objects.filter(pk__in=waits_in, kind=Effect.Kind.SLEEP)


def before_start(claim: Claim) -> Outcome:
    """Return the outcome of a claimed job that was cancelled before its handler began."""
    report = endings.cancellation(claim.cancel, has_started=False)
    return endings.decide(report, claim, find_definition(claim.task))
