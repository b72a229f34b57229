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
from contextlib import contextmanager
from typing import Any, TypeVar

from django.db import Error, connections

from ...core.processes import readable
from ...core.timings import timings
from .. import db
from .lifecycle import cut_if_silent, discard

T = TypeVar("T")

_PING_AFTER = 1.0


class _SharedConnection:
    def __init__(self, alias: str) -> None:
        self.wrapper: Any = connections.create_connection(alias)
        self.wrapper.inc_thread_sharing()
        self.lock = threading.Lock()
        self.pid = os.getpid()
        self.used_at = 0.0

    def make_ready(self) -> None:
        """Connect, or replace a connection that died while idle, so that it costs no attempt."""
        wrapper = self.wrapper
        if wrapper.connection is not None and self._may_be_dead():
            with cut_if_silent(wrapper):
                if not wrapper.is_usable():
                    discard(wrapper)
        if wrapper.connection is None:
            try:
                db.keep_session(lock_timeout=timings().connection_timeout / 5)
            except BaseException:
                discard(wrapper)
                raise

    def _may_be_dead(self) -> bool:
        driver = self.wrapper.connection
        is_stale = time.monotonic() - self.used_at > _PING_AFTER
        # An idle connection becomes readable when the server closes it.
        return bool(is_stale or driver.closed or readable([driver.fileno()], 0))


_shared: _SharedConnection | None = None


def enable() -> None:
    """Give this process a shared connection, which opens at its first use."""
    global _shared
    if db.dialect() is db.POSTGRES:
        _shared = _SharedConnection(db.connection().alias)


def is_enabled() -> bool:
    # A copy of the process that a handler has forked must not write to the original's socket.
    return _shared is not None and _shared.pid == os.getpid()


@contextmanager
def borrow() -> Iterator[None]:
    """
    Run the block's queries on the shared connection. It also works as a function's decorator.

    Every other slot waits meanwhile, so the block must not call the project's code.
    """
    if not (_shared and is_enabled()) or (own := db.connection()) is _shared.wrapper:
        yield
        return
    with _shared.lock:
        wrapper = connections[own.alias] = _shared.wrapper
        try:
            _shared.make_ready()
            yield
        except Error:
            # The next use connects again, which also finds the new primary after a failover.
            discard(wrapper)
            raise
        finally:
            connections[own.alias] = own
            wrapper.queries_log.clear()
            _shared.used_at = time.monotonic()


def patiently(work: Callable[[], T]) -> T:
    """
    Call `work`, and again for as long as the database is down or busy.

    It is for a write that must not be given up. Only the caller's own time-out ends the wait.
    """
    delay = 0.05
    while True:
        try:
            return work()
        except Error as error:
            if not db.is_outage(error) or db.connection().in_atomic_block:
                raise
            if not is_enabled():
                db.connection().close()
        time.sleep(delay)
        delay = min(delay * 2, 2)
