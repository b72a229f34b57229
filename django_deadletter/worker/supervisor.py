"""The worker's main process. It claims, sends heartbeats, kills and records, and no more."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import SimpleQueue

from ..core.processes import readable
from ..core.timings import timings
from ..execution import logs
from ..execution.logs import logger
from ..store import connections, db
from . import maintenance_child
from .alive_file import AliveFile
from .channels import Report, Tickets
from .children import Children
from .database_thread import Exchange, Ledger
from .fork_server import Nursery
from .handler_child import HandlerChild
from .in_flight import Holdings
from .options import Options
from .prefetch import Intake

_TICK = 0.05
_ECHO = 0.5
# While a write is in flight, reports gather in their pipes for up to this long.
_GATHER = 0.02
# After the grace period, for the last write. With the default grace it ends inside 30 s.
_LAST_WRITE = 4.0
# The longest that a burst waits for maintenance's first pass, which may enqueue a tick.
_FIRST_PASS = 30.0


class Supervisor:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._names = [str(number) for number in range(options.processes)]
        self._alive_file = AliveFile(options.alive_file)
        self._tickets = Tickets()
        self._holdings = Holdings(self._tickets)
        self._intake = Intake(options.processes * options.threads)
        self._ledger = Ledger(options)
        self._patience = timings().connection_timeout
        self._woken, self._wake = os.pipe()
        self._asked: SimpleQueue[Exchange | None] = SimpleQueue()
        self._answered: SimpleQueue[Exchange] = SimpleQueue()

        self._in_flight_since: float | None = None
        self._last = Exchange([])
        self._lease_ends: float | None = None
        self._next_heartbeat = self._next_try = self._retry_delay = 0.0
        self._stop_at = self._maintained_at = math.inf
        self.signalled_at: float | None = None
        self._slots_idle = True
        # On SQLite, whatever keeps our heartbeat out keeps every reaper out too.
        self._can_be_cut_off = db.dialect() is db.POSTGRES

    def stop(self) -> None:
        """Drain. Safe to call from a signal handler or a thread."""
        self._stop_at = min(self._stop_at, time.monotonic() + self._options.grace)
        self._nudge()

    def _on_signal(self, *args: object) -> None:
        now = time.monotonic()
        self.signalled_at = self.signalled_at or now
        # A later signal ends the grace period. One that comes at once is a wrapper's echo.
        if now > self.signalled_at + _ECHO:
            self._stop_at = min(self._stop_at, now)
        self.stop()

    def run(self, started: threading.Thread | None = None) -> None:
        """Work until stopped. `started` is a thread to start once it is safe to have one."""
        options = self._options
        connections.prepare_to_fork()
        logs.replace_djangos_lines()
        with ExitStack() as stack:
            stack.enter_context(self._stopping_on_signals())
            stack.enter_context(closing(self._alive_file))
            self._nursery = stack.enter_context(closing(Nursery([self._handle, self._maintain])))
            self._children = Children(self._nursery, options.grace)
            stack.enter_context(logs.in_background())
            threading.Thread(target=self._keep_ledger, daemon=True).start()
            stack.callback(self._asked.put, None)
            if started:
                started.start()
            logger.info(
                "Worker %s started: processes=%d threads=%d queues=%s",
                *(options.name, options.processes, options.threads),
                ",".join(options.queues) or "all",
            )
            while self._stop_at == math.inf:
                self._turn()
            logger.info("Stopping. Running jobs have %g s to finish.", options.grace)
            while not self._is_done():
                self._turn()
            logger.info("Worker %s stopped.", options.name)

    def _handle(self, fds: Sequence[int]) -> None:
        HandlerChild(self._options, self._tickets, fds).run()

    def _maintain(self, fds: Sequence[int]) -> None:
        maintenance_child.run(self._options, fds)

    def _keep_ledger(self) -> None:
        while exchange := self._asked.get():
            self._ledger.carry_out(exchange)
            self._answered.put(exchange)
            self._nudge()

    def _turn(self) -> None:
        ready = self._wait()
        now = time.monotonic()
        self._alive_file.touch(now)
        announced, reports = self._children.look()
        self._settle(reports, now)
        self._holdings.take_back_unstarted(announced, now)
        self._slots_idle = not any(ticket > 0 for ticket in announced)
        if self._nursery.fileno() in ready:
            reports, death = self._children.bury_next(now)
            self._settle(reports, now)
            self._holdings.blame(death, now)
        if not self._answered.empty():
            self._hear_answer(self._answered.get(), now)
        elif self._last.listening_on in ready:
            self._intake.expect_work()
        self._tend_children(now)
        signed_off = self._last.sign_off and not self._last.failed
        if self._in_flight_since is not None:
            self._ledger.watch(self._in_flight_since, now)
        elif now >= self._next_try and not signed_off:
            self._ask(now)
        # After asking, so that the database is at work meanwhile.
        self._holdings.send()

    def _wait(self) -> set[int]:
        now = time.monotonic()
        fds = [self._woken, *self._children.fds()]
        busy = self._holdings or not self._slots_idle or self._stop_at < math.inf
        until = now + (_TICK if busy else 1.0)
        if self._in_flight_since is not None:
            if self._holdings and now < self._in_flight_since + _GATHER:
                fds, until = [self._woken], self._in_flight_since + _GATHER
            else:
                until = min(until, now + self._patience / 4)
        elif now < self._next_try:
            until = min(until, self._next_try)
            if not self._last.failed:
                fds = [self._woken]
        else:
            until = min(until, self._next_heartbeat)
            if self._stop_at == math.inf and self._intake.room(len(self._holdings), now):
                until = min(until, self._intake.next_poll)
                fds += filter(None, [self._last.listening_on])
        ready = readable(fds, until - now)
        if self._woken in ready:
            os.read(self._woken, 4096)
        return ready

    def _settle(self, reports: list[Report], now: float) -> None:
        self._holdings.settle(reports)
        if seconds := [report.outcome.seconds for report in reports if report.outcome]:
            self._intake.finished(seconds, now)
        if len(seconds) < len(reports):
            self._intake.expect_work()
            if any(report.maintained for report in reports):
                self._maintained_at = now

    def _tend_children(self, now: float) -> None:
        children, options = self._children, self._options
        stopping = self._stop_at < math.inf
        # During a drain, a time-out or a crash still needs a child to judge it.
        needed = not stopping or (now < self._stop_at and bool(self._holdings))
        children.keep(self._handle, self._names if needed else [], options.threads, now)
        maintains = self._lease_ends is not None and not stopping
        children.keep(self._maintain, ["maintenance"] if maintains else [], 2, now)
        children.enforce_deadlines(self._holdings.cancelled, now)
        if self._can_be_cut_off and self._lease_ends is not None and now >= self._lease_ends:
            # Another worker may have these keys by now.
            children.stop_running(self._holdings.keyed())
        if now >= self._stop_at:
            children.kill_all()
        if stopping and not children:
            self._holdings.take_back_all()

    def _ask(self, now: float) -> None:
        exchange = Exchange(self._holdings.take_ended())
        if now >= self._next_heartbeat:
            exchange.held = self._holdings.claims()
            exchange.slots = self._children.slots(self._holdings.claim_of, now)
        if self._stop_at < math.inf:
            exchange.sign_off = not self._children and not self._holdings
        elif now >= self._intake.next_poll:
            exchange.order = self._intake.room(len(self._holdings), now)
            idle = self._slots_idle and not self._holdings
            exchange.check_for_work = self._options.burst and idle and now >= self._maintained_at
        if exchange.ended or exchange.order or exchange.sign_off or exchange.held is not None:
            exchange.peek = bool(exchange.held or self._intake.suspicion)
            self._in_flight_since = now
            self._asked.put(exchange)

    def _hear_answer(self, exchange: Exchange, now: float) -> None:
        took = now - (self._in_flight_since or now)
        self._in_flight_since, self._last = None, exchange
        if exchange.renewed_at is not None:
            self._lease_ends = exchange.renewed_at + timings().lease
            self._maintained_at = min(self._maintained_at, now + _FIRST_PASS)
            self._next_heartbeat = exchange.renewed_at + timings().heartbeat
        if exchange.gone:
            self._children.stop_running(self._holdings.forget(exchange.gone))
        if exchange.cancelled:
            self._holdings.mark_cancelled(exchange.cancelled)
        if exchange.suspicion is not None:
            self._intake.suspicion = exchange.suspicion
        if exchange.order:
            self._intake.filled(exchange.order, exchange.claimed, now, bool(exchange.listening_on))
        # Nothing starts after a signal to stop, or on a lease that may have ended.
        not_after = self._lease_ends if self._stop_at == math.inf else None
        self._holdings.dispatch(exchange.admitted, self._intake.slots, now, not_after or 0.0)
        if exchange.missed:
            self._intake.expect_work()
        elif exchange.heard or self._options.burst:
            self._intake.look_soon(now)
        if exchange.out_of_work and self._stop_at == math.inf:
            self.stop()

        if exchange.failed:
            self._retry_delay = min(
                max(self._retry_delay * 2, 0.02), timings().longest_reconnect_delay
            )
            # The heartbeat also finds out what the failed exchange left behind.
            self._next_try = self._next_heartbeat = now + self._retry_delay
        else:
            self._retry_delay = 0.0
            self._next_try = now + self._intake.can_wait(len(self._holdings), took)

    def _is_done(self) -> bool:
        # With nothing left to record, a database that is down is not worth waiting for.
        if self._last.sign_off and not (self._last.failed and self._last.unrecorded):
            return True
        if time.monotonic() > self._stop_at + _LAST_WRITE:
            logger.error("Some outcomes were not recorded. Their jobs will run again.")
            return True
        return False

    def _nudge(self) -> None:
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
