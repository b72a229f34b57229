"""Waking workers with NOTIFY and LISTEN. A notification is only a hint, as workers also poll."""

import time
from typing import Any

from . import db
from .connections.postgres_session import is_direct

CHANNEL = "django_deadletter"
# A process sends at most one notification in this time. A worker that hears one looks again
# after it, and so finds the jobs whose notification was left out.
QUIET_SECONDS = 0.01

_last_sent = float("-inf")


def send_on_commit() -> None:
    """Tell workers that there are jobs, once the caller's transaction has committed."""
    # Inside the caller's transaction, NOTIFY would take a cluster-wide lock at its commit.
    connection = db.connection()
    if connection.vendor != "postgresql":
        return
    if connection.in_atomic_block or connection.get_autocommit():
        connection.on_commit(_send, robust=True)


def _send() -> None:
    global _last_sent
    if time.monotonic() - _last_sent >= QUIET_SECONDS:
        _last_sent = time.monotonic()
        db.query(f"NOTIFY {CHANNEL}")


class Listener:
    """Listens on this thread's connection, where the database and the driver allow it."""

    def __init__(self) -> None:
        self._heard = False
        self._driver: Any = None
        connection = db.connection()
        if is_direct(connection) and hasattr(connection.connection, "add_notify_handler"):
            self._driver = connection.connection
            self._driver.add_notify_handler(self._hear)
            db.query(f"LISTEN {CHANNEL}")

    def fileno(self) -> int | None:
        """Return a file descriptor that becomes readable when a notification waits."""
        return self._driver.fileno() if self._driver else None

    def take(self) -> bool:
        """Return whether a notification has come since the last call. It runs no statement."""
        if self._driver:
            self._driver.pgconn.consume_input()
            while self._driver.pgconn.notifies():
                self._heard = True
        heard, self._heard = self._heard, False
        return heard

    def _hear(self, notification: object) -> None:
        self._heard = True
