"""How a detector is declared, and what the detectors share."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum
from typing import Any

from django.db.models import F, Q

from ....core.timings import timings
from ....models import (
    DeadLetter,
)
from ... import trends

# The time between reminders of a problem that waits for a person and is not getting worse.
DAY = 24 * 3600.0
OPEN = Q(state=DeadLetter.State.OPEN)

# It returns how many alerts it has stored.
Detect = Callable[[], int]


class Interval(Enum):
    """The time between two runs of a detector, in leases. A lease is 30 seconds by default."""

    FASTEST = 0.5
    FAST = 1
    MEDIUM = 2
    SLOW = 10
    SLOWEST = 20

    @property
    def seconds(self) -> float:
        return float(self.value) * timings().lease


@dataclass(frozen=True)
class Detector:
    kinds: tuple[str, ...]
    detect: Detect
    interval: Interval


DETECTORS: list[Detector] = []


def detector(*kinds: str, interval: Interval) -> Callable[[Detect], Detect]:
    """Declare kinds of alert, and have maintenance run the decorated function to find them."""

    def register(detect: Detect) -> Detect:
        DETECTORS.append(Detector(kinds, detect, interval))
        return detect

    return register


def example_fields(letters: Any, *more: str) -> dict[str, Any]:
    """Return the first of these dead letters as fields of an alert."""
    first = letters.values("job_id", "queue", "category", *more, attempt=F("job__attempts"))
    return first.first() or {}


def ago(seconds: float) -> datetime:
    return trends.now() - timedelta(seconds=seconds)
