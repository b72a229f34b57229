"""Remove one job's data for a data-protection request, and keep the fact that it ran."""

from dataclasses import dataclass

from django.db.models import Q, QuerySet
from django.utils.translation import gettext as _

from ..models import Attempt, AuditEvent, DeadLetter, Effect, Job, Tag
from ..models.deadletter import LetterState
from ..policy.definitions import find_definition
from ..store import audit, db, journals
from ..store.audit import Actor
from ..store.dead_letters import erasing, replays
from . import auditing, redacted, roles
from .exceptions import Refused


@dataclass(frozen=True)
class Erasure:
    """What erasing a job would remove."""

    job: int
    task: str
    state: str
    letter: int | None
    # An open dead letter could only be replayed with no arguments, so it is dismissed.
    dismisses: bool
    # How many rows of each kind lose their text.
    attempts: int
    effects: int
    tags: int
    edits: int


def preview(job_id: int) -> Erasure:
    """Return what `erase` would remove, or raise `Refused` where `erase` would."""
    return _plan(_find(job_id))


def erase(job_id: int, *, user: roles.User, reason: str) -> AuditEvent:
    roles.require(user, roles.ERASE)
    reason = auditing.checked_reason(reason)
    with db.transaction():
        erasing.lock(job_id)
        job = _find(job_id)
        roles.require_for_job(user, roles.ERASE, job_id)
        plan = _plan(job)
        reason = redacted.opened(job)[1].text(reason)
        if plan.letter and plan.dismisses:
            replays.move([plan.letter], LetterState.OPEN, LetterState.DISMISSED)
        erasing.erase_journal(job, _effects(job))
        erasing.erase(job)
        return audit.record_one(
            AuditEvent.Action.ERASE,
            task=job.task,
            job_id=job.pk,
            letter_id=plan.letter,
            actor=Actor.of(user),
            reason=reason,
            details={"tasks": {job.task: 1}, "job": job.pk},
        )


def _find(job_id: int) -> Job:
    if job := Job.objects.filter(pk=job_id).first():
        return job
    raise Refused(_("There is no job %(id)s.") % {"id": job_id})


def _effects(job: Job) -> QuerySet[Effect]:
    return journals.of_job(job, find_definition(job.task).names)


def _plan(job: Job) -> Erasure:
    letter = DeadLetter.objects.filter(job=job).first()
    if not job.finished_at:
        raise Refused(_("Job %(id)s has not finished. Wait for it, or cancel it.") % {"id": job.pk})
    if letter and letter.state == LetterState.REPLAYING:
        text = _("A replay has job %(id)s. Wait for that replay, or cancel it.")
        raise Refused(text % {"id": job.pk})
    recorded = _effects(job)
    if job.key_digest and recorded.exclude(result="").exists():
        tasks = journals.task_names(job, find_definition(job.task).names)
        sharing = Job.objects.filter(key_digest=job.key_digest, key_digest__gt="", task__in=tasks)
        may_run = Q(finished_at=None) | Q(dead_letter__state__in=["open", "replaying"])
        if other := sharing.filter(may_run).exclude(pk=job.pk).values_list("pk", flat=True).first():
            text = _("Job %(id)s has the same key, may still run, and needs its effects.")
            raise Refused(text % {"id": other})
    return Erasure(
        job.pk,
        job.task,
        job.state,
        letter.pk if letter else None,
        dismisses=bool(letter and letter.state == LetterState.OPEN),
        attempts=Attempt.objects.filter(job=job).count(),
        effects=recorded.count(),
        tags=Tag.objects.filter(job=job).count(),
        edits=erasing.edits(job.pk).count(),
    )
