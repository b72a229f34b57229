"""Setting up a worker's connections, and ending those that have failed or gone silent."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, connections
from django.db.backends.signals import connection_created

from ...core.timings import timings
from .postgres_session import end_statements_with_their_client


def prepare_to_fork() -> None:
    """Close this process's connections, and set the options that its children connect with."""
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
    """Make the statement that waits on a connection fail. Call it from another thread."""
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
