"""The worker's main process, which claims jobs, watches its children and records outcomes."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from ..core.processes import readable
from ..core.timings import timings
from ..execution import logs
from ..execution.logs import logger
from ..maintenance import scheduler
from ..store import connections, db
from . import greenlet_guard
from .alive_file import AliveFile
from .channels import AssignmentChannel, ChildReport
from .children import Children
from .database_thread import DatabaseReply, DatabaseRequest, DatabaseThread, Heartbeat
from .fork_server import ForkServer
from .handler_child import HandlerChild
from .in_flight import InFlight
from .maintenance_child import MaintenanceChild
from .options import Options
from .prefetch import Prefetch

# The longest sleep of the loop while a job runs or the worker drains.
_BUSY_SLEEP = 0.05
# A second signal within this time is a wrapper passing on the first.
_SIGNAL_ECHO = 0.5
# While the database thread is busy, reports gather in their pipes for up to this long.
_GATHER_SECONDS = 0.02
# The time for the last write, after the grace period. With the default grace it ends inside 30 s.
_LAST_WRITE = 4.0
# The longest that a burst waits for maintenance's first pass, which may enqueue a tick.
_FIRST_PASS = 30.0


class Supervisor:
    def __init__(self, options: Options) -> None:
        greenlet_guard.keep_unpatched()
        self._options = options
        self._names = [str(number) for number in range(options.processes)]
        self._alive_file = AliveFile(options.alive_file)
        self._channel = AssignmentChannel()
        self._in_flight = InFlight(self._channel)
        self._prefetch = Prefetch(options.processes * options.threads)
        self._database = DatabaseThread(options, on_reply=self._wake_loop)
        self._woken, self._wake = os.pipe()

        # When the request that is under way was sent, or None if the database thread is idle.
        self._asked_at: float | None = None
        self._last_reply = DatabaseReply(DatabaseRequest())
        self._lease_ends: float | None = None
        self._next_heartbeat = self._next_request = self._retry_delay = 0.0
        # When the grace period ends, once the worker has been told to stop.
        self._stop_at = math.inf
        # When maintenance finished its first pass, or when a burst stops waiting for that.
        self._first_pass_at = math.inf
        self.signalled_at: float | None = None
        self._slots_idle = True
        # On SQLite, whatever keeps our heartbeat out keeps every reaper out too.
        self._can_be_cut_off = db.dialect() is db.POSTGRES

    @property
    def _is_stopping(self) -> bool:
        return self._stop_at < math.inf

    def stop(self) -> None:
        """Begin to drain. This is safe to call from a signal handler or another thread."""
        self._stop_at = min(self._stop_at, time.monotonic() + self._options.grace)
        self._wake_loop()

    def _on_signal(self, *args: object) -> None:
        now = time.monotonic()
        self.signalled_at = self.signalled_at or now
        # A second signal ends the grace period.
        if now > self.signalled_at + _SIGNAL_ECHO:
            self._stop_at = min(self._stop_at, now)
        self.stop()

    def run(self, thread: threading.Thread | None = None) -> None:
        """Work until stopped. `thread` is started after the fork, when it is safe to have one."""
        options = self._options
        connections.prepare_to_fork()
        logs.replace_djangos_lines()
        with ExitStack() as stack:
            stack.enter_context(self._stopping_on_signals())
            stack.enter_context(closing(self._alive_file))
            self._fork_server = ForkServer([self._run_handler_child, self._run_maintenance_child])
            stack.callback(self._fork_server.close)
            self._children = Children(self._fork_server, options.grace)
            stack.enter_context(logs.in_background())
            self._database.start()
            stack.callback(self._database.stop)
            if thread:
                thread.start()
            logger.info(
                "Worker %s started: processes=%d threads=%d queues=%s",
                *(options.name, options.processes, options.threads),
                ",".join(options.queues) or "all",
            )
            while not self._is_stopping:
                self._loop_once()
            logger.info("Stopping. Running jobs have %g s to finish.", options.grace)
            while not self._is_done():
                self._loop_once()
            logger.info("Worker %s stopped.", options.name)

    def _run_handler_child(self, fds: Sequence[int]) -> None:
        HandlerChild(self._options, self._channel, fds).run()

    def _run_maintenance_child(self, fds: Sequence[int]) -> None:
        MaintenanceChild(self._options, fds).run()

    def _loop_once(self) -> None:
        """Wait for news, and deal with the children's and then the database thread's."""
        ready = self._wait()
        now = time.monotonic()
        self._alive_file.touch(now)
        announced, reports = self._children.poll()
        self._apply_reports(reports, now)
        if self._in_flight.take_back_unstarted(announced, now):
            self._prefetch.note_unstarted(now)
        self._slots_idle = not any(number > 0 for number in announced)
        if self._fork_server.fileno() in ready:
            reports, child_exit = self._children.collect_exit(now)
            self._apply_reports(reports, now)
            self._in_flight.handle_exit(child_exit, now)
        if reply := self._database.take_reply():
            self._apply_reply(reply, now)
        elif self._last_reply.notifications.fd in ready:
            self._prefetch.expect_work()
        self._manage_children(now)
        signed_off = self._last_reply.request.sign_off and not self._last_reply.failed
        if self._asked_at is not None:
            self._database.cut_if_silent(self._asked_at, now)
        elif now >= self._next_request and not signed_off:
            self._send_request(now)
        # Assignments go out after the request, so that the database is at work meanwhile.
        self._in_flight.send()

    def _wait(self) -> set[int]:
        """Sleep until there is something to do, and return the readable file descriptors."""
        now = time.monotonic()
        fds = [self._woken, *self._children.fds()]
        busy = self._in_flight or not self._slots_idle or self._is_stopping
        until = now + (_BUSY_SLEEP if busy else 1.0)
        if self._asked_at is not None:  # The database thread is busy.
            if self._in_flight and now < self._asked_at + _GATHER_SECONDS:
                fds, until = [self._woken], self._asked_at + _GATHER_SECONDS
            else:
                until = min(until, now + timings().connection_timeout / 4)
        elif now < self._next_request:  # The next request is put off, to grow or after a failure.
            until = min(until, self._next_request)
            if not self._last_reply.failed:
                fds = [self._woken]
        else:
            until = min(until, self._next_heartbeat)
            if not self._is_stopping and self._prefetch.next_claim(len(self._in_flight), now):
                until = min(until, self._prefetch.next_poll)
                fds += filter(None, [self._last_reply.notifications.fd])
        ready = readable(fds, until - now)
        if self._woken in ready:
            os.read(self._woken, 4096)
        return ready

    def _apply_reports(self, reports: list[ChildReport], now: float) -> None:
        self._in_flight.collect_outcomes(reports)
        if seconds := [report.outcome.seconds for report in reports if report.outcome]:
            self._prefetch.note_finished(seconds, now)
        if len(seconds) < len(reports):  # A report with no outcome is a call to look for work.
            self._prefetch.expect_work()
            if any(report.first_pass_done for report in reports):
                self._first_pass_at = now

    def _manage_children(self, now: float) -> None:
        children, options = self._children, self._options
        stopping = self._is_stopping
        # During a drain, a time-out or a crash still needs a child to apply the retry policy.
        needed = not stopping or (now < self._stop_at and bool(self._in_flight))
        children.keep(self._run_handler_child, self._names if needed else [], options.threads, now)
        maintains = self._lease_ends is not None and not stopping
        names = ["maintenance"] if maintains else []
        children.keep(self._run_maintenance_child, names, scheduler.THREADS, now)
        children.enforce_deadlines(self._in_flight.cancelled, now)
        has_lapsed = self._can_be_cut_off and now >= (self._lease_ends or math.inf)
        # A job whose write is refused may have the only copy of an effect's result.
        held = children.hold_waiting(has_lapsed and self._last_reply.is_refused, now)
        if has_lapsed:  # Another worker may have these keys by now.
            children.stop_running(self._in_flight.keyed() - held)
        if now >= self._stop_at:
            children.kill_all()
        if stopping and not children:
            self._in_flight.take_back_all()

    def _send_request(self, now: float) -> None:
        """Ask the database thread for everything that is due, if anything is."""
        in_flight, ended = self._in_flight, self._in_flight.take_ended()
        heartbeat = claim = None
        check_for_work = False
        if now >= self._next_heartbeat:
            slots = self._children.slot_states(in_flight.claim_of, now)
            heartbeat = Heartbeat(in_flight.claims(), slots)
        # An outcome may free a key, so a claim goes with it even if the last one found little.
        if not self._is_stopping and (ended or now >= self._prefetch.next_poll):
            claim = self._prefetch.next_claim(len(in_flight), now)
            is_idle = self._slots_idle and not in_flight
            check_for_work = self._options.burst and is_idle and now >= self._first_pass_at
        sign_off = self._is_stopping and not self._children and not in_flight
        if heartbeat or ended or claim or sign_off:
            peek = bool((heartbeat and in_flight) or self._prefetch.suspicion)
            self._asked_at = now
            self._database.send(
                DatabaseRequest(heartbeat, ended, peek, claim, check_for_work, sign_off)
            )

    def _apply_reply(self, reply: DatabaseReply, now: float) -> None:
        took = now - (self._asked_at or now)
        self._asked_at, self._last_reply = None, reply
        self._apply_heartbeat(reply, now)
        self._apply_claim(reply, now)
        if reply.out_of_work and not self._is_stopping:
            self.stop()
        if reply.failed:
            doubled = max(self._retry_delay * 2, 0.02)
            self._retry_delay = min(doubled, timings().longest_reconnect_delay)
            # The heartbeat also finds out what the failed request left behind.
            self._next_request = self._next_heartbeat = now + self._retry_delay
        else:
            self._retry_delay = 0.0
            self._prefetch.request_seconds = took
            self._next_request = now + self._prefetch.can_wait(len(self._in_flight))

    def _apply_heartbeat(self, reply: DatabaseReply, now: float) -> None:
        if reply.renewed_at is not None:
            self._lease_ends = reply.renewed_at + timings().lease
            self._next_heartbeat = reply.renewed_at + timings().heartbeat
            self._first_pass_at = min(self._first_pass_at, now + _FIRST_PASS)
        if reply.revoked and reply.revoked.gone:
            lost = self._in_flight.forget(reply.revoked.gone, self._children.recording())
            self._children.stop_running(lost)
        if reply.revoked and reply.revoked.cancelled:
            self._in_flight.mark_cancelled(reply.revoked.cancelled)

    def _apply_claim(self, reply: DatabaseReply, now: float) -> None:
        prefetch, notifications = self._prefetch, reply.notifications
        if reply.suspicion is not None:
            prefetch.suspicion = reply.suspicion
        if claim := reply.request.claim:
            prefetch.note_claimed(claim, reply.claimed.total, now, bool(notifications.fd))
            prefetch.note_fair_keys(reply.claimed.fair_keys, reply.claimed.other_jobs)
        # Nothing starts after a signal to stop, or on a lease that may have ended.
        not_after = None if self._is_stopping else self._lease_ends
        self._in_flight.dispatch(reply.claimed.admitted, prefetch.slots, now, not_after or 0.0)
        if notifications.missed:
            prefetch.expect_work()
        elif notifications.heard or self._options.burst:
            prefetch.poll_soon(now)

    def _is_done(self) -> bool:
        # With nothing left to record, a database that is down is not worth waiting for.
        reply = self._last_reply
        if reply.request.sign_off and not (reply.failed and reply.unrecorded):
            return True
        if time.monotonic() > self._stop_at + _LAST_WRITE:
            logger.error("Some outcomes were not recorded. Their jobs will run again.")
            return True
        return False

    def _wake_loop(self) -> None:
        with suppress(OSError):
            os.write(self._wake, b"\0")

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
