"""
Why jobs wait: pauses, tripped breakers and stopped ordering keys.

A blocked job names only the first key that refused it, and a job is not blocked until a worker
claims it. So a hold's jobs are found by their task, queue or limit, whatever their state.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Count, F, Q, QuerySet
from django.utils.translation import gettext as _

from ..client.results import moment
from ..models import DeadLetter, Job, Key
from ..services import pausing, roles
from ..services.visibility import visible
from ..store import pauses
from ..store.sets import id_set, in_state

Kind = Key.Kind
State = Job.State


@dataclass(eq=False)
class Hold:
    """A person's pause or a tripped breaker. For a breaker, `until` is only its next probe."""

    key: Key
    name: str
    since: datetime
    until: datetime | None
    # It is empty for a viewer from whom the audit log hides it.
    reason: str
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
        return "breaker" if self.key.kind == Kind.LIMIT else self.key.kind.removesuffix("_pause")

    @property
    def kind_label(self) -> str:
        return _("Tripped breaker") if self.kind == "breaker" else self.key.get_kind_display()

    @property
    def title(self) -> str:
        """Its name, with the key that tells one of a task's breakers from another."""
        return f"{self.name} ({self.concurrency_key})" if self.concurrency_key else self.name


class InForce:
    """The holds that are in force, read in one query. They are not counted."""

    def __init__(self) -> None:
        self.keys = list(pauses.in_force().order_by("paused_at", "pk"))
        # A paused task has a key for each of its names, and they share one hold.
        holds: dict[object, Hold] = {}
        self._by_subject: dict[tuple[str, str], Hold] = {}
        for key in self.keys:
            name, is_breaker = pausing.name_of(key), key.kind == Kind.LIMIT
            until = moment(key.paused_until) if key.paused_until else None
            self._by_subject[key.kind, key.digest if is_breaker else key.task] = holds.setdefault(
                key.pk if is_breaker else (key.kind, name),
                Hold(key, name, moment(key.paused_at or 0), until, key.note),
            )
        self.holds = list(holds.values())

    def on_job(self, job: Job) -> list[Hold]:
        """Return every hold that keeps this job from starting, now or when it is due."""
        if job.finished_at or job.state == State.RUNNING:
            return []
        return self.on(job.task, job.queue, job.limit_digest)

    def on(self, task: str, queue: str, limit_digest: str = "") -> list[Hold]:
        """Return every hold on the jobs of this task, queue and limit."""
        subjects = (Kind.TASK_PAUSE, task), (Kind.QUEUE_PAUSE, queue), (Kind.LIMIT, limit_digest)
        return [self._by_subject[each] for each in subjects if each in self._by_subject]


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
        is_theirs = tasks is None or (not is_queue and hold.name in tasks)
        if not is_theirs:
            hold.reason = ""
        if is_theirs or is_queue or hold.waiting or hold.scheduled:
            shown.append(hold)
    return shown


def _count(in_force: InForce, jobs: QuerySet[Job]) -> None:
    for stage, subject, count in _held_jobs(in_force.keys, jobs):
        applying = in_force.on(*subject)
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


def _held_jobs(
    keys: list[Key], jobs: QuerySet[Job]
) -> Iterator[tuple[str, tuple[str, str, str], int]]:
    """Count the held jobs by how far they have come, and by their task, queue and breaker."""
    queues = {key.task for key in keys if key.kind == Kind.QUEUE_PAUSE}
    tasks = {key.task for key in keys if key.kind == Kind.TASK_PAUSE}
    paused = jobs.filter(Q(queue__in=queues) | Q(task__in=tasks))
    tripped = jobs.none()
    if any(key.kind == Kind.LIMIT for key in keys):
        breakers = pauses.in_force().filter(kind=Kind.LIMIT)
        tripped = jobs.filter(limit_digest__in=breakers.values("digest"))
    on_a_hold = Q(blocked_on__in=id_set(key.pk for key in keys))
    # Each state is counted by itself, from its partial index.
    for stage, chosen in {
        "scheduled": Q(state=State.SCHEDULED),
        "queued": Q(state=State.QUEUED),
        "held": Q(state=State.BLOCKED) & on_a_hold,
        "behind a key": Q(state=State.BLOCKED) & ~on_a_hold,
    }.items():
        rows = paused.filter(chosen).values_list("task", "queue").annotate(Count("pk"))
        counts = Counter({(task, queue, ""): count for task, queue, count in rows})
        by_breaker = tripped.filter(chosen).values_list("task", "queue", "limit_digest")
        for task, queue, digest, count in by_breaker.annotate(Count("pk")):
            counts[task, queue, digest] = count
            counts[task, queue, ""] -= count
        yield from ((stage, subject, count) for subject, count in (+counts).items())


def queued(kind: Kind, name: str, jobs: QuerySet[Job]) -> QuerySet[Job]:
    column = "queue" if kind == Kind.QUEUE_PAUSE else "task"
    return jobs.filter(state=Job.State.QUEUED, **{column: name})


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


def ahead(job: Job, key: Key) -> int | None:
    """Return the id of the job that a blocked job waits for, where there is just one."""
    if key.kind not in (Kind.ORDERING, Kind.IDEMPOTENCY):
        return None
    if key.holders or key.kind == Kind.IDEMPOTENCY:
        return next(iter(key.holders), None)
    return (
        _with_ordering_keys([job.order_digest]).order_by("pk").values_list("pk", flat=True).first()
    )


def _with_ordering_keys(digests: list[str]) -> QuerySet[Job]:
    return Job.objects.filter(order_digest__in=digests, order_digest__gt="", finished_at=None)
