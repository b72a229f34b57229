"""
The services that raise and send alerts.

A mail server, a webhook or a receiver may hang, so these share no thread with the other services.
"""

import threading
import time
from collections.abc import Callable

from django.db import connections

from ..client import middleware
from ..core.timings import timings
from ..execution.logs import log_error, logger
from ..monitoring.alerts import delivery
from ..monitoring.alerts.detectors import DETECTORS, Detector
from ..store import db
from .base import RunResult, Service
from .idle_poll import IdlePoll

# How long a process that is about to exit goes on with alerts. It fits the default grace period.
LAST_PASS_SECONDS = 20.0
# How long a detector that may have more to raise leaves the thread to the sender.
_SENDING_SECONDS = 1.0


class AlertRaiser(Service):
    """Runs one detector, which stores an alert for each problem that it finds."""

    def __init__(self, detector: Detector, sender: "AlertSender") -> None:
        self.name = detector.detect.__name__
        self._detector, self._sender = detector, sender

    @property
    def interval(self) -> float:
        return self._detector.interval.seconds

    def run(self) -> RunResult:
        if not (raised := self._detector.detect()):
            return RunResult(0)
        self._sender.wake()
        return RunResult(raised, again_in=_SENDING_SECONDS)


class AlertSender(Service):
    """Sends stored alerts one at a time. With an idle poll, it asks nothing while none waits."""

    name = "delivered"

    def __init__(self, idle_poll: IdlePoll | None) -> None:
        self._idle_poll = idle_poll
        self._expects_work = False

    @property
    def interval(self) -> float:
        return timings().service_interval

    def wake(self) -> None:
        """Run next, without waiting for the idle poll to see a new alert."""
        self.due_at, self._expects_work = 0.0, True

    def run(self) -> RunResult:
        if self._expects_work or not self._idle_poll or self._idle_poll.may_have_deliveries():
            self._expects_work = delivery.send_next()
        return RunResult(1, again_in=0.0) if self._expects_work else RunResult(0)


def alert_services(idle_poll: IdlePoll | None = None) -> list[Service]:
    sender = AlertSender(idle_poll)
    return [*(AlertRaiser(detector, sender) for detector in DETECTORS), sender]


def last_pass(run: Callable[[Service], RunResult]) -> None:
    """Pass each alert service to `run` until it has nothing left to do or the time is up."""
    deadline = time.monotonic() + LAST_PASS_SECONDS
    for service in alert_services():
        # A detector does not repeat in the second half, which is kept for sending.
        repeats_until = deadline - isinstance(service, AlertRaiser) * LAST_PASS_SECONDS / 2
        while time.monotonic() < deadline:
            if not run(service).done or time.monotonic() > repeats_until:
                break


def run_once() -> dict[str, int]:
    """
    Raise and send what is due, without a worker, and return the two counts.

    No supervisor is there to end a channel that hangs, so it is left behind in a thread.
    """
    middleware.instances()  # One of them may listen to `job_dead`.
    counts = {"alerted": 0, AlertSender.name: 0}

    def run_and_count(service: Service) -> RunResult:
        try:
            result = service.run()
        except Exception as error:
            log_error(f"The maintenance step {service.name!r} failed", error)
            return RunResult(0)
        counts["alerted" if isinstance(service, AlertRaiser) else service.name] += result.done
        return result

    def in_a_thread() -> None:
        last_pass(run_and_count)
        connections.close_all()

    if db.connection().in_atomic_block:  # Another thread would not see the caller's rows.
        last_pass(run_and_count)
    else:
        thread = threading.Thread(target=in_a_thread, daemon=True)
        thread.start()
        thread.join(LAST_PASS_SECONDS + 1)
        if thread.is_alive():
            logger.warning("An alert channel or a receiver hung. What is unsent stays stored.")
    return dict(counts)
