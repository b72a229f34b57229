"""Keeping a bridge's own faults away from the other system's worker."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import OperationalError, ProgrammingError, connections

from ..store import db
from ..worker.connections import discard
from ..worker.logs import brief, log_error, logger

# What one process keeps in memory through an outage.
_MOST_WAITING = 10_000

_waiting: deque[tuple[str, Callable[[], None]]] = deque()
_lock = threading.Lock()


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _waiting.clear()


os.register_at_fork(after_in_child=_forget)


@contextmanager
def contained(what: str) -> Iterator[None]:
    """For whatever a bridge does inside another system's process. `what` is what failed."""
    handled = sys.exception()
    try:
        yield
    except Exception as error:
        # A task's own error is the context of a fault in recording it, and may hold its secrets.
        link: BaseException = error
        while link.__context__ and link.__context__ is not handled:
            link = link.__context__
        link.__context__ = None
        if isinstance(error, OperationalError | ProgrammingError) and not db.is_outage(error):
            logger.error("%s. Has `migrate` been run? (%s)", what, brief(error))
        else:
            log_error(what, error)


def twice(work: Callable[[], None]) -> None:
    """A dead connection only shows it by failing, and a soft time limit may strike anywhere."""
    try:
        work()
    except Exception:
        if db.connection().in_atomic_block:
            raise
        discard(db.connection())
        work()


def write(what: str, work: Callable[[], None]) -> None:
    """Now, or from a thread once the database is back. It never raises."""
    with contained(f"{what} could not be recorded"):
        try:
            if not _waiting and not db.in_transaction():
                twice(work)
                return
        except Exception as error:
            if not db.is_outage(error):
                raise
            discard(db.connection())
            logger.warning("%s waits in memory for the database (%s).", what, brief(error))
        with _lock:
            if len(_waiting) >= _MOST_WAITING:
                raise MemoryError(f"{_MOST_WAITING:,} outcomes already wait for the database.")
            _waiting.append((what, work))
            if len(_waiting) == 1:
                threading.Thread(target=_catch_up, daemon=True).start()


def _catch_up() -> None:
    is_last = False
    while not is_last:
        what, work = _waiting[0]
        with contained(f"{what} could not be recorded"):
            db.patiently(work)
        with _lock:
            _waiting.popleft()
            is_last = not _waiting
    connections.close_all()
