"""Cancel one job, or run it before its time."""

from collections.abc import Callable

from django.utils.translation import gettext as _

from ..core.text import one_line
from ..execution import cancelling
from ..models import AuditEvent, Effect, Job
from ..policy.definitions import find_definition
from ..store import audit, db, effects, leases
from ..store.audit import Actor
from . import auditing, redacted, roles
from .exceptions import Refused


def preview_cancel(job: Job) -> list[str]:
    """Return what would happen, in sentences, or raise `Refused` if it cannot be done."""
    if job.finished_at:
        raise Refused(_("Job %(id)s has already ended.") % {"id": job.pk})
    if job.cancel:
        raise Refused(_("Job %(id)s is already being stopped.") % {"id": job.pk})
    if job.is_brokered:
        told = [_("It will not start again. Its own queue's worker finishes a run that has begun.")]
    elif job.state == Job.State.RUNNING:
        told = [_("It is running."), *how_it_stops(job)]
        if db.dialect() is db.SQLITE and find_definition(job.task).policy.atomic:
            told.append(
                _(
                    "It is atomic, so it holds SQLite's write lock while it runs. Until it ends, "
                    "the cancellation cannot be stored."
                )
            )
    else:
        told = [_("It will not run. If it starts before you confirm, its process is stopped.")]
    told.append(
        _(
            "An effect that this job has begun and not finished is then in doubt: it ends as a "
            "dead letter, until a person records whether the effect happened."
        )
    )
    begun = effects.of_job(job, find_definition(job.task).names).filter(state=Effect.State.STARTED)
    if count := begun.count():
        told.append(_("Effects that are unfinished now: %(count)s.") % {"count": count})
    if job.replays:
        told.append(_("It is being replayed, so its dead letter is opened again."))
    return told


def how_it_stops(job: Job) -> list[str]:
    """Return how a worker of ours stops a running job that is cancelled, in sentences."""
    if (neighbours := leases.neighbours(job.worker, job.pk)) is None:
        return [_("Its worker stops its process at the next heartbeat.")]
    return [
        _(
            "Its worker runs several jobs in one process, and a thread cannot be stopped alone. So "
            "it runs on until the other jobs of its process have ended, or for the worker's "
            "--grace (25 seconds by default)."
        ),
        _(
            "Those that still run then are stopped too, which leaves their unfinished effects in "
            "doubt. They start again without spending an attempt. Other jobs in its process at "
            "the last heartbeat: %(count)s."
        )
        % {"count": neighbours},
    ]


def preview_run_now(job: Job) -> list[str]:
    if job.state != Job.State.SCHEDULED:
        raise Refused(_("Job %(id)s is not waiting for a time.") % {"id": job.pk})
    told = [_("It is queued at once. Its keys, its limits and any pause still apply.")]
    if job.attempts:
        told.append(_("This is a retry, so it uses an attempt if the cause has not passed."))
    return told


def cancel(job: Job, *, user: roles.User, reason: str) -> Job:
    """Cancel a job, and return it as it is afterwards. A running job ends a little later."""

    def act(locked: Job, reason: str) -> None:
        preview_cancel(locked)
        cancelling.cancel(locked.pk, one_line(" ".join(reason.split())))

    return _audited(AuditEvent.Action.CANCEL_JOB, act, job, user, reason)


def run_now(job: Job, *, user: roles.User, reason: str) -> Job:
    def act(locked: Job, reason: str) -> None:
        preview_run_now(locked)
        cancelling.run_now(locked.pk)

    return _audited(AuditEvent.Action.RUN_NOW, act, job, user, reason)


def _audited(
    action: AuditEvent.Action,
    act: Callable[[Job, str], None],
    job: Job,
    user: roles.User,
    reason: str,
) -> Job:
    """Check the permission and the reason, call `act` on the locked job, and audit that."""
    roles.require_for_job(user, roles.CONTROL, job.pk)
    # Scrub the reason first, while the job still has the secrets that the reason may quote.
    reason = redacted.opened(job)[1].text(auditing.checked_reason(reason))
    row = Job.objects.filter(pk=job.pk).defer(*redacted.LARGE_FIELDS)
    with db.transaction():
        act(row.select_for_update(no_key=True).get(), reason)
        audit.record_one(
            action,
            task=job.task,
            job_id=job.pk,
            actor=Actor.of(user),
            reason=reason,
            details={"task": job.task, "job": job.pk},
        )
        return row.get()
