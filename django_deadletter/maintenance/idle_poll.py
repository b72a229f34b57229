"""The service that finds out in one query which others have work, so that idling costs little."""

import time
from collections.abc import Collection, Iterable

from ..core.timings import timings
from ..store import pending_work
from .base import PolledService, RunResult, Service


class IdlePoll(Service):
    name = "looked"

    def __init__(self, services: Iterable[Service], queues: Collection[str]) -> None:
        self._polled = [service for service in services if isinstance(service, PolledService)]
        self._queues = queues
        self._no_deliveries_until = 0.0

    @property
    def interval(self) -> float:
        return timings().idle_poll

    def run(self) -> RunResult:
        """
        Wake the services that have work, and count 1 if a job is queued for this worker.

        Any count wakes the supervisor, which may have missed that job's notification.
        """
        try:
            pending = pending_work.read(self._queues)
        except Exception:
            # One table that cannot be read must not hold up the services that use the others.
            for service in self._polled:
                service.wake_in(0)
            raise
        for service in self._polled:
            service.wake_in(pending.waits[service.name])
        # The answer expires, because alerts have to be sent even when this thread hangs.
        expires_at = time.monotonic() + 2 * self.interval
        self._no_deliveries_until = 0.0 if pending.has_deliveries else expires_at
        return RunResult(int(pending.has_queued))

    def may_have_deliveries(self) -> bool:
        """Return False if a recent poll found no alert waiting to be sent."""
        return time.monotonic() >= self._no_deliveries_until
