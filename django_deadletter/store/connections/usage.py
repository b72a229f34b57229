"""Knowing when a thread's PostgreSQL connection is idle, so that another thread may take it."""

import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from ...core.timings import timings
from .baseline import ConnectionState, Session
from .cleanup import has_unread_input, is_in_transaction

# A running job keeps a connection that it has used within this time, because it is likely to use
# it again before another job could have connected.
_IN_USE_SECONDS = 0.1
# A connection that has been idle for longer may have died unnoticed, so it is not passed on.
_TRUSTED_SECONDS = 1.0
_CLOSING_SECONDS = 1.0
# libpq's transaction status while a statement runs.
_ACTIVE = 1
# What is stored here is freed when its thread ends.
_this_thread = threading.local()


class Job(Protocol):
    """The attempt that a thread works for."""

    has_ended: bool

    def waiting(self) -> AbstractContextManager[None]:
        """Return a context in which the attempt shows as waiting, and its time-out stands still."""


class Taken(NamedTuple):
    """A driver's connection that a thread has given up."""

    driver: Any
    # This is None unless another job may use the connection as it is.
    session: Session | None


class _Alive:
    """A thread's mark, which is freed when it ends."""


class TrackedConnection:
    """
    Watches the use of one of Django's connections. Its subclass decides when it may connect.

    Each of Django's methods that reach the driver runs under `_lock`. Between those calls, a
    connection is idle if it has no transaction, no open cursor and no state in its session.
    """

    def __init__(self, db: Any, find_job: Callable[[], Job | None]) -> None:
        self.db = db
        self.job: Job | None = None
        self._find_job = find_job
        self._state = ConnectionState.of(db)
        self._lock = self._state.lock
        self._depth = 0
        self._used_at = 0.0
        self._thread: Callable[[], _Alive | None] = lambda: None
        self._cursors: weakref.WeakSet[Any] = weakref.WeakSet()
        # The job may hold the driver's own connection, whose use cannot be seen.
        self._is_pinned = False
        # Its slot is between jobs, and has cleaned it.
        self._is_resting = False

        # A subclass of the wrapper would miss the receivers that name its class as their sender.
        self._connect = db.connect
        for name in "commit", "rollback", "set_autocommit", "is_usable":
            setattr(db, name, partial(self._use, getattr(db, name)))
        db._cursor = partial(self._use, self._open_cursor, db._cursor)
        db.ensure_connection = partial(self._use, self._ensure_connection, db.ensure_connection)
        db.connect = partial(self._use, self._open)
        db.close = partial(self._use, self.close)
        # Django's own would connect, only to find the mode that every new connection has.
        db.get_autocommit = lambda: db.connection is None or db.autocommit
        self._state.record()

    # For the thread that uses the connection

    def open(self) -> None:
        self._connect()

    def close(self) -> None:
        type(self.db).close(self.db)

    def take_over(self, taken: Taken) -> bool:
        """Go on with another thread's connection, or else close it and return False."""
        if taken.session and self._state.adopt(taken.session):
            return True
        close_fully(taken.driver)
        return False

    def begin_job(self, job: Job) -> None:
        with self._lock:
            self.job, self._is_resting = job, False

    def end_job(self) -> None:
        with self._lock:
            self._is_resting, self._is_pinned = True, False

    def _use(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._depth += 1
            try:
                return method(*args, **kwargs)
            finally:
                self._depth -= 1
                self._used_at = time.monotonic()

    def _open(self) -> None:
        self._thread = weakref.ref(vars(_this_thread).setdefault("alive", _Alive()))
        self.job, self._is_resting, self._is_pinned = self._find_job(), False, False
        self.open()

    def _open_cursor(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        cursor = method(*args, **kwargs)
        self._cursors.update([cursor, cursor.cursor])
        self.job = self._find_job()  # A pool's thread serves one job after another.
        return cursor

    def _ensure_connection(self, method: Callable[[], None]) -> None:
        method()
        # Django calls it from within its other methods. A project calls it to get the driver.
        self._is_pinned |= self._depth == 1

    # For other threads. None of these waits for the connection's own thread.

    @property
    def is_executing(self) -> bool:
        """Whether it is connecting or waits for the server, and so will move on by itself."""
        driver = self.db.connection
        return driver is None or (not driver.closed and driver.info.transaction_status == _ACTIVE)

    @property
    def is_abandoned(self) -> bool:
        """Whether its thread has ended without closing it."""
        return self._thread() is None and not self.db.allow_thread_sharing

    @property
    def is_stale(self) -> bool:
        """Whether no job has needed it for so long that the server should have it back."""
        has_job = self.job and not self.job.has_ended
        return not has_job and time.monotonic() - self._used_at > timings().idle_connection

    def look_up_functions(self) -> None:
        """Ask the server whether the functions that an idle connection has called left state."""
        with self._if_unused() as driver:
            if driver and self._is_idle:
                self._state.look_up_functions()

    def take(self, only_if_resting: bool = False) -> Taken | None:
        """Take the driver's connection away if nothing would miss it. The next use connects."""
        if only_if_resting and not self._is_resting:
            return None
        with self._if_unused() as driver:
            if driver is None:
                return None
            is_unneeded = self._is_resting or self.is_abandoned or driver.closed
            if not is_unneeded and not (self._is_idle and self._state.is_as_opened):
                return None
            taken = Taken(driver, self._state.session if self._is_reusable else None)
            if driver.closed and not self._is_resting:
                return taken  # Its thread has yet to find out that it broke.
            self.db.connection = None
            # The backend forgets what it knew of the session, such as django-tenants' search path.
            self.db.inc_thread_sharing()
            type(self.db).close(self.db)
            self.db.dec_thread_sharing()
            return taken

    @contextmanager
    def _if_unused(self) -> Iterator[Any]:
        """Keep the connection's thread out, and yield the driver, or None if that thread is in."""
        if not self._lock.acquire(blocking=False):
            yield None
            return
        try:
            yield None if self._depth else self.db.connection
        finally:
            self._lock.release()

    @property
    def _is_idle(self) -> bool:
        now = time.monotonic()
        if self._is_in_use:
            self._used_at = now
        return now - self._used_at > _IN_USE_SECONDS

    @property
    def _is_reusable(self) -> bool:
        if not self._is_resting or self._is_in_use or self.db.errors_occurred:
            return False
        is_recent = time.monotonic() - self._used_at < _TRUSTED_SECONDS
        return is_recent and self._state.is_as_opened and not has_unread_input(self.db)

    @property
    def _is_in_use(self) -> bool:
        if self._is_pinned or not self.db.autocommit or is_in_transaction(self.db):
            return True
        return not all(cursor.closed for cursor in self._cursors)


@contextmanager
def until_server_closes(driver: Any) -> Iterator[None]:
    """
    Wait, after a block that closes a connection, until the server has closed its end too.

    Until then it counts against the server's limits, so its successor could be refused.
    """
    with ExitStack() as stack:
        ours = None
        with suppress(Exception):  # It is closed already.
            ours = stack.enter_context(socket.socket(fileno=os.dup(driver.fileno())))
        yield
        with suppress(OSError):
            if ours:
                ours.settimeout(_CLOSING_SECONDS)
                while ours.recv(4096):
                    pass


def close_fully(driver: Any) -> None:
    with until_server_closes(driver), suppress(Exception):
        driver.close()
