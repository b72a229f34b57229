"""
The one PostgreSQL connection on which a worker's child runs the engine's own statements.

All the child's slots take turns on it, so a slot needs a connection only for its handler's queries.
Any other process uses the calling thread's connection. So does SQLite, which has no limit on
connections, and where a handler's open cursor could block a write on a second one.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from django.db import Error, connections

from ...core.timings import timings
from ...policy.recognise import recognise
from .. import db
from . import read_only
from .bound import ConnectionBound
from .cleanup import has_unread_input
from .lifecycle import cut_if_silent, discard
from .limits import too_many_connections
from .usage import Job

T = TypeVar("T")

_PING_AFTER = 1.0
_RETRY_SECONDS = 0.2


class _SharedConnection:
    def __init__(self, alias: str, bound: ConnectionBound) -> None:
        self.wrapper: Any = connections.create_connection(alias)
        self.wrapper.inc_thread_sharing()
        self.lock = threading.Lock()
        self.pid = os.getpid()
        self.used_at = 0.0
        self.bound = bound
        # The job of each thread that uses the connection or waits to.
        self.needed_by: list[Job | None] = []

    def make_ready(self) -> None:
        """Connect, or replace a connection that died while idle, so that it costs no attempt."""
        wrapper = self.wrapper
        if wrapper.connection is not None and self._may_be_dead():
            with cut_if_silent(wrapper):
                if not wrapper.is_usable():
                    discard(wrapper)
        if wrapper.connection is None:
            self._connect_when_allowed()

    def _connect_when_allowed(self) -> None:
        """Connect. While the server is full, stop the clocks of the jobs that this holds up."""
        with ExitStack() as waits:
            waiting: set[Job | None] = set()
            while refusal := self._try_to_connect():
                for job in filter(None, set(self.needed_by) - waiting):
                    waits.enter_context(job.waiting())
                    waiting.add(job)
                self.bound.make_room(self.wrapper.alias, refusal)
                time.sleep(_RETRY_SECONDS)

    def _try_to_connect(self) -> str | None:
        """Connect, or return the words in which the server refused."""
        try:
            db.keep_session(lock_timeout=timings().lock_timeout)
        except BaseException as error:
            discard(self.wrapper)
            if isinstance(error, Error) and (refusal := too_many_connections(error)):
                return refusal
            raise
        return None

    def _may_be_dead(self) -> bool:
        return time.monotonic() - self.used_at > _PING_AFTER or has_unread_input(self.wrapper)


_shared: _SharedConnection | None = None
# In a worker's child, this returns the job of the calling thread.
_find_job: Callable[[], Job | None] | None = None


def enable(bound: ConnectionBound) -> None:
    """
    Give this process a shared connection, which opens at its first use.

    Call it before the handlers' bound is installed, so that it does not count against that.
    """
    global _shared, _find_job
    _find_job = bound.child.job_here
    if db.dialect() is db.POSTGRES:
        _shared = _SharedConnection(db.connection().alias, bound)


def is_enabled() -> bool:
    # A copy of the process that a handler has forked must not write to the original's socket.
    return _shared is not None and _shared.pid == os.getpid()


def open_early() -> None:
    """Connect now, if that can be done, while the server still has room."""
    if _shared and _shared.wrapper.connection is None:
        with suppress(Error), borrow():
            pass


@contextmanager
def needed() -> Iterator[None]:
    """Note that this thread's job cannot go on within the block until the connection is open."""
    assert _shared
    _shared.needed_by.append(job := _shared.bound.child.job_here())
    try:
        yield
    finally:
        _shared.needed_by.remove(job)


@contextmanager
def borrow() -> Iterator[None]:
    """
    Run the block's queries on the shared connection. It also works as a function's decorator.

    Every other slot waits meanwhile, so the block must not call the project's code.
    """
    if not (_shared and is_enabled()) or (own := db.connection()) is _shared.wrapper:
        yield
        return
    with needed(), _shared.lock:
        wrapper = connections[own.alias] = _shared.wrapper
        try:
            _shared.make_ready()
            yield
        except Error as error:
            if db.refusal_in(error) is db.Refusal.READ_ONLY:
                read_only.blame_server(error, own.alias)
            # The next use connects again, which also finds the new primary after a failover.
            discard(wrapper)
            raise
        finally:
            connections[own.alias] = own
            wrapper.queries_log.clear()
            _shared.used_at = time.monotonic()


def patiently(work: Callable[[], T], only_if_refused: bool = False) -> T:
    """
    Call `work`, and again for as long as the database is down, busy, full or read-only.

    It is for a write that must not be given up. The job's time-out ends the wait, but stands still
    while writes are refused. `only_if_refused` is for a write that must not be made twice, because
    after any error but a refusal or a lock's time-out it may have been made.
    """
    delay, is_waiting = 0.05, False
    with ExitStack() as waits:
        while True:
            try:
                return work()
            except Error as error:
                is_refused = db.refusal_in(error) is not None
                may_repeat = not only_if_refused or _gave_up_on_lock(error)
                if not (is_refused or (db.is_outage(error) and may_repeat)):
                    raise
                if db.connection().in_atomic_block:
                    raise
                if not is_enabled():
                    db.connection().close()
            if is_refused and not is_waiting and _find_job and (job := _find_job()):
                waits.enter_context(job.waiting())
                is_waiting = True
            time.sleep(delay)
            delay = min(delay * 2, 2)


def _gave_up_on_lock(error: Error) -> bool:
    """Return whether the shared connection's own `lock_timeout` has rolled a statement back."""
    known = recognise(error)
    return is_enabled() and known is not None and known.reason == "lock_timeout"
