"""What happens next to a job, and what it waits for."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ....client.results import moment
from ....core.figures import age
from ....core.records import limits_of
from ....models import Effect, Job, Key, Worker
from ....models.key import BREAKERS
from ....services import job_controls
from ....store import db
from ....store.gate import rules
from ....store.status import held
from ... import health, trends, waits
from .holds import at_time, for_holds

_BY_JOB_STATE = {
    "succeeded": _("Nothing is left to do."),
    "skipped": _("It will not run again. If its work is still wanted, enqueue a new job."),
    "cancelled": _("It will not run again. If its work is still wanted, enqueue a new job."),
    "dead": _("It will not run again by itself. Its dead letter says what to do."),
}
ERASED = _("Its data was erased, so it can never run again.")
_BY_KEY: dict[str, Any] = {
    Key.Kind.IDEMPOTENCY: _("It goes on when the job that holds its idempotency key ends."),
    Key.Kind.ORDERING: _(
        "It runs after the earlier jobs with its ordering key. If one of them is dead, "
        "replay or dismiss that one."
    ),
}


def for_job(job: Job, waits_for: Key | None = None) -> str:
    """Return what happens next to a job, with all that it waits for. Its key is read if needed."""
    if job.blocked_on and waits_for is None:
        waits_for = Key.objects.filter(pk=job.blocked_on).first()
    return _for_job(job, waits_for, _Surroundings([job]))


def for_jobs(jobs: Sequence[Job]) -> list[str]:
    """Return `for_job` of each job, reading the keys, holds and workers only once."""
    keys = Key.objects.in_bulk({job.blocked_on for job in jobs if job.blocked_on})
    around = _Surroundings(jobs)
    return [_for_job(job, keys.get(job.blocked_on), around) for job in jobs]


class _Surroundings:
    """The holds, the workers and what some jobs wait in, each read when it is first needed."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs

    @cached_property
    def entries(self) -> dict[int, Effect]:
        return Effect.objects.in_bulk([job.waits_in for job in self._jobs if job.waits_in])

    @cached_property
    def waiting_for_a_person(self) -> set[int]:
        return held.among([job.pk for job in self._jobs])

    @cached_property
    def in_force(self) -> waits.InForce:
        return waits.InForce()

    @cached_property
    def now(self) -> datetime:
        return trends.now()

    @cached_property
    def workers(self) -> dict[str, Worker]:
        return Worker.objects.in_bulk()

    @cached_property
    def live(self) -> list[Worker]:
        return [w for w in self.workers.values() if w.state_at(self.now) != Worker.State.LOST]


def _for_job(job: Job, waits_for: Key | None, around: _Surroundings) -> str:
    if job.erased_at:
        return str(ERASED)
    if job.duplicate_of:
        return gettext("Another job had already done its work, so it did not run.")
    if job.finished_at:
        return str(_BY_JOB_STATE[job.state])
    if job.state == Job.State.RUNNING or job.cancel:
        return _about_running(job, around)
    holds = around.in_force.on_job(job)
    if job.state == Job.State.WAITING:
        own = _about_waiting(job, around)
    else:
        own = _about_own_wait(job, waits_for, is_held=bool(holds))
    return " ".join(filter(None, [own, for_holds(holds), _about_workers(job, around.live)]))


def _about_running(job: Job, around: _Surroundings) -> str:
    if job.is_brokered:
        if job.cancel:
            return gettext("It was cancelled, so this attempt is its last.")
        return gettext("A worker of %(source)s has it now.") % {"source": job.source}
    if job.state != Job.State.RUNNING:
        return gettext("It was cancelled. The next worker that takes it ends it unrun.")
    worker, now = around.workers.get(job.worker), around.now
    state = worker.state_at(now) if worker else Worker.State.LOST
    if state == Worker.State.ALIVE:
        if not job.cancel:
            return gettext("A worker has it now.")
        return " ".join([gettext("It was cancelled."), *job_controls.how_it_stops(job)])
    steps = [gettext("It was cancelled.")] if job.cancel else []
    if state == Worker.State.LATE:
        steps.append(gettext("Its worker is late. If its lease ends, the job is taken back."))
    elif around.live:
        steps.append(gettext("Its worker is lost, and another one will take the job back."))
    else:
        steps.append(
            gettext(
                "Its worker is lost, and no other one is running. The job is taken back when one "
                "starts."
            )
        )
    if worker:
        text = gettext("The last heartbeat was %(span)s ago.")
        steps.append(text % {"span": age(worker.heartbeat_at, now)})
    return " ".join(steps)


def _about_waiting(job: Job, around: _Surroundings) -> str:
    if not job.waits_in:
        if job.pk in around.waiting_for_a_person:
            return gettext(
                "The undo job before it is dead, so it waits for a person. It goes on when that "
                "job is replayed and succeeds, or its dead letter is closed."
            )
        return gettext("It waits for the undo job before it, because the last effect goes first.")
    if not (entry := around.entries.get(job.waits_in)):
        return gettext("Its wait is over, and it is about to go on.")
    until = "" if entry.due_at is None else at_time(moment(entry.due_at))
    values = {"name": entry.name, "event": entry.event_name, "time": until}
    if entry.kind == Effect.Kind.SLEEP:
        return gettext("It sleeps in “%(name)s” until %(time)s, and then goes on.") % values
    if entry.kind == Effect.Kind.EVENT:
        steps = [gettext("It waits for the event “%(event)s”, and goes on when that is sent.")]
    else:
        steps = [gettext("It waits for the members of its gather “%(name)s” to end.")]
        if job.pk in around.waiting_for_a_person:
            steps.append(
                gettext(
                    "Members with open dead letters hold it, so it waits for a person: replay "
                    "them, or close their dead letters."
                )
            )
    if until:
        steps.append(gettext("The wait expires at %(time)s."))
    return " ".join(steps) % values


def _about_own_wait(job: Job, key: Key | None, is_held: bool) -> str:
    """Return what a job waits for besides its holds: its time, a key, a limit or a worker."""
    if job.state == Job.State.SCHEDULED:
        if is_held:
            return gettext("It waits for its time.")
        return gettext("It waits for its time, and then runs by itself.")
    if key and key.kind in _BY_KEY:
        return str(_BY_KEY[key.kind])
    if key and key.kind in BREAKERS and rules.breaker_of(key).is_recovering(db.now()):
        return gettext("An outage is over, and the jobs that it held are returning gradually.")
    if key and key.kind == Key.Kind.LIMIT and key.paused_at is None:
        return _about_limit(key)
    if key and key.kind == Key.Kind.SERVICE_LIMIT and not is_held:
        return gettext("It waits for a limit of the service %(name)s.") % {"name": key.task}
    if is_held:
        return ""
    if job.state == Job.State.BLOCKED:
        return gettext("It is about to be let through.")
    if job.is_brokered:
        text = gettext("It waits for a worker of %(source)s. Maintenance sends it there.")
        return text % {"source": job.source}
    return gettext("It is ready, and waits for a free worker.")


def _about_workers(job: Job, live: list[Worker]) -> str:
    if job.is_brokered or health.serving(live, job.queue):
        return ""
    return gettext("No running worker serves its queue.")


def _about_limit(key: Key) -> str:
    limits = limits_of(key.limits)
    if limits.concurrency and (len(key.holders) >= limits.concurrency or not limits.rate):
        text = gettext("It waits for a place under its concurrency limit of %(limit)s.")
        return text % {"limit": limits.concurrency}
    if limits.rate:
        text = gettext("It waits for its rate limit of %(rate)s in %(seconds)g s.")
        return text % {"rate": limits.rate, "seconds": limits.period}
    return gettext("It is about to be let through.")
