"""Keeping a bridge's own faults away from the other system's worker."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import Error, OperationalError, ProgrammingError

from ..execution.logs import brief, log_error, logger
from ..store import db
from ..store.connections import discard


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Log an error in a bridge's own work, and go on. `what` says what failed."""
    handled = sys.exception()
    try:
        yield
    except Exception as error:
        log(what, error, handled)


def log(what: str, error: Exception, handled: BaseException | None) -> None:
    """Log a fault without the task's own error, `handled`, which may hold the task's secrets."""
    link: BaseException = error
    while link.__context__ and link.__context__ is not handled:
        link = link.__context__
    link.__context__ = None
    if isinstance(error, Error) and db.is_outage(error):
        logger.warning("%s, because the database is down (%s).", what, brief(error))
    elif isinstance(error, OperationalError | ProgrammingError):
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
