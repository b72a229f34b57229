"""Database connections in a worker's processes: none shared, none silent, none left dirty."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, connections
from django.db.backends.signals import connection_created

from ..core.processes import readable
from ..core.timings import timings
from .baseline import Baseline
from .sessions import end_statements_with_their_client

_PING_EVERY = 1.0


def prepare_to_fork() -> None:
    connections.close_all()
    connection: Any
    for connection in connections.all():
        connection.settings_dict["AUTOCOMMIT"] = True
        if connection.vendor == "sqlite":
            # Otherwise a handler that reads and then writes fails at once if we wrote in between.
            connection.settings_dict["OPTIONS"].setdefault("transaction_mode", "IMMEDIATE")
        if connection.vendor == "postgresql":
            # Each thread keeps its one connection, so a pool would only hold idle ones.
            connection.close_pool()
            seconds = max(2, int(timings().connection_timeout))
            options = {
                "connect_timeout": seconds,
                "keepalives_idle": seconds,
                "keepalives_interval": max(1, seconds // 3),
                "keepalives_count": 3,
                "tcp_user_timeout": seconds * 2000,
                **connection.settings_dict["OPTIONS"],
            }
            options.pop("pool", None)
            connection.settings_dict["OPTIONS"] = options
    connection_created.connect(end_statements_with_their_client)


def cut(connection: Any) -> None:
    """From another thread: make the statement that waits on this connection fail."""
    if connection.vendor == "postgresql":
        with suppress(Exception), socket.socket(fileno=os.dup(connection.connection.fileno())) as s:
            s.shutdown(socket.SHUT_RDWR)


@contextmanager
def cut_if_silent(connection: Any) -> Iterator[None]:
    """Make a statement fail, not hang, if the other end has gone quiet without closing."""
    if connection.vendor != "postgresql":
        yield
        return

    timer = threading.Timer(timings().connection_timeout, cut, [connection])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def discard(connection: Any) -> None:
    """Close a connection in any state. The next use opens a new one."""
    connection.in_atomic_block = False
    connection.atomic_blocks, connection.savepoint_ids = [], []
    with suppress(Error):
        connection.close()
    connection.connection = None


def _in_transaction(connection: Any) -> bool:
    if connection.in_atomic_block:
        return True
    driver = connection.connection
    if connection.vendor == "postgresql":
        # psycopg's `info` is made anew each time.
        state = getattr(driver, "pgconn", None) or driver.info
        return bool(state.transaction_status) and not driver.closed
    return bool(getattr(driver, "in_transaction", False))


class Keeper:
    """Looks after one thread's connections from job to job."""

    def __init__(self) -> None:
        self._baselines = {each.alias: Baseline(each) for each in connections.all()}
        self._pinged_at = time.monotonic()

    def replace_dead(self) -> None:
        """A connection that died while it was idle must not cost the next job an attempt."""
        if stale := time.monotonic() - self._pinged_at > _PING_EVERY:
            self._pinged_at = time.monotonic()
        for baseline in self._baselines.values():
            connection = baseline.db
            if connection.connection is not None and (stale or _has_news(connection)):
                with cut_if_silent(connection):
                    if not connection.is_usable():
                        discard(connection)

    def __enter__(self) -> None:
        """Begin a job. What was set up before it, as by importing its module, is kept."""
        for baseline in self._baselines.values():
            baseline.record()

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        if (left_open := self.tidy()) and not error_type:
            raise RuntimeError(
                f"The handler returned with a transaction open on {left_open!r}. "
                "Its writes were rolled back."
            )

    def tidy(self) -> str | None:
        """Undo what was left on the connections. Return the alias of one left in a transaction."""
        if len(connections.settings) > len(self._baselines):
            self._adopt_new_aliases()
        left_open = None
        for baseline in self._baselines.values():
            connection = baseline.db
            baseline.restore_wrapper()
            connection.queries_log.clear()
            if connection.connection is None:
                continue
            if _in_transaction(connection):
                left_open = left_open or connection.alias
                discard(connection)
            elif not connection.autocommit or not _restore_session(baseline):
                discard(connection)
            elif connection.errors_occurred:
                connection.errors_occurred = False
                self._pinged_at = float("-inf")
        return left_open

    def _adopt_new_aliases(self) -> None:
        """Watch the databases that a job has added to the settings."""
        for connection in connections.all(initialized_only=True):
            if connection.alias not in self._baselines:
                self._baselines[connection.alias] = Baseline(connection)


def _restore_session(baseline: Baseline) -> bool:
    """Return whether the session is now as it was when the connection opened."""
    if baseline.session_changed:
        return False
    if not baseline.needs_server:
        return True
    with cut_if_silent(baseline.db):
        return baseline.restore_session()


def _has_news(connection: Any) -> bool:
    """An idle connection has something to read when the server has said goodbye."""
    driver = connection.connection
    if connection.vendor != "postgresql":
        return False
    return bool(driver.closed or readable([driver.fileno()], 0))
