"""Cleaning a thread's connections between jobs, so that no job inherits another's leftovers."""

import time
from typing import Any

from django.db import connections

from ...core.processes import readable
from ...models.base import database
from .baseline import ConnectionState
from .lifecycle import cut_if_silent, discard
from .read_only import is_read_only

_PING_EVERY = 1.0


def is_in_transaction(connection: Any) -> bool:
    if connection.in_atomic_block:
        return True
    driver = connection.connection
    if connection.vendor == "postgresql":
        # psycopg's `info` is made anew each time.
        status = getattr(driver, "pgconn", None) or driver.info
        return bool(status.transaction_status) and not driver.closed
    return bool(getattr(driver, "in_transaction", False))


class ConnectionCleaner:
    """Keeps one thread's connections clean and alive from job to job. Enter it around a job."""

    def __init__(self) -> None:
        self._states = {each.alias: ConnectionState.of(each) for each in connections.all()}
        self._pinged_at = time.monotonic()

    def replace_dead(self) -> None:
        """Discard the connections that died or were demoted while idle, before a job meets them."""
        if stale := time.monotonic() - self._pinged_at > _PING_EVERY:
            self._pinged_at = time.monotonic()
        for state in self._states.values():
            connection = state.db
            with state.lock:
                if connection.connection is not None and (stale or has_unread_input(connection)):
                    with cut_if_silent(connection):
                        if not connection.is_usable() or _is_demoted(connection):
                            discard(connection)

    def __enter__(self) -> None:
        """Begin a job. What was set up before it, as by importing its module, is kept."""
        for state in self._states.values():
            state.record()

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        if (left_open := self.tidy()) and not error_type:
            raise RuntimeError(
                f"The handler returned with a transaction open on {left_open!r}. "
                "Its writes were rolled back."
            )

    def tidy(self) -> str | None:
        """Undo what was left on the connections. Return the alias of one left in a transaction."""
        if len(connections.settings) > len(self._states):
            self._watch_new_aliases()
        left_open = None
        for state in self._states.values():
            connection = state.db
            with state.lock:
                state.restore_wrapper()
                connection.queries_log.clear()
                if connection.connection is None:
                    continue
                if is_in_transaction(connection):
                    left_open = left_open or connection.alias
                    discard(connection)
                elif not _may_keep(state):
                    discard(connection)
                elif connection.errors_occurred:
                    connection.errors_occurred = False
                    self._pinged_at = float("-inf")
        return left_open

    def _watch_new_aliases(self) -> None:
        """Watch the databases that a job has added to the settings."""
        for connection in connections.all(initialized_only=True):
            if connection.alias not in self._states:
                self._states[connection.alias] = ConnectionState.of(connection)


def _may_keep(state: ConnectionState) -> bool:
    is_clean = state.db.autocommit and _restore_session(state)
    return is_clean and not state.was_refused and not _is_demoted(state.db)


def _is_demoted(connection: Any) -> bool:
    """Return whether the queue's own connection is read-only. Any other may be a replica's."""
    is_postgres = connection.vendor == "postgresql"
    return is_postgres and is_read_only(connection.connection) and connection.alias == database()


def _restore_session(state: ConnectionState) -> bool:
    """Return whether the session is now as it was when the connection opened."""
    if state.session_changed:
        return False
    if not state.needs_server:
        return True
    with cut_if_silent(state.db):
        return state.restore_session()


def has_unread_input(connection: Any) -> bool:
    """Return whether an idle connection is readable, as it is once the server has closed it."""
    driver = connection.connection
    if connection.vendor != "postgresql":
        return False
    return bool(driver.closed or readable([driver.fileno()], 0))
