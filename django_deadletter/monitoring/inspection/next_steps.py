"""Advice on what to do next about a dead letter or a job, in a sentence or two."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from django.utils import timezone
from django.utils.text import get_text_list
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ...client.results import moment
from ...core.figures import age, number
from ...core.records import limits_of
from ...errors import Category, ResultMissing
from ...execution.conflicts import Difference, KeyCheck
from ...models import DeadLetter, Effect, Job, Key, Replay, ReplayItem, Worker
from ...models.base import as_aware
from ...models.key import BREAKERS
from ...policy.definitions import find_definition
from ...services import job_controls, redacted
from ...services.replay import progress
from ...services.undo import undoing
from ...services.verdicts import Cause, Verdict
from ...store import claims, db
from ...store.gate import rules
from ...store.status import held
from .. import health, trends, waits
from ..groups import ADVICE, SETTLED

_IF_BLOCKED = {
    Cause.TASK_GONE: _("Deploy code that has this task, or an alias for it. Or dismiss it."),
    Cause.KEY_SUCCEEDED: _("Its work is done, so it can be dismissed."),
    Cause.KEY_IN_USE: _("Wait for that job. If it succeeds, dismiss this one."),
    Cause.EFFECT_IN_DOUBT: ADVICE[Category.EFFECT_IN_DOUBT],
    Cause.EFFECT_CHANGED: ADVICE[Category.EFFECT_CHANGED],
}
_IF_RISKY = {
    Cause.EDITED_AFTER_EFFECT: _(
        "It was edited after one of its effects began with the old arguments. That effect is not "
        "done again with the new ones, so a replay asks for an explicit choice."
    ),
    Cause.OVERTAKEN: _(
        "Later jobs with its ordering key have run. A replay may overwrite what they wrote, so it "
        "asks for an explicit choice."
    ),
}
_LATER_JOBS_SHOWN = 10
_OTHERS_SHOWN = 5
_BY_LETTER_STATE = {
    "replaying": _("A replay has it. If it fails again, it is reopened."),
    "resolved": _("Nothing is left to do."),
    "dismissed": _("Its job will not run again, unless it is reopened and replayed."),
}
_BY_JOB_STATE = {
    "succeeded": _("Nothing is left to do."),
    "skipped": _("It will not run again. If its work is still wanted, enqueue a new job."),
    "cancelled": _("It will not run again. If its work is still wanted, enqueue a new job."),
    "dead": _("It will not run again by itself. Its dead letter says what to do."),
}
_ERASED = _("Its data was erased, so it can never run again.")
_BY_HOLD = {
    "task": _("its task is resumed"),
    "queue": _("its queue is resumed"),
    "service": _("the service is resumed"),
    "throttle": _("the wait that the service has asked for is over"),
    "breaker": _("a probe succeeds"),
}
_BY_KEY: dict[str, Any] = {
    Key.Kind.IDEMPOTENCY: _("It goes on when the job that holds its idempotency key ends."),
    Key.Kind.ORDERING: _(
        "It runs after the earlier jobs with its ordering key. If one of them is dead, "
        "replay or dismiss that one."
    ),
}


def for_letter(letter: DeadLetter, verdict: Verdict) -> list[str]:
    if letter.state == DeadLetter.State.REPLAYING and (why := progress.why_waiting(letter)):
        return [why]
    if letter.state != DeadLetter.State.OPEN:
        return [_about_closed(letter)]
    if verdict.cause and verdict.is_blocked:
        cause = (
            f"{verdict.cause.label} ({verdict.detail})" if verdict.detail else verdict.cause.label
        )
        steps = [
            _("It cannot be replayed. %(cause)s.") % {"cause": cause},
            _IF_BLOCKED.get(verdict.cause),
        ]
        if (letter.category, verdict.cause) == (Category.KEY_CONFLICT, Cause.KEY_SUCCEEDED):
            steps[1] = _(
                "That job had other arguments, so what this one asks for has not been done. If it "
                "is wanted, enqueue it with another key. Then dismiss this one."
            )
    elif verdict.cause in _IF_RISKY:
        steps = [_IF_RISKY[verdict.cause]]
    elif any(effect.in_doubt for effect in verdict.effects):
        steps = [
            _(
                "An effect is in doubt, but the task can settle that by asking the provider again. "
                "It is safe to replay when the provider is back."
            )
        ]
    elif (
        letter.category in (Category.EFFECT_IN_DOUBT, Category.EFFECT_CHANGED) and not verdict.cause
    ):
        steps = [SETTLED]
    elif letter.corrected_at and letter.corrected_at > letter.died_at:
        steps = [_("One of its effects has been corrected, so it is ready to be replayed.")]
    elif letter.error_type.endswith(f".{ResultMissing.__name__}"):
        steps = [_("It needs the result of an effect that happened. Supply that, then replay.")]
    elif letter.reason == "cannot_decode":
        steps = [_("Fix the task's decoder or what else refused the message, and then replay it.")]
    elif letter.is_fixed and not verdict.cause:
        steps = [_("Its arguments have been edited, so it is ready to be replayed.")]
    else:
        choice = _("Its error does not pass by itself, so a replay asks for an explicit choice.")
        steps = [ADVICE[Category(letter.category)], verdict.cause and choice]
    if not verdict.is_blocked and (holds := _holds_on_replay(letter)):
        steps.append(f"{gettext('A replay would have to wait.')} {for_holds(holds)}")
    return [str(step) for step in (*steps, _about_order(letter)) if step]


def _holds_on_replay(letter: DeadLetter) -> list[waits.Hold]:
    if not (in_force := waits.InForce()).holds:
        return []
    limits = Job.objects.values_list("limit_digest", "limits").get(pk=letter.job_id)
    return in_force.on(waits.Subject(letter.task, letter.queue, *limits))


def _about_closed(letter: DeadLetter) -> str:
    """Return what happens next to a dead letter that is not open."""
    job = Job.objects.defer(*redacted.LARGE_FIELDS).get(pk=letter.job_id)
    if job.erased_at:
        return str(_ERASED)
    if undoing.is_undone(job):
        return gettext("Its effects were undone, so it cannot be replayed.")
    advice = str(_BY_LETTER_STATE[letter.state])
    return advice if job.finished_at else f"{advice} {for_job(job)}"


def why_it_gave_up(letter: DeadLetter, job: Job) -> str:
    """Return which limit ended a job whose failure is of a kind that is retried, or ""."""
    # `retries.give_up` adds it to the job's reason, in brackets.
    why = job.reason.removeprefix(f"{letter.reason} (")
    return why.removesuffix(")") if job.state == Job.State.DEAD and why != job.reason else ""


def differences(letter: DeadLetter) -> list[Difference]:
    """Return the arguments in which a key conflict's job differs from the key's earlier job."""
    if letter.category != Category.KEY_CONFLICT or letter.state != DeadLetter.State.OPEN:
        return []
    claim = claims.as_if_replayed(Job.objects.get(pk=letter.job_id))
    return KeyCheck(claim, find_definition(letter.task)).differences()


def later_jobs(verdict: Verdict) -> list[int]:
    """Return the ids of the latest jobs that have overtaken this one under its ordering key."""
    if verdict.cause is not Cause.OVERTAKEN:
        return []
    later = Job.objects.filter(
        pk__range=(verdict.job + 1, verdict.other_job),
        order_digest__in=Job.objects.filter(pk=verdict.job).values("order_digest"),
        started_at__isnull=False,
    )
    return list(later.order_by("-pk").values_list("pk", flat=True)[:_LATER_JOBS_SHOWN])[::-1]


def _about_order(letter: DeadLetter) -> str:
    if (count := waits.behind(Job.objects.only("order_digest").get(pk=letter.job_id))) is None:
        return ""
    return ngettext(
        "It has stopped its ordering key, and %(count)s job waits behind it. "
        "Replaying or dismissing it lets that job go on.",
        "It has stopped its ordering key, and %(count)s jobs wait behind it. "
        "Replaying or dismissing it lets them go on.",
        count,
    ) % {"count": count}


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
        return str(_ERASED)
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


def for_holds(holds: Sequence[waits.Hold]) -> str:
    """Return what has to happen before a job with these holds runs, or "" if there are none."""
    if not holds:
        return ""
    conditions = []
    for hold in holds:
        if hold.until and hold.kind != "breaker":
            text = gettext("%(condition)s (at %(time)s at the latest)")
            conditions.append(text % {"condition": _BY_HOLD[hold.kind], "time": _at(hold.until)})
        else:
            conditions.append(str(_BY_HOLD[hold.kind]))
    runs = gettext("It runs only when %(conditions)s.")
    runs %= {"conditions": get_text_list(conditions, gettext("and"))}
    if any(hold.key.kind == Key.Kind.LIMIT for hold in holds):
        return f"{gettext('Its breaker has tripped.')} {runs}"
    if names := [hold.name for hold in holds if hold.outage]:
        text = gettext("%(name)s has an outage, so it waits without using attempts.")
        return f"{text % {'name': names[0]}} {runs}"
    return runs


def for_replay(replay: Replay) -> str:
    """Return what holds the jobs that a replay has released, and so the replay, or ""."""
    if replay.finished_at or not (in_force := waits.InForce()).holds:
        return ""
    items = ReplayItem.objects.filter(replay=replay, state=ReplayItem.State.RELEASED)
    jobs = Job.objects.filter(dead_letter__in=items.values("letter")).exclude(state="running")
    subjects = jobs.values_list(*waits.SUBJECT_COLUMNS).distinct()
    found = (hold for each in subjects for hold in in_force.on(waits.Subject(*each)))
    if not (holds := list(dict.fromkeys(found))):
        return ""
    return gettext("Jobs that it has released are held: %(holds)s.") % {"holds": _named(holds)}


def _named(holds: Sequence[waits.Hold]) -> str:
    names = [f"{hold.kind_label} {hold.title}" for hold in holds[:_OTHERS_SHOWN]]
    return ", ".join(names + (["…"] if len(holds) > _OTHERS_SHOWN else []))


def for_resuming(hold: waits.Hold) -> list[str]:
    """Return what ending a hold does to its jobs, in sentences."""
    steps = []
    if not hold.waiting:
        steps.append(gettext("No job waits for it now."))
    elif hold.going:
        text = ngettext(
            "%(count)s waiting job will go on.", "%(count)s waiting jobs will go on.", hold.going
        )
        steps.append(text % {"count": number(hold.going)})
    if kept := hold.waiting - hold.going:
        text = ngettext(
            "%(count)s job will still wait, for another hold, a key or a limit.",
            "%(count)s jobs will still wait, for another hold, a key or a limit.",
            kept,
        )
        steps.append(text % {"count": number(kept)})
    if hold.others:
        steps.append(gettext("Also in force: %(holds)s.") % {"holds": _named(hold.others)})
    if hold.scheduled:
        text = ngettext(
            "%(count)s job is not due yet.", "%(count)s jobs are not due yet.", hold.scheduled
        )
        steps.append(text % {"count": number(hold.scheduled)})
    return steps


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


def _at(time: datetime) -> str:
    return f"{timezone.localtime(as_aware(time)):%Y-%m-%d %H:%M %Z}"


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
    until = "" if entry.due_at is None else _at(moment(entry.due_at))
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
