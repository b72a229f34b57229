"""What blocks jobs and may need a person: pauses, tripped breakers and stopped ordering keys."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Count, Max, QuerySet

from ..client.results import moment
from ..models import DeadLetter, Job, Key
from ..services import pausing, roles
from ..store import pauses
from ..store.sets import id_set, in_state

Kind = Key.Kind


@dataclass
class Hold:
    """A person's pause or a tripped breaker. For a breaker, `until` is only its next probe."""

    key: Key
    name: str
    since: datetime
    until: datetime | None
    waiting: int = 0
    # A breaker's key as people may see it. It is read from the waiting jobs, which alone store it.
    concurrency_key: str = ""

    @property
    def kind(self) -> str:
        return "breaker" if self.key.kind == Kind.LIMIT else self.key.kind.removesuffix("_pause")


def holds(user: Any = None) -> list[Hold]:
    """Return the pauses in force, oldest first. With a user, only what they may see is counted."""
    if not (keys := list(pauses.in_force().order_by("paused_at", "pk"))):
        return []
    jobs, tasks = Job.objects.all(), None
    if user is not None:
        jobs = roles.within(user, roles.VIEW, jobs, "pk")
        tasks = roles.whole_tasks(user, roles.VIEW)
    blocked = jobs.filter(state=Job.State.BLOCKED, blocked_on__in=id_set([k.pk for k in keys]))
    rows = blocked.values_list("blocked_on").annotate(
        count=Count("*"), label=Max("concurrency_key")
    )
    waiting = {key_id: (count, label) for key_id, count, label in rows}
    found: dict[object, Hold] = {}
    for key in keys:
        name, is_breaker = pausing.name_of(key), key.kind == Kind.LIMIT
        if tasks is not None and key.kind != Kind.QUEUE_PAUSE and name not in tasks:
            continue
        until = moment(key.paused_until) if key.paused_until else None
        # A paused task has a key for each of its names.
        pause = found.setdefault(
            key.pk if is_breaker else (key.kind, name),
            Hold(key, name, moment(key.paused_at or 0), until),
        )
        count, label = waiting.get(key.pk, (0, ""))
        if is_breaker:
            pause.waiting, pause.concurrency_key = count, label
        else:  # Jobs stay queued, and not blocked, until a worker claims them.
            pause.waiting += count + queued(Kind(key.kind), key.task, jobs).count()
    return list(found.values())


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


def behind(job: Job) -> int | None:
    """Return how many jobs wait for a dead job's ordering key, or None if it does not hold it."""
    key = Key.objects.filter(digest=job.order_digest).first() if job.order_digest else None
    return _sharing_ordering_key(job).count() if key and job.pk in key.holders else None


def ahead(job: Job, key: Key) -> int | None:
    """Return the id of the job that a blocked job waits for, where there is just one."""
    if key.kind not in (Kind.ORDERING, Kind.IDEMPOTENCY):
        return None
    if key.holders or key.kind == Kind.IDEMPOTENCY:
        return next(iter(key.holders), None)
    return _sharing_ordering_key(job).order_by("pk").values_list("pk", flat=True).first()


def _sharing_ordering_key(job: Job) -> QuerySet[Job]:
    return Job.objects.filter(order_digest=job.order_digest, order_digest__gt="", finished_at=None)
