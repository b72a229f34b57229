"""Storing a handler's progress, so seldom that it can report every row."""

import asyncio
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import Context
from typing import Any

from django.db import Error

from ..client.context import this_thread
from ..core.records import Claim
from ..core.text import one_line
from ..payloads.redaction import Redactor
from ..store import db, progress
from ..store.connections import shared

logger = logging.getLogger("django_deadletter")

# The least time between two writes.
INTERVAL = 0.5
# On SQLite the helper thread waits this much longer, so that a busy handler makes all the writes
# itself. After another connection's write, one that has an open cursor can no longer write.
_SQLITE_DELAY = 1.5
_TICK = 0.1

_Value = tuple[float, float | None, str]


class ProgressWriter:
    """
    One attempt's progress. It raises nothing, so it cannot fail the job.

    The handler's thread writes a value if a write is due and others would see it at once. A helper
    thread writes any value that is left over, and `close` writes the last.
    """

    def __init__(self, claim: Claim, redactor: Callable[[], Redactor]) -> None:
        self._claim, self._redactor, self._pid = claim, redactor, os.getpid()
        self._latest: _Value | None = None
        self._stored: _Value | None = None
        self._due = -math.inf
        self._writing, self._starting = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._helper: threading.Thread | None = None
        # On SQLite, the handler's connection, whose transactions the helper must keep out of.
        self._sqlite: Any = None
        self._has_warned = False

    def set(self, done: Any, total: Any, note: Any) -> None:
        try:
            self._latest = _count(done), None if total is None else _count(total), str(note or "")
            if self._helper and time.monotonic() < self._due:
                return
            if self._closed.is_set() or os.getpid() != self._pid:
                return
            if time.monotonic() >= self._due and _is_in_handlers_thread():
                self._sqlite = db.connection() if db.dialect() is db.SQLITE else None
                if shared.is_enabled() or not db.in_transaction():
                    self._write(wait=False)
            if self._latest != self._stored:
                self._start_helper()
        except Exception as error:
            self._warn(error)

    def before_commit(self) -> None:
        """Write an atomic job's last value, so that its success is not seen first."""
        # Elsewhere it would join a transaction whose snapshot may lack the helper's writes.
        if shared.is_enabled() or db.dialect() is db.SQLITE:
            self._write()

    def close(self) -> None:
        with self._starting:
            self._closed.set()
        if self._helper:
            self._helper.join()
        self._write()

    def _write(self, wait: bool = True) -> None:
        if not self._writing.acquire(blocking=wait):
            return
        try:
            if (value := self._latest) and value != self._stored:
                done, total, note = value
                note = note and one_line(self._redactor().text(note, 2000))
                with shared.borrow():
                    may_roll_back = db.in_transaction()
                    # The savepoint keeps a failure from breaking the transaction.
                    with db.transaction() if db.connection().in_atomic_block else nullcontext():
                        is_written = progress.write(self._claim, done, total, note)
                if is_written and not may_roll_back:
                    self._stored = value
        except Error:  # The database is busy or away, and the next write tries again.
            pass
        except Exception as error:
            self._warn(error)
        finally:
            self._due = time.monotonic() + INTERVAL
            self._writing.release()

    def _start_helper(self) -> None:
        with self._starting:
            if not (self._helper or self._closed.is_set()):
                helper = threading.Thread(target=self._help, name="progress", daemon=True)
                # In an empty context it is not the job's, whose time-out its waits would stop.
                Context().run(helper.start)
                self._helper = helper

    def _help(self) -> None:
        is_sqlite = db.dialect() is db.SQLITE
        if is_sqlite and db.connection().is_in_memory_db():
            return  # No other process can see it, and its locks would fail the handler at once.
        delay = _SQLITE_DELAY if is_sqlite else 0
        while not self._closed.wait(_TICK):
            if self._latest == self._stored or time.monotonic() < self._due + delay:
                continue
            if not is_sqlite:
                self._write()
            elif not (self._sqlite and self._sqlite.in_atomic_block):
                with suppress(Error):
                    # The lock that it would wait for may be the handler's.
                    db.query("PRAGMA busy_timeout = 50")
                    self._write()
        with suppress(Error):
            db.connection().close()

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            problem = error if isinstance(error, _NoCount) else type(error).__name__
            logger.warning("The progress of job %s was not stored: %s", self._claim.id, problem)


class _NoCount(ValueError):
    pass


def _count(given: Any) -> float:
    try:
        if 0 <= (count := float(given)) < math.inf:
            return count
    except (TypeError, ValueError):
        pass
    raise _NoCount("set_progress() takes numbers from 0 up as `done` and `total`.")


def _is_in_handlers_thread() -> bool:
    """Return whether this thread may query, and has a connection that its job cleans up."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return hasattr(this_thread, "runs_jobs")
    return False
