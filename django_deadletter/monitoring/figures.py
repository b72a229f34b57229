"""The numbers on the console's overview page."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from statistics import median

from django.db.models import Count, Q, QuerySet

from ..models import DeadLetter, Job, LostWorker, ReplayItem, Worker
from ..models.base import as_local
from ..store.sets import id_set

# The median of this many dead letters is close enough, and needs no join of two large tables.
_SAMPLE = 1000
_JOBS_SHOWN = 10


@dataclass(frozen=True)
class WorkerStatus:
    worker: Worker
    state: Worker.State
    # How many of the viewer's jobs it holds.
    running: int

    @property
    def has_lease(self) -> bool:
        return self.state != Worker.State.LOST


@dataclass(frozen=True)
class Loss:
    """A worker that was reaped."""

    worker: LostWorker
    # The first of the jobs that were taken from it, of those that the viewer may see.
    jobs: list[Job]
    more_jobs: int
    # It was only frozen or cut off, and has a lease again.
    is_back: bool


def letter_counts(letters: QuerySet[DeadLetter], now: datetime) -> dict[str, int]:
    return letters.aggregate(
        open=Count("pk", Q(state=DeadLetter.State.OPEN)),
        replaying=Count("pk", Q(state=DeadLetter.State.REPLAYING)),
        last_hour=Count("pk", Q(died_at__gte=as_local(now - timedelta(hours=1)))),
        last_day=Count("pk", Q(died_at__gte=as_local(now - timedelta(days=1)))),
    )


def oldest_open(letters: QuerySet[DeadLetter]) -> DeadLetter | None:
    """Return the open dead letter whose first death is oldest. A failed replay does not count."""
    waiting = letters.filter(state=DeadLetter.State.OPEN).only("task", "created_at")
    return waiting.order_by("created_at", "pk").first()


def time_to_dead_letter(letters: QuerySet[DeadLetter], since: datetime) -> timedelta | None:
    """Return the median time from when a job was meant to run until its first death."""
    latest = letters.filter(died_at__gte=as_local(since)).order_by("-died_at")[:_SAMPLE]
    sample = DeadLetter.objects.filter(pk__in=latest.values("pk"))
    times = sample.values_list("job__scheduled_at", "created_at")
    seconds = [died.timestamp() - due.timestamp() for due, died in times]
    return timedelta(seconds=median(seconds)) if seconds else None


def replay_outcomes(items: QuerySet[ReplayItem], since: datetime) -> tuple[int, int]:
    """Return how many jobs succeeded and how many ended, in the replays confirmed since then."""
    ended = items.filter(
        replay__created_at__gte=as_local(since),
        state__in=["succeeded", "failed_same", "failed_new"],
    )
    counts = dict(ended.values_list("state").annotate(Count("pk")))
    return counts.get("succeeded", 0), sum(counts.values())


def workers(jobs: QuerySet[Job], now: datetime) -> list[WorkerStatus]:
    running = dict(jobs.filter(state=Job.State.RUNNING).values_list("worker").annotate(Count("pk")))
    return [
        WorkerStatus(worker, worker.state_at(now), running.get(worker.name, 0))
        for worker in Worker.objects.order_by("name")
    ]


def losses(lost: Sequence[LostWorker], jobs: QuerySet[Job]) -> list[Loss]:
    """Return these lost workers, each with those of `jobs` that it held."""
    if not lost:
        return []
    held = jobs.filter(pk__in=id_set(pk for worker in lost for pk in worker.jobs))
    by_id = {job.pk: job for job in held.only("task", "state")}
    leased = set(Worker.objects.values_list("name", flat=True))
    found = []
    for worker in lost:
        own = [by_id[pk] for pk in worker.jobs if pk in by_id]
        more = len(own[_JOBS_SHOWN:])
        found.append(Loss(worker, own[:_JOBS_SHOWN], more, worker.name in leased))
    return found
