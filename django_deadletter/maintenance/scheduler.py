"""The loops that run a worker's services as they fall due: one for jobs, and one for alerts."""

import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from django.db import Error, connections

from ..core.timings import timings
from ..monitoring.alerts import delivery
from ..store import db
from ..store.connections import ConnectionCleaner, cut_if_silent, discard
from . import alerter, reaper
from .base import RunResult, Service
from .failures import StepFailures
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
        services = [*self._services, self._idle_poll]
        runner.put_off_unfinished(services, 0.0)
        for service in self._as_they_fall_due(services):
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
        services = alerter.alert_services(self._idle_poll)
        # A detector that hung waits, so that the alert about it is sent before it hangs again.
        raisers = [service for service in services if isinstance(service, alerter.AlertRaiser)]
        runner.put_off_unfinished(raisers, timings().lease)
        for service in self._as_they_fall_due(services):
            started_at = time.monotonic()
            again_in = runner.run(service).again_in
            service.due_at = min(started_at + service.interval, time.monotonic() + again_in)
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
        self._failures = StepFailures(thread)

    def put_off_unfinished(self, services: Iterable[Service], seconds: float) -> None:
        """Count the step in which the previous process ended as failed, and let others go first."""
        for service in services:
            if service.name == self._failures.unfinished:
                with self._time_limit():
                    self._failures.count(service.name, "it hung, or its process ended")
                service.due_at = time.monotonic() + seconds

    def run(self, service: Service) -> RunResult:
        failure = None
        with self._time_limit(), self._failures.running(service.name):
            try:
                result = service.run()
            except Exception as error:
                # Even a rare step is soon tried again, which shows whether it keeps failing.
                result, failure = RunResult(0, again_in=timings().lease), error
                was_connected = db.connection().connection is not None
                discard(db.connection())
            self._connections.tidy()
            if result.done:  # A project's code may have found one of its own connections dead.
                self._connections.replace_dead()
        with self._time_limit():
            if failure is None:
                self._failures.note_success(service.name)
            else:
                self._failures.note_error(service.name, failure, was_connected)
        return result

    def _time_limit(self) -> AbstractContextManager[None]:
        return self._process.time_limit(self._thread, self._timeout)
