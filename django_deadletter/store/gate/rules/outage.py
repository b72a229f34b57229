"""The breakers that need no option: that of a task, and that of a service."""

from ....core.conf import Service, config
from ....core.records import Claim, Outcome, limits_of
from .base import Queued
from .breaker import BreakerKey


class OutageKey(BreakerKey):
    """
    The breaker of a task that sets none. Its row is made at the task's first failure.

    Claims look at it only while it has tripped. `limits` are those that the latest failure brought.
    """

    reason = "it waits for an outage to end"
    threshold = None

    def count_failure(self, outcome: Outcome, now: float) -> None:
        if outcome.symptom and outcome.limits is not None:
            self.row.limits = outcome.limits
        super().count_failure(outcome, now)

    def expiry(self, job: Claim | Queued, now: float) -> float | None:
        return end_of_window(job, self.row.limits, now)


class ServiceOutageKey(BreakerKey):
    """The breaker that all the tasks which use a service share."""

    reason = "it waits for a service's outage to end"

    @property
    def threshold(self) -> int | None:
        return config().SERVICES.get(self.task, Service()).breaker

    def expiry(self, job: Claim | Queued, now: float) -> float | None:
        return end_of_window(job, job.limits, now)


def end_of_window(job: Claim | Queued, limits: str, now: float) -> float | None:
    """Return when a job's `retry_window` ends, if the project has set one. It goes on running."""
    window = limits_of(limits).window
    return None if window is None or job.is_brokered else now + window - job.window_used
