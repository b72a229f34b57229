"""The service that queues waiting jobs whose event, time or last member has come."""

from ..store import events, waiting
from .base import PolledService, RunResult

# What is still due after a pass is locked by another transaction.
_PAUSE = 0.05


class Waker(PolledService):
    name = "woken"

    def run(self) -> RunResult:
        if (seconds := waiting.seconds_to_next()) > 0:
            return RunResult(0, seconds)
        by_time, more_are_due = waiting.check_due()
        by_event, more_are_new = events.deliver()
        return RunResult(by_time + by_event, 0.0 if more_are_due or more_are_new else _PAUSE)
