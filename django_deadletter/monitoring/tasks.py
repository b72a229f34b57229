"""What each task has done lately, and what waits for it, as far as a user may see."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from django.db.models import Count, Min, Q, QuerySet, Sum

from ..models import BacklogPeak, DeadLetter, Job, TaskActivity
from ..models.base import as_aware
from ..models.job import UNFINISHED_STATES
from ..services import roles
from ..store import counters, db
from ..store.activity import COLUMNS, LONGEST, OUTCOMES, SHORTEST, Activity, Span

# Maintenance folds the counters about once a second.
_LATE_SECONDS = 30


class History:
    """
    The attempts that ended in a span, of the tasks all of whose jobs a user may see.

    Counters know no tags, so they cannot be narrowed to some of a task's jobs.
    """

    def __init__(self, user: Any, span: Span, now: datetime) -> None:
        self.span, self.starts = span, span.starts(now.timestamp())
        self.since = datetime.fromtimestamp(self.starts[0], UTC)
        self._now = now
        # None is every task.
        self.tasks = roles.whole_tasks(user, roles.VIEW)

    @cached_property
    def seconds(self) -> float:
        """The time over which a rate is taken. A history that is younger than the span has less."""
        counted_from = max(self.starts[0], _first_start(LONGEST))
        return max(self._now.timestamp() - counted_from, SHORTEST.seconds)

    def covers(self, task: str) -> bool:
        return self.tasks is None or task in self.tasks

    def has_any_of(self, task: str) -> bool:
        """Return whether the task has history in this span or another."""
        return TaskActivity.objects.filter(task=task).exists()

    def by_period(self, tasks: Collection[str] | None = None) -> list[Activity]:
        """Return each period's counts, without its times. The database adds them up."""
        sums = self._rows(tasks).values_list("start").annotate(*(Sum(name) for name in OUTCOMES))
        found = {start: Activity(*counts) for start, *counts in sums}
        return [found.get(start, Activity()) for start in self.starts]

    def of_task(self, task: str) -> tuple[Activity, list[Activity]]:
        """Return one task's counts and times, over the whole span and in each period."""
        whole, periods = Activity(), {start: Activity() for start in self.starts}
        for start, *row in self._rows([task]).values_list("start", *COLUMNS):
            whole.add_row(*row)
            periods[start].add_row(*row)
        return whole, list(periods.values())

    def backlog_peaks(self, task: str, now: "Backlog") -> list[tuple[int, int] | None]:
        """Return each period's largest backlog and its blocked jobs, or None with no sample."""
        rows = BacklogPeak.objects.filter(seconds=self.span.seconds, start__gte=self.starts[0])
        peaks = {row.start: tuple(row.by_task.get(task, (0, 0))) for row in rows}
        # The period under way may have no sample yet, or a smaller one than the page shows.
        latest = now.due, now.jobs[Job.State.BLOCKED]
        peaks[self.starts[-1]] = max(latest, peaks.get(self.starts[-1], latest))
        return [peaks.get(start) for start in self.starts]

    def by_task(self) -> dict[str, Activity]:
        """Return each task's counts and times over the whole span."""
        found: dict[str, Activity] = defaultdict(Activity)
        for task, *row in self._rows().values_list("task", *COLUMNS):
            found[task].add_row(*row)
        return dict(found)

    def began_at(self) -> datetime | None:
        """Return when counting began or began again, if that was within the span."""
        first = _first_start(self.span)
        return datetime.fromtimestamp(first, UTC) if first > self.starts[0] else None

    def _rows(self, tasks: Collection[str] | None = None) -> QuerySet[TaskActivity]:
        rows = TaskActivity.objects.filter(
            seconds=self.span.seconds, start__range=(self.starts[0], self.starts[-1])
        )
        for names in self.tasks, tasks:
            rows = rows if names is None else rows.filter(task__in=names)
        return rows


def _first_start(span: Span) -> int:
    kept = TaskActivity.objects.filter(seconds=span.seconds)
    return int(kept.aggregate(first=Min("start", default=0))["first"])


def uncounted_since(now: datetime) -> datetime | None:
    """Return since when attempts are missing from the history, if no maintenance adds them."""
    since = counters.unfolded_since()
    if since is None or since > now.timestamp() - _LATE_SECONDS:
        return None
    return datetime.fromtimestamp(since, UTC)


def percentile(histogram: Mapping[str, int], percent: int) -> float | None:
    """Estimate a percentile in seconds. The true one lies in the same bucket."""
    rank = math.ceil(sum(histogram.values()) * percent / 100)
    for upper, count in sorted((float(bound), count) for bound, count in histogram.items()):
        if rank <= count:
            bucket = bisect_left(counters.FINE_BUCKETS, upper)
            lower = counters.FINE_BUCKETS[bucket - 1] if bucket else 0.0
            return lower if math.isinf(upper) else lower + (upper - lower) * (rank - 0.5) / count
        rank -= count
    return None


@dataclass
class Backlog:
    """A task's unfinished jobs and open dead letters."""

    jobs: Counter[str] = field(default_factory=Counter)
    queues: set[str] = field(default_factory=set)
    # When the queued or blocked job that has waited longest was due.
    due_since: datetime | None = None
    open_letters: int = 0

    @property
    def due(self) -> int:
        return self.jobs[Job.State.QUEUED] + self.jobs[Job.State.BLOCKED]


@db.for_large_joins()
def backlogs(user: Any, task: str | None = None) -> dict[str, Backlog]:
    """Return by task what a user may see of the work that is left. It reads no finished job."""
    chosen = Q() if task is None else Q(task=task)
    found: dict[str, Backlog] = defaultdict(Backlog)
    jobs = roles.within(user, roles.VIEW, Job.objects.filter(chosen), "pk")
    # Each state is counted by itself, from its partial index.
    for state in UNFINISHED_STATES:
        rows = jobs.filter(state=state).values_list("task", "queue")
        for name, queue, count, run_at in rows.annotate(Count("pk"), Min("run_at")):
            backlog = found[name]
            backlog.jobs[state] += count
            backlog.queues.add(queue)
            if state in (Job.State.QUEUED, Job.State.BLOCKED):
                backlog.due_since = min(as_aware(run_at), backlog.due_since or as_aware(run_at))
    if roles.may(user, roles.VIEW):
        letters = DeadLetter.objects.filter(chosen, state=DeadLetter.State.OPEN)
        visible = roles.within(user, roles.VIEW, letters)
        for name, count in visible.values_list("task").annotate(Count("pk")):
            found[name].open_letters = count
    return dict(found)
