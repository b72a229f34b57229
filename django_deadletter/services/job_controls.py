"""Cancel jobs, or run one before its time."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from django.db.models import Case, Count, Q, QuerySet, When
from django.utils.translation import gettext as _

from ..execution import cancelling
from ..models import AuditEvent, Effect, Job
from ..models.job import UNFINISHED
from ..policy.definitions import find_definition
from ..store import audit, db, families, journals, leases
from ..store.audit import Actor
from ..store.sets import id_set, ids_of
from . import auditing, redacted, roles, visibility
from .exceptions import Refused
from .selection import Selection

# A selection is cancelled in one transaction, which holds its jobs' keys, or SQLite's write lock.
MOST_AT_ONCE = 500
# A selection holds, for each job, whether the person knew that it runs. Stopping a job that runs
# can leave an effect in doubt, so one that has started since the preview is left out.
WAITS, RUNS = 0, 1


@dataclass(frozen=True)
class Cancellation:
    """The jobs that a cancellation would take or has taken, and those that it leaves out."""

    jobs: list[Job]
    # A sentence that says why, by the job's id.
    left_out: dict[int, str]
    # Where too many match: how many more could be cancelled, and how many more could not.
    beyond: int = 0
    unlisted: int = 0
    omits_ended: bool = False
    # How many members of their gathers were cancelled with them.
    members: int = 0

    @property
    def left_out_count(self) -> int:
        return len(self.left_out) + self.unlisted

    @property
    def matched(self) -> int:
        return len(self.jobs) + self.left_out_count + self.beyond

    @property
    def selection(self) -> Selection:
        return {job.pk: RUNS if job.state == Job.State.RUNNING else WAITS for job in self.jobs}

    def by_consequence(self) -> dict[tuple[str, ...], list[Job]]:
        """Group a preview's jobs by what would happen to them, in sentences."""
        groups = defaultdict(list)
        in_doubt = set(journals.in_doubt_of(self.jobs).values_list("owner", flat=True))
        for job in self.jobs:
            told = preview_cancel(job, count_effects=journals.owner_of(job) in in_doubt)
            groups[tuple(told)].append(job)
        return dict(groups)


def in_cancelling_order(jobs: QuerySet[Job]) -> QuerySet[Job]:
    """Put waiting jobs first, newest first, so that cancelling some lets none of the rest start."""
    stage = Case(When(finished_at__isnull=False, then=2), When(state="running", then=1), default=0)
    return jobs.order_by(stage, "-pk")


def preview_cancellation(jobs: QuerySet[Job], user: roles.User | None) -> Cancellation:
    """Return what cancelling would take of these jobs: at most `MOST_AT_ONCE`. It only reads."""
    beyond = unlisted = 0
    with visibility.reading_all_jobs(user):
        ids = list(jobs.order_by().values_list("pk", flat=True)[: MOST_AT_ONCE + 1])
        if is_many := len(ids) > MOST_AT_ONCE:
            # Those that have ended are not counted, because there may be millions.
            jobs = jobs.filter(UNFINISHED)
            counts = jobs.aggregate(all=Count("*"), stopping=Count("pk", ~Q(cancel="")))
            possible, jobs = counts["all"] - counts["stopping"], jobs.filter(cancel="")
            if user and not roles.covers_all_in_view(user, roles.CONTROL):
                jobs = roles.within(user, roles.CONTROL, jobs, "pk")
                possible = jobs.count()
            beyond, unlisted = max(0, possible - MOST_AT_ONCE), max(0, counts["all"] - possible)
            ids = list(in_cancelling_order(jobs).values_list("pk", flat=True)[:MOST_AT_ONCE])
    rows = _rows(ids)
    outside = set(ids_of(roles.outside(user, roles.CONTROL, rows, "pk"))) if user else set()
    ready, left_out = [], {}
    for job in in_cancelling_order(rows):
        if obstacle := _obstacle(job):
            left_out[job.pk] = obstacle
        elif user and job.pk in outside:
            text = _("%(name)s may not do that to job %(id)s.")
            left_out[job.pk] = text % {"name": user.get_username(), "id": job.pk}
        else:
            ready.append(job)
    return Cancellation(ready, left_out, beyond, unlisted, is_many)


def review_cancellation(chosen: Selection, user: roles.User) -> Cancellation:
    """Return what has become of an earlier preview."""
    return preview_cancellation(roles.within(user, roles.VIEW, _rows(chosen), "pk"), user)


def members_to_cancel(job_ids: Collection[int], user: roles.User | None) -> list[int]:
    """Return the members that only these jobs still wait for, and that the user may cancel."""
    if not (found := families.left_without_parent(job_ids)):
        return []
    members = Job.objects.filter(pk__in=id_set(found), cancel="")
    return ids_of(roles.within(user, roles.CONTROL, members, "pk") if user else members)


def cancel_selection(
    chosen: Selection, *, user: roles.User, reason: str, with_members: bool = False
) -> Cancellation:
    """Cancel previewed jobs, and return them as they are then. One that runs ends a bit later."""
    reason, rows = _checked(chosen, user, reason), _rows(chosen)
    with db.transaction():
        found = {job.pk: job for job in rows.order_by("pk").select_for_update(no_key=True)}
        left_out = {pk: why for pk in chosen if (why := _change(pk, found.get(pk), chosen[pk]))}
        ids = [pk for pk in found if pk not in left_out]
        members = members_to_cancel(ids, user) if with_members else []
        if locked := cancelling.lock(_rows([*ids, *members])):
            cancelling.cancel_locked(locked, reason)
            audit.record_for_jobs(
                AuditEvent.Action.CANCEL_JOB, locked, actor=Actor.of(user), reason=reason
            )
        return Cancellation(list(_rows(ids)), left_out, members=len(locked) - len(ids))


def cancel(job: Job, *, user: roles.User, reason: str, with_members: bool = False) -> Job:
    """Cancel one job, whether or not it runs, and return it as it is afterwards."""
    done = cancel_selection({job.pk: RUNS}, user=user, reason=reason, with_members=with_members)
    if not done.jobs:
        raise Refused(done.left_out[job.pk])
    return done.jobs[0]


def preview_cancel(job: Job, count_effects: bool = True) -> list[str]:
    """Return what would happen, in sentences, or raise `Refused` if it cannot be done."""
    if obstacle := _obstacle(job):
        raise Refused(obstacle)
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
        told = [_("It is not running, and will not run.")]
    if job.waits_for and not job.waits_in:
        told.append(_("Its effect is then never undone. The undo jobs after it still run."))
    is_clear = job.state == Job.State.WAITING and not (count_effects and _unfinished_effects(job))
    if not is_clear and (job.attempted_at or job.has_effects or job.is_brokered):
        told.append(
            _(
                "An effect that this job has begun and not finished is then in doubt: it ends as "
                "a dead letter, until a person records whether the effect happened."
            )
        )
        if count := count_effects and _unfinished_effects(job):
            told.append(_("Effects that are unfinished now: %(count)s.") % {"count": count})
    if job.replays:
        told.append(_("It is being replayed, so its dead letter is opened again."))
    return told


def _unfinished_effects(job: Job) -> int:
    begun = journals.of_job(job, find_definition(job.task).names)
    return begun.filter(state=Effect.State.STARTED).count()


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


def waits_for_time(job: Job) -> bool:
    if job.state == Job.State.WAITING:
        return cancelling.sleep_of(job.pk).exists()
    return job.state == Job.State.SCHEDULED


def preview_run_now(job: Job) -> list[str]:
    if job.state == Job.State.WAITING:
        if waits_for_time(job):
            return [_("Its sleep ends now, and it goes on from there. Any pause still applies.")]
        text = _("Job %(id)s waits for an event or for other jobs, and not for a time.")
        raise Refused(text % {"id": job.pk})
    if job.state != Job.State.SCHEDULED:
        raise Refused(_("Job %(id)s is not waiting for a time.") % {"id": job.pk})
    told = [_("It is queued at once. Its keys, its limits and any pause still apply.")]
    if job.attempts:
        told.append(_("This is a retry, so it uses an attempt if the cause has not passed."))
    return told


def run_now(job: Job, *, user: roles.User, reason: str) -> Job:
    reason, row = _checked([job.pk], user, reason), _rows([job.pk])
    with db.transaction():
        preview_run_now(row.select_for_update(no_key=True).get())
        cancelling.run_now(job.pk)
        audit.record_for_jobs(
            AuditEvent.Action.RUN_NOW, [job.pk], actor=Actor.of(user), reason=reason
        )
        return row.get()


def _rows(job_ids: Collection[int]) -> QuerySet[Job]:
    return Job.objects.filter(pk__in=id_set(job_ids)).defer(*redacted.LARGE_FIELDS)


def _checked(job_ids: Collection[int], user: roles.User, reason: str) -> str:
    """Check that the user may control all these jobs, and return the reason without secrets."""
    roles.require(user, roles.CONTROL)
    for other in ids_of(roles.outside(user, roles.CONTROL, _rows(job_ids), "pk")):
        roles.require_for_job(user, roles.CONTROL, other)
    return auditing.without_secrets_of(job_ids, auditing.checked_reason(reason))


def _obstacle(job: Job) -> str:
    """Return why a job cannot be cancelled, or ""."""
    if job.finished_at:
        return _("Job %(id)s has already ended.") % {"id": job.pk}
    return _("Job %(id)s is already being stopped.") % {"id": job.pk} if job.cancel else ""


def _change(job_id: int, job: Job | None, shown: int) -> str:
    """Return why a previewed job is left out after all, or ""."""
    if job is None:
        return _("Job %(id)s no longer exists.") % {"id": job_id}
    if shown == WAITS and job.state == Job.State.RUNNING and not job.cancel:
        return _("Job %(id)s has started since the preview.") % {"id": job_id}
    return _obstacle(job)
