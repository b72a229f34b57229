"""The service that ends tripped breakers which have no jobs left, and so would never probe."""

from ..core.timings import timings
from ..store import pauses
from .base import RunResult, Service


class BreakerCloser(Service):
    name = "closed"

    @property
    def interval(self) -> float:
        return timings().breaker_idle

    def run(self) -> RunResult:
        closed = pauses.end_idle_breakers() + pauses.end_idle_outages()
        return RunResult(closed, again_in=0.0) if closed else RunResult(0)
