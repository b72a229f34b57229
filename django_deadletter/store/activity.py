"""
The recent history of each task's counters, by periods of three lengths.

Only the fold of the counters writes it, so a job's own transaction does not.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from ..models import TaskActivity
from . import db

OUTCOMES = ("succeeded", "skipped", "failed", "dead")
_TABLE = TaskActivity._meta.db_table
_KEY = {"seconds": "integer", "start": "bigint", "task": "text"}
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

    @property
    def kept_for(self) -> int:
        """One period more than a chart shows, which tells a quiet time from a new history."""
        return (self.periods + 1) * self.seconds


# Each length divides the next, so a shortest period lies within one of each other length.
SPANS = {"hour": Span(120, 30), "day": Span(3600, 24), "week": Span(6 * 3600, 28)}
SHORTEST, LONGEST = SPANS["hour"], SPANS["week"]
_KEPT_FOR = {span.seconds: span.kept_for for span in SPANS.values()}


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
    added: dict[tuple[int, int, str], Activity] = defaultdict(Activity)
    for moment, counts in counted:
        periods = [(span.seconds, span.start_of(moment)) for span in SPANS.values()]
        for (name, *labels), amount in counts.items():
            if name == "attempts" or (name in _HISTOGRAMS and labels[-1] != "sum"):
                task, *rest = labels
                for period in periods:
                    added[*period, task[:_LONGEST_NAME]].add_series(name, rest, int(amount))
    if added:
        _add_stored(added)
        _store(added)


def _add_stored(added: Mapping[tuple[int, int, str], Activity]) -> None:
    sql = db.dialect()
    same = " AND ".join(sql.matches(f"old.{name}", f"v.{name}") for name in _KEY)
    stored = db.query(
        f"""SELECT v.seconds, v.start, v.task, {", ".join(COLUMNS)}
            FROM {sql.rows(**_KEY)} CROSS JOIN {_TABLE} AS old WHERE {same}""",
        rows=[dict(zip(_KEY, key, strict=True)) for key in added],
    )
    for seconds, start, task, *row in stored:
        added[seconds, start, task].add_row(*row)


def _store(activities: Mapping[tuple[int, int, str], Activity]) -> None:
    sql = db.dialect()
    types = _KEY | dict.fromkeys(OUTCOMES, "bigint") | {"waits": "text", "runs": "text"}
    rows = [
        {
            **dict(zip(_KEY, (seconds, start, task), strict=True)),
            **{name: getattr(activity, name) for name in OUTCOMES},
            "waits": db.to_json(activity.waits),
            "runs": db.to_json(activity.runs),
            "expiry": start + _KEPT_FOR[seconds],
        }
        for (seconds, start, task), activity in activities.items()
    ]
    # Without the WHERE, SQLite would take ON for the start of a join.
    db.query(
        f"""INSERT INTO {_TABLE} ({", ".join(types)}, expires_at)
            SELECT {", ".join(types)}, {sql.from_epoch("expiry")}
            FROM {sql.rows(**types, expiry="bigint")} WHERE true
            ON CONFLICT ({", ".join(_KEY)})
            DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in COLUMNS)}""",
        rows=rows,
    )
