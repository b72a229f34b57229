"""Counts dead letters by the hour or the day of their latest death."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from itertools import pairwise
from typing import Any

from django.db.models import Case, Count, Q, QuerySet, When
from django.utils import timezone

from ..models import DeadLetter
from ..models.base import as_local
from ..models.deadletter import UNCLOSED
from ..store import db


@dataclass(frozen=True)
class Period:
    start: datetime
    end: datetime
    total: int
    unclosed: int


def now() -> datetime:
    """Return the time by the database's clock, which also wrote the stored times."""
    return datetime.fromtimestamp(db.now(), UTC)


def hours(now: datetime) -> list[datetime]:
    """Return the edges of the last 24 hours on the reader's clock, the current one included."""
    # Counted in UTC, where no hour is skipped or repeated.
    top = timezone.localtime(now).replace(minute=0, second=0, microsecond=0).astimezone(UTC)
    return [top + timedelta(hours=step) for step in range(-23, 2)]


def days(now: datetime) -> list[datetime]:
    """Return the edges of the last 7 days on the reader's calendar, today included."""
    dates = (timezone.localdate(now) + timedelta(days=step) for step in range(-6, 2))
    return [timezone.make_aware(datetime.combine(date, time())) for date in dates]


def periods(letters: QuerySet[DeadLetter], edges: list[datetime]) -> list[Period]:
    rows = _by_period(letters, edges).annotate(unclosed=Count("pk", Q(state__in=UNCLOSED)))
    counts = {row["period"]: (row["total"], row["unclosed"]) for row in rows}
    return [
        Period(start, end, *counts.get(index, (0, 0)))
        for index, (start, end) in enumerate(pairwise(edges))
    ]


def by_group(letters: QuerySet[DeadLetter], edges: list[datetime]) -> dict[str, list[int]]:
    counts: dict[str, list[int]] = defaultdict(lambda: [0] * (len(edges) - 1))
    for row in _by_period(letters, edges, "fingerprint"):
        counts[row["fingerprint"]][row["period"]] = row["total"]
    return counts


def _by_period(letters: QuerySet[DeadLetter], edges: list[datetime], *columns: str) -> Any:
    *starts, end = map(as_local, edges)
    # The latest period is tried first, because in an outage most dead letters are in it.
    period = Case(*(When(died_at__gte=at, then=index) for index, at in [*enumerate(starts)][::-1]))
    recent = letters.filter(died_at__gte=starts[0], died_at__lt=end)
    return recent.values(*columns, period=period).annotate(total=Count("*"))
