"""
Counters that live in the database, so they are right in any process and outlast pruning.

A transaction appends one row and never updates one, so no row is hot. Its histograms are finer
than the totals keep them, and its waits are by task too. That detail goes to `store.activity`.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

import msgspec

from ..models import CounterBatch
from . import activity, db
from .db import Prepare
from .sets import id_set

# A counter's name and label values.
Series = tuple[str, ...]

# Each counter's labels. A histogram's last label is a bucket's upper bound, or "sum".
LABELS = {
    # This is the only counter that can go down: a replay takes a job out of "dead".
    "finished": ("queue", "state"),
    "attempts": ("task", "outcome", "category"),
    "skipped": ("task", "reason"),
    "dead_letters": ("task", "category", "reason"),
    "reaped": ("queue",),
    "replay_outcomes": ("task", "outcome"),
    "wait_seconds": ("queue", "le"),
    "run_seconds": ("task", "le"),
    "seconds_to_dead_letter": ("queue", "le"),
}
BUCKETS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600, 6 * 3600, math.inf)
OTHER = "other"

BUCKET_LABELS = [f"{bound:g}" for bound in BUCKETS]
# From a millisecond to eight days, each at most half as much again as the one before.
FINE_BUCKETS = sorted(
    {float(f"{step}e{power}") for step in (1, 1.5, 2, 3, 4, 5, 7) for power in range(-3, 6)}
    | set(BUCKETS)
)
_FINE_LABELS = [f"{bound:g}" for bound in FINE_BUCKETS]
_WIDER_BUCKET = {f"{fine:g}": BUCKET_LABELS[bisect_left(BUCKETS, fine)] for fine in FINE_BUCKETS}
# The first so many values of a label are kept apart, and later ones count as OTHER.
MOST_VALUES = {"queue": 100, "task": 500, "reason": 200}
_LABEL_LIKE = re.compile(r"[\w .-]{1,40}")
_FOLD_BATCH = 2000
# It takes `counts` from `encode`. A FROM clause may follow it.
ADD_SQL = f"INSERT INTO {CounterBatch._meta.db_table} (counts) SELECT CAST(%(counts)s AS text)"


class Counts(defaultdict[Series, float]):
    """Amounts by series."""

    def __init__(self) -> None:
        super().__init__(float)

    def observe(self, histogram: Series, seconds: Iterable[float]) -> None:
        """Add durations to the buckets and the sum of a histogram, given with its labels."""
        ordered, counted = sorted(seconds), 0
        while counted < len(ordered):
            bucket = bisect_left(FINE_BUCKETS, ordered[counted])
            within = bisect_right(ordered, FINE_BUCKETS[bucket], counted + 1)
            self[*histogram, _FINE_LABELS[bucket]] += within - counted
            counted = within
        if ordered:
            self[*histogram, "sum"] += sum(ordered[bisect_right(ordered, 0.0) :])


def reason_label(reason: str) -> str:
    """Return a reason's short phrase as a label, or OTHER for a sentence, which fits one job."""
    phrase = reason.partition(" (")[0]
    return phrase if _LABEL_LIKE.fullmatch(phrase) else OTHER


def add(counts: Mapping[Series, float]) -> None:
    """Add to the counters. Call it in the transaction that did the things counted."""
    if counts:
        statement = f"{ADD_SQL} RETURNING id"
        db.query(statement, {"counts": encode(counts)}, prepare=Prepare.ALWAYS)


def totals() -> Counts:
    """Return all counters. It takes one statement and no lock, and a fold cannot change them."""
    return _as_totals([_sum(CounterBatch.objects.order_by("pk").values_list("counts", flat=True))])


def unfolded_since() -> float | None:
    """Return the time of the oldest counts that `store.activity` does not have yet."""
    times = CounterBatch.objects.order_by("pk").values_list("added_at", flat=True)[:2]
    return next((added_at.timestamp() for added_at in times if added_at), None)


def of(counts: Counts, name: str) -> dict[Series, float]:
    """Return one counter's amounts, by its label values."""
    return {series[1:]: amount for series, amount in counts.items() if series[0] == name}


def fold() -> tuple[int, float]:
    """
    Merge a batch of rows into the oldest row, and add them to the tasks' history.

    Return how many were deleted, and the seconds until it is worth repeating.
    """
    oldest = list(CounterBatch.objects.order_by("pk").values_list("pk", "added_at")[:2])
    if len(oldest) < 2 and not any(added_at for _, added_at in oldest):
        return 0, math.inf
    with db.transaction():
        # The lock on the oldest row makes this the only worker that folds now.
        lock = CounterBatch.objects.filter(pk=oldest[0][0]).select_for_update(skip_locked=True)
        if not lock.exists():
            return 0, math.inf
        rows = db.query(
            f"""SELECT id, {db.dialect().epoch("added_at")}, counts
                FROM {CounterBatch._meta.db_table} ORDER BY id LIMIT {_FOLD_BATCH}"""
        )
        periods = list(_by_period(rows))
        activity.add((start, counts) for start, counts in periods if start is not None)
        first, *rest = (pk for pk, _, _ in rows)
        merged = encode(_as_totals(counts for _, counts in periods))
        CounterBatch.objects.filter(pk=first).update(counts=merged, added_at=None)
        CounterBatch.objects.filter(pk__in=id_set(rest)).delete()
    return len(rest), 0.0 if len(rows) == _FOLD_BATCH else math.inf


def encode(counts: Mapping[Series, float]) -> str:
    return msgspec.json.encode([(*series, amount) for series, amount in counts.items()]).decode()


def _by_period(rows: list[tuple[int, float | None, str]]) -> Iterator[tuple[int | None, Counts]]:
    """Sum the neighbouring rows of each period. The row of the totals has no period."""
    start_of = activity.SHORTEST.start_of
    for start, some in groupby(rows, lambda row: start_of(row[1]) if row[1] else None):
        yield start, _sum(counts for _, _, counts in some)


def _sum(rows: Iterable[str]) -> Counts:
    summed = Counts()
    for row in rows:
        for *series, amount in msgspec.json.decode(row):
            summed[tuple(series)] += amount
    return summed


def _as_totals(parts: Iterable[Counts]) -> Counts:
    """Merge counts into the series of `LABELS`, with wide buckets and bounded labels."""
    merged = Counts()
    seen: dict[str, set[str]] = {label: {OTHER} for label in MOST_VALUES}

    def bounded(label: str, value: str) -> str:
        if label == "le":
            return _WIDER_BUCKET.get(value, value)
        if label in seen and value not in seen[label]:
            if len(seen[label]) > MOST_VALUES[label]:
                return OTHER
            seen[label].add(value)
        return value

    for counts in parts:
        for series, amount in counts.items():
            if series[0] == "task_wait_seconds":
                series = ("wait_seconds", *series[2:])
            # A counter from a newer release has labels that this one does not know.
            if series not in merged and (labels := LABELS.get(series[0])):
                series = (series[0], *map(bounded, labels, series[1:]))
            merged[series] += amount
    return merged
