"""
The recent history of each task's counters, by periods of three lengths.

Only the fold of the counters writes it, so a job's own transaction does not.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from ..models import TaskActivity
from ..models.base import as_local

OUTCOMES = ("succeeded", "skipped", "failed", "dead")
_HISTOGRAMS = {"task_wait_seconds": "waits", "run_seconds": "runs"}
# PostgreSQL cannot index much more, and another system's message may name any task.
_LONGEST_NAME = 500
_decode_histogram = msgspec.json.Decoder(dict[str, int]).decode


class Span(NamedTuple):
    """How far a chart looks back: so many periods of so many seconds."""

    seconds: int
    periods: int

    def start_of(self, moment: float) -> int:
        return int(moment // self.seconds) * self.seconds

    def starts(self, now: float) -> range:
        """Return the start of each period, of which the last is still under way."""
        end = self.start_of(now) + self.seconds
        return range(end - self.periods * self.seconds, end, self.seconds)


# Each length divides the next, so a shortest period lies within one of each other length.
SPANS = {"hour": Span(120, 30), "day": Span(3600, 24), "week": Span(6 * 3600, 28)}
SHORTEST = SPANS["hour"]


@dataclass(slots=True)
class Activity:
    """A sum of `TaskActivity` rows."""

    succeeded: int = 0
    skipped: int = 0
    failed: int = 0
    dead: int = 0
    waits: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    runs: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))

    @property
    def done(self) -> int:
        return self.succeeded + self.skipped

    @property
    def attempts(self) -> int:
        return self.done + self.failed

    def add_row(
        self, succeeded: int, skipped: int, failed: int, dead: int, waits: str, runs: str
    ) -> None:
        self.succeeded += succeeded
        self.skipped += skipped
        self.failed += failed
        self.dead += dead
        for histogram, stored in (self.waits, waits), (self.runs, runs):
            for bound, count in _decode_histogram(stored).items():
                histogram[bound] += count

    def add_series(self, name: str, labels: list[str], count: int) -> None:
        """Add one of a task's counters. An attempt that was cancelled or is suspect has no part."""
        if name in _HISTOGRAMS:
            getattr(self, _HISTOGRAMS[name])[labels[-1]] += count
            return
        outcome, category = labels
        if outcome == "succeeded":
            self.succeeded += count
        elif outcome == "skipped" and not category:
            self.skipped += count
        # A skip that has a category is a failure that `best_effort` gave up on.
        elif outcome in ("retried", "dead", "skipped"):
            self.failed += count
            self.dead += count if outcome == "dead" else 0


# The arguments of `Activity.add_row`.
COLUMNS = (*OUTCOMES, *_HISTOGRAMS.values())


def add(counted: Iterable[tuple[int, Mapping[tuple[str, ...], float]]]) -> None:
    """Add counters, each with the start of its shortest period. Call it under the fold's lock."""
    added: dict[tuple[Span, int], dict[str, Activity]] = defaultdict(lambda: defaultdict(Activity))
    for moment, counts in counted:
        periods = [added[span, span.start_of(moment)] for span in SPANS.values()]
        for (name, *labels), amount in counts.items():
            if name == "attempts" or (name in _HISTOGRAMS and labels[-1] != "sum"):
                task, *rest = labels
                for by_task in periods:
                    by_task[task[:_LONGEST_NAME]].add_series(name, rest, int(amount))

    rows = []
    for (span, start), by_task in added.items():
        period = TaskActivity.objects.filter(seconds=span.seconds, start=start)
        for task, *stored in period.filter(task__in=by_task).values_list("task", *COLUMNS):
            by_task[task].add_row(*stored)
        rows += [_row(span, start, task, activity) for task, activity in by_task.items()]
    TaskActivity.objects.bulk_create(
        rows,
        update_conflicts=True,
        unique_fields=["seconds", "start", "task"],
        update_fields=COLUMNS,
    )


def _row(span: Span, start: int, task: str, activity: Activity) -> TaskActivity:
    # One period more than a chart shows is kept, which tells a quiet time from a new history.
    expires_at = datetime.fromtimestamp(start + (span.periods + 1) * span.seconds, UTC)
    return TaskActivity(
        seconds=span.seconds,
        start=start,
        task=task,
        expires_at=as_local(expires_at),
        **{name: getattr(activity, name) for name in OUTCOMES},
        waits=msgspec.json.encode(activity.waits).decode(),
        runs=msgspec.json.encode(activity.runs).decode(),
    )
