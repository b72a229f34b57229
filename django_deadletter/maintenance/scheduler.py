"""The loops that run a worker's services as they fall due: one for jobs, and one for alerts."""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from django.db import Error, connections

from ..core.timings import timings
from ..execution.logs import brief, log_error, logger
from ..monitoring.alerts import delivery
from ..store import db
from ..store.connections import ConnectionCleaner, cut_if_silent, discard
from . import alerter, reaper
from .base import RunResult, Service
from .idle_poll import IdlePoll
from .loading import without_hanging
from .outbox import OutboxSender
from .services import job_services

THREADS = 2
_JOB_THREAD, _ALERT_THREAD = range(THREADS)
# In a burst, this replaces every job service's interval.
_BURST_INTERVAL = 0.05


class SupervisedProcess(Protocol):
    """What the scheduler needs from the process that it runs in."""

    def wait_for_stop(self, seconds: float) -> bool:
        """Sleep for up to this long, and return whether the process has been told to stop."""

    def time_limit(self, thread: int, seconds: float) -> AbstractContextManager[None]:
        """Have the process replaced if this thread stays in the block for longer."""

    def wake_supervisor(self, first_pass_done: bool) -> None:
        """Tell the supervisor that there may be jobs to claim."""


class Scheduler:
    def __init__(
        self, process: SupervisedProcess, worker: str, queues: Collection[str], burst: bool
    ) -> None:
        self._process = process
        self._burst = burst
        self._services = job_services(worker)
        self._idle_poll = IdlePoll(self._services, queues)

    @without_hanging()
    def run(self) -> None:
        """Run the services until the process is told to stop."""
        # The thread is a daemon, so that a failure of the main thread ends the process.
        alert_thread = threading.Thread(target=self._run_alert_services, daemon=True)
        alert_thread.start()
        self._run_job_services()
        alert_thread.join()

    def _run_job_services(self) -> None:
        runner = _ServiceRunner(self._process, _JOB_THREAD, timings().maintenance_timeout)
        try:
            reaper.wait_for_heartbeats()
        except Error:
            discard(db.connection())

        in_first_pass = set(self._services)
        for service in self._as_they_fall_due([*self._services, self._idle_poll]):
            with cut_if_silent(db.connection()):
                result = runner.run(service)
            interval = _BURST_INTERVAL if self._burst else service.interval
            service.due_at = time.monotonic() + min(interval, result.again_in)
            first_pass_done = False
            if result.again_in and service in in_first_pass:
                in_first_pass.remove(service)
                first_pass_done = not in_first_pass
            if result.done or first_pass_done:
                self._process.wake_supervisor(first_pass_done)
        if self._burst:  # The last pass may have queued jobs for other systems' workers.
            runner.run(OutboxSender(waits_for_broker=True))
        connections.close_all()

    def _run_alert_services(self) -> None:
        runner = _ServiceRunner(self._process, _ALERT_THREAD, delivery.TRY_SECONDS)
        for service in self._as_they_fall_due(alerter.alert_services(self._idle_poll)):
            started_at = time.monotonic()
            service.due_at = started_at + min(service.interval, runner.run(service).again_in)
        alerter.last_pass(runner.run)
        connections.close_all()

    def _as_they_fall_due(self, services: list[Service]) -> Iterator[Service]:
        while True:
            service = min(services, key=lambda each: each.due_at)
            if self._process.wait_for_stop(service.due_at - time.monotonic()):
                return
            yield service


class _ServiceRunner:
    """Runs services on one thread, so that neither a failure nor a hang stops the others."""

    def __init__(self, process: SupervisedProcess, thread: int, timeout: float) -> None:
        self._process, self._thread, self._timeout = process, thread, timeout
        self._connections = ConnectionCleaner()
        self._failing: set[str] = set()

    def run(self, service: Service) -> RunResult:
        with self._process.time_limit(self._thread, self._timeout):
            try:
                result = service.run()
                self._failing.discard(service.name)
            except Exception as error:
                result = RunResult(0)
                discard(db.connection())
                self._log_failure(service, error)
            self._connections.tidy()
            if result.done:  # A project's code may have found one of its own connections dead.
                self._connections.replace_dead()
        return result

    def _log_failure(self, service: Service, error: Exception) -> None:
        """Log a service's failure once, until the service works again."""
        if db.is_outage(error):  # The supervisor reports outages.
            logger.debug("Maintenance is waiting for the database (%s).", brief(error))
        elif service.name not in self._failing:
            log_error(f"The maintenance step {service.name!r} failed", error)
            self._failing.add(service.name)
