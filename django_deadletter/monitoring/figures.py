"""The numbers on the console's overview page."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from statistics import median

from django.db.models import Count, Q, QuerySet

from ..models import DeadLetter, Job, ReplayItem, Worker
from ..models.base import as_local

# The median of this many dead letters is close enough, and needs no join of two large tables.
_SAMPLE = 1000


@dataclass(frozen=True)
class WorkerStatus:
    worker: Worker
    is_alive: bool
    running: int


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
        WorkerStatus(
            worker,
            is_alive=now.timestamp() - worker.heartbeat_at.timestamp() <= worker.lease,
            running=running.get(worker.name, 0),
        )
        for worker in Worker.objects.order_by("name")
    ]
