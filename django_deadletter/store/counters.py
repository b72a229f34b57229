"""
Counters that live in the database, so they are right in any process and outlast pruning.

A transaction appends one row and never updates one, so no row is hot.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from ..models import CounterBatch
from . import db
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

    def observe(self, histogram: str, label: str, seconds: Iterable[float]) -> None:
        """Add durations to a histogram's buckets and its sum."""
        ordered, counted = sorted(seconds), 0
        for bound, name in zip(BUCKETS, BUCKET_LABELS, strict=True):
            if (within := bisect_right(ordered, bound)) > counted:
                self[histogram, label, name] += within - counted
                counted = within
        if ordered:
            self[histogram, label, "sum"] += sum(ordered[bisect_right(ordered, 0.0) :])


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
    return _merge(CounterBatch.objects.order_by("pk").values_list("counts", flat=True))


def of(counts: Counts, name: str) -> dict[Series, float]:
    """Return one counter's amounts, by its label values."""
    return {series[1:]: amount for series, amount in counts.items() if series[0] == name}


def fold() -> tuple[int, float]:
    """
    Merge a batch of rows into the oldest row.

    Return how many were deleted, and the seconds until it is worth repeating.
    """
    oldest = list(CounterBatch.objects.order_by("pk").values_list("pk", flat=True)[:2])
    if len(oldest) < 2:
        return 0, math.inf
    with db.transaction():
        # The lock on the oldest row makes this the only worker that folds now.
        lock = CounterBatch.objects.filter(pk=oldest[0]).select_for_update(skip_locked=True)
        if not lock.exists():
            return 0, math.inf
        rows = dict(CounterBatch.objects.order_by("pk").values_list("pk", "counts")[:_FOLD_BATCH])
        first, *rest = rows
        CounterBatch.objects.filter(pk=first).update(counts=encode(_merge(rows.values())))
        CounterBatch.objects.filter(pk__in=id_set(rest)).delete()
    return len(rest), 0.0 if len(rows) == _FOLD_BATCH else math.inf


def encode(counts: Mapping[Series, float]) -> str:
    return msgspec.json.encode([(*series, amount) for series, amount in counts.items()]).decode()


def _merge(rows: Iterable[str]) -> Counts:
    merged = Counts()
    seen: dict[str, set[str]] = {label: {OTHER} for label in MOST_VALUES}

    def bounded(label: str, value: str) -> str:
        if label in seen and value not in seen[label]:
            if len(seen[label]) > MOST_VALUES[label]:
                return OTHER
            seen[label].add(value)
        return value

    for row in rows:
        for name, *values, amount in msgspec.json.decode(row):
            series = (name, *values)
            # A counter from a newer release has labels that this one does not know.
            if series not in merged and name in LABELS:
                series = (name, *map(bounded, LABELS[name], values))
            merged[series] += amount
    return merged
