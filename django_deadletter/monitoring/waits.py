"""
Why jobs wait: pauses, outages and stopped ordering keys.

A blocked job names only the first key that refused it, and a job is not blocked until a worker
claims it. So a hold's jobs are found by their task, queue, limit or services, whatever their state.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple

from django.db.models import (
    BooleanField,
    Case,
    Count,
    ExpressionWrapper,
    F,
    Q,
    QuerySet,
    TextField,
    Value,
    When,
)
from django.utils.translation import gettext as _

from ..client.results import moment
from ..core.records import limits_of
from ..models import DeadLetter, Job, Key
from ..models.key import BREAKERS, scope_of
from ..services import pausing, roles
from ..services.visibility import visible
from ..store import db, pauses
from ..store.gate import rules
from ..store.sets import id_set, in_state

Kind = Key.Kind
State = Job.State
_OF_A_SERVICE = (Kind.SERVICE_PAUSE, Kind.SERVICE_OUTAGE, Kind.SERVICE_LIMIT)


class Subject(NamedTuple):
    """What decides which holds apply to a job."""

    task: str
    queue: str
    limit_digest: str = ""
    limits: str = ""
    is_retry: bool = False


_IS_RETRY = ExpressionWrapper(~Q(budget=""), BooleanField())
SUBJECT_COLUMNS: tuple[Any, ...] = ("task", "queue", "limit_digest", "limits", _IS_RETRY)


class Outage(NamedTuple):
    """What a tripped breaker knows."""

    holds_retries: bool
    holds_new_jobs: bool
    is_past_limit: bool
    has_doubts: bool
    # The job of the latest probe, when it started, and whether it still runs.
    probe: int | None
    probed_at: datetime | None
    is_probing: bool


@dataclass(eq=False)
class Hold:
    """
    A person's pause, a tripped breaker, or the wait that a service has asked for with a 429.

    For a breaker, `until` is only its next probe.
    """

    key: Key
    name: str
    since: datetime
    until: datetime | None
    # It is empty for a viewer from whom the audit log hides it.
    reason: str
    outage: Outage | None = None
    # A breaker's key as people may see it.
    concurrency_key: str = ""
    # Its jobs that are due, those of them that nothing else holds, and those that are not due yet.
    waiting: int = 0
    going: int = 0
    scheduled: int = 0
    # The other holds on its waiting jobs.
    others: list["Hold"] = field(default_factory=list, repr=False)

    @property
    def kind(self) -> str:
        if self.key.kind == Kind.SERVICE_LIMIT:
            return "throttle"
        return "breaker" if self.outage else self.key.scope

    @property
    def kind_label(self) -> str:
        labels = {Kind.LIMIT: _("Tripped breaker"), Kind.SERVICE_LIMIT: _("Throttled service")}
        return labels.get(Kind(self.key.kind)) or self.key.get_kind_display()

    @property
    def title(self) -> str:
        """Its name, with the key that tells one of a task's breakers from another."""
        return f"{self.name} ({self.concurrency_key})" if self.concurrency_key else self.name

    def applies_to(self, subject: Subject) -> bool:
        if not self.outage:
            return True
        return self.outage.holds_retries if subject.is_retry else self.outage.holds_new_jobs


def _hold_of(key: Key, now: float) -> Hold:
    until = moment(key.paused_until) if key.paused_until else None
    hold = Hold(key, pausing.name_of(key), moment(key.paused_at or 0), until, key.note)
    if key.kind in BREAKERS:
        breaker = rules.breaker_of(key)
        state, hold.since = breaker.state, moment(breaker.began_at)
        hold.outage = Outage(
            breaker.holds(True, now),
            breaker.holds(False, now),
            breaker.is_past_limit(now),
            bool(state.doubts),
            state.probe,
            moment(state.probed_at) if state.probed_at else None,
            state.probe in key.holders,
        )
    return hold


class InForce:
    """The holds that are in force. They are not counted."""

    def __init__(self) -> None:
        self.keys = list(pauses.in_force().order_by("paused_at", "pk"))
        now = db.now() if self.keys else 0.0
        # A paused task has a key for each of its names, and they share one hold.
        holds: dict[object, Hold] = {}
        self._by_name: dict[tuple[str, str], Hold] = {}
        for key in self.keys:
            hold = _hold_of(key, now)
            hold = holds.setdefault(key.pk if hold.outage else (key.kind, hold.name), hold)
            self._by_name[key.kind, key.digest if key.kind == Kind.LIMIT else key.task] = hold
        self.holds = list(holds.values())

    def on_job(self, job: Job) -> list[Hold]:
        """Return every hold that keeps this job from starting, now or when it is due."""
        if job.finished_at or job.state == State.RUNNING:
            return []
        return self.on(Subject(job.task, job.queue, job.limit_digest, job.limits, bool(job.budget)))

    def on(self, subject: Subject) -> list[Hold]:
        """Return every hold on jobs of this kind."""
        names = [
            (Kind.TASK_PAUSE, subject.task),
            (Kind.QUEUE_PAUSE, subject.queue),
            (Kind.LIMIT, subject.limit_digest),
            (Kind.OUTAGE, subject.task),
            *product(_OF_A_SERVICE, limits_of(subject.limits).services),
        ]
        found = (self._by_name[name] for name in names if name in self._by_name)
        return [hold for hold in found if hold.applies_to(subject)]


class StoppedKey(NamedTuple):
    """An ordering key that a dead job holds."""

    name: str
    letter: DeadLetter
    waiting: int


def holds(user: Any = None) -> list[Hold]:
    """
    Return the holds in force with their counts, oldest first.

    With a user, only the jobs that they may see are counted. They get the paused queues, the holds
    of their own tasks, and any other hold on one of those jobs.
    """
    if not (in_force := InForce()).holds:
        return []
    _count(in_force, visible(user, Job.objects.all()))
    labels = pauses.concurrency_keys(in_force.keys)
    tasks = None if user is None else roles.whole_tasks(user, roles.VIEW)
    shown = []
    for hold in in_force.holds:
        hold.concurrency_key = labels.get(hold.key.pk, "")
        is_queue = hold.key.kind == Kind.QUEUE_PAUSE
        is_theirs = tasks is None or (hold.key.scope == "task" and hold.name in tasks)
        if not is_theirs:
            hold.reason, hold.outage = "", hold.outage and hold.outage._replace(probe=None)
        if is_theirs or is_queue or hold.waiting or hold.scheduled:
            shown.append(hold)
    return shown


def _count(in_force: InForce, jobs: QuerySet[Job]) -> None:
    for stage, subject, count in _held_jobs(in_force.keys, jobs):
        applying = in_force.on(subject)
        for hold in applying:
            if stage == "scheduled":
                hold.scheduled += count
                continue
            hold.waiting += count
            if len(applying) == 1 and stage != "behind a key":
                hold.going += count
            hold.others += [other for other in applying if other is not hold]
    for hold in in_force.holds:
        hold.others = list(dict.fromkeys(hold.others))


def _held_jobs(keys: list[Key], jobs: QuerySet[Job]) -> Iterator[tuple[str, Subject, int]]:
    """Count the jobs that may be held, by how far they have come and by their subject."""
    named = [key for key in keys if key.kind != Kind.LIMIT]
    tripped = Q(pk__in=[])
    if len(named) < len(keys):
        tripped = Q(limit_digest__in=pauses.in_force().filter(kind=Kind.LIMIT).values("digest"))
    held = Q(tripped, *(of_name(key.scope, key.task) for key in named), _connector=Q.OR)
    # Jobs are told apart by their limit only where its breaker has tripped.
    breaker = Case(When(tripped, then="limit_digest"), default=Value(""), output_field=TextField())
    columns = [breaker if column == "limit_digest" else column for column in SUBJECT_COLUMNS]
    on_a_hold = Q(blocked_on__in=id_set(key.pk for key in keys))
    # Each state is counted by itself, from its partial index.
    for stage, chosen in {
        "scheduled": Q(state=State.SCHEDULED),
        "queued": Q(state=State.QUEUED),
        "held": Q(state=State.BLOCKED) & on_a_hold,
        "behind a key": Q(state=State.BLOCKED) & ~on_a_hold,
    }.items():
        for *subject, count in (
            jobs.filter(chosen, held).values_list(*columns).annotate(Count("pk"))
        ):
            yield stage, Subject(*subject), count


def of_name(scope: str, name: str) -> Q:
    """Return the condition that a job is of this task or queue, or uses this service."""
    if scope != "service":
        return Q(**{scope: name})
    return Q(limits__gt="", limits__regex=rf'"services":\[[^]]*"{re.escape(name)}"')


def queued(kind: Kind, name: str, jobs: QuerySet[Job]) -> QuerySet[Job]:
    return jobs.filter(of_name(scope_of(kind), name), state=Job.State.QUEUED)


def stopping_letters() -> QuerySet[DeadLetter]:
    """Return the dead letters of dead jobs that hold an ordering key which other jobs wait for."""
    waited_for = Key.objects.filter(check_at__isnull=False, kind=Kind.ORDERING)
    holders = [job for held in waited_for.values_list("holders", flat=True) for job in held]
    if not holders:
        return DeadLetter.objects.none()
    dead = in_state(Job.objects.filter(pk__in=id_set(holders)), Job.State.DEAD)
    letters = DeadLetter.objects.filter(job_id__in=id_set(dead.values_list("pk", flat=True)))
    return letters.exclude(state__in=[DeadLetter.State.RESOLVED, DeadLetter.State.DISMISSED])


def stopped_keys(user: Any, most: int) -> tuple[list[StoppedKey], int]:
    """Return the ordering keys that stopped first, of those a user may see, and how many have."""
    letters = visible(user, stopping_letters())
    keyed = letters.annotate(key=F("job__ordering_key"), digest=F("job__order_digest"))
    if not (first := list(keyed.order_by("died_at", "pk")[:most])):
        return [], 0
    waiting = visible(user, _with_ordering_keys([letter.digest for letter in first]))
    counts = dict(waiting.values_list("order_digest").annotate(Count("pk")))
    stopped = [StoppedKey(letter.key, letter, counts.get(letter.digest, 0)) for letter in first]
    return stopped, letters.count()


def behind(job: Job) -> int | None:
    """Return how many jobs wait for a dead job's ordering key, or None if it does not hold it."""
    key = Key.objects.filter(digest=job.order_digest).first() if job.order_digest else None
    return (
        _with_ordering_keys([job.order_digest]).count() if key and job.pk in key.holders else None
    )


def ahead(job: Job, key: Key | None) -> int | None:
    """Return the id of the job that a blocked job or an undo job waits for, if it is just one."""
    if job.waits_for and not job.waits_in:
        return job.waits_for
    if not key or key.kind not in (Kind.ORDERING, Kind.IDEMPOTENCY):
        return None
    if key.holders or key.kind == Kind.IDEMPOTENCY:
        return next(iter(key.holders), None)
    return (
        _with_ordering_keys([job.order_digest]).order_by("pk").values_list("pk", flat=True).first()
    )


def _with_ordering_keys(digests: list[str]) -> QuerySet[Job]:
    return Job.objects.filter(order_digest__in=digests, order_digest__gt="", finished_at=None)
