"""Handles a bridge's own errors, so that they never stop the other system's worker."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import Error, OperationalError, ProgrammingError

from ..execution.logs import brief, log_error, logger
from ..store import db
from ..store.connections import discard


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Log any error in the block and go on. `what` says what failed."""
    handled = sys.exception()
    try:
        yield
    except Exception as error:
        log(what, error, handled)


def log(what: str, error: Exception, handled: BaseException | None) -> None:
    """Log a bridge's error without the task's own, `handled`, which may hold the task's secrets."""
    link: BaseException = error
    while link.__context__ and link.__context__ is not handled:
        link = link.__context__
    link.__context__ = None
    if refusal := db.refusal_in(error):
        logger.warning("%s. %s", what, refusal.explanation)
    elif isinstance(error, Error) and db.is_outage(error):
        logger.warning("%s, because the database is down (%s).", what, brief(error))
    elif isinstance(error, OperationalError | ProgrammingError):
        logger.error("%s. Has `migrate` been run? (%s)", what, brief(error))
    else:
        log_error(what, error)


def twice(work: Callable[[], None]) -> None:
    """
    Call `work`, and if it fails call it once more on a new connection.

    A connection that is dead, or read-only after a failover, only shows itself by failing. A soft
    time limit may also strike anywhere.
    """
    try:
        work()
    except Exception:
        if db.connection().in_atomic_block:
            raise
        discard(db.connection())
        work()
