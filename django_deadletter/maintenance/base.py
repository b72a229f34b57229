"""What every maintenance service has: a name, an interval and a `run` method."""

import math
import time
from abc import ABC, abstractmethod
from typing import NamedTuple

from ..core.timings import timings


class RunResult(NamedTuple):
    # How many jobs, rows or alerts the run dealt with.
    done: int
    # The seconds until the service has more to do, if it knows. Zero means at once.
    again_in: float = math.inf


class Service(ABC):
    """One periodic duty. Any number of workers may run the same service at once."""

    # The word that `deadletter reap` prints beside the count, and that a failure is logged under.
    name: str
    # When the scheduler next runs the service, on the monotonic clock.
    due_at = 0.0

    @property
    @abstractmethod
    def interval(self) -> float:
        """The most seconds between two runs."""

    @abstractmethod
    def run(self) -> RunResult:
        """Do one bounded batch of work."""


class PolledService(Service):
    """A service that the idle poll wakes when it has work. Its interval is only a fallback."""

    @property
    def interval(self) -> float:
        return timings().unwoken_service_interval

    def wake_in(self, seconds: float) -> None:
        self.due_at = min(self.due_at, time.monotonic() + max(seconds, 0.0))
