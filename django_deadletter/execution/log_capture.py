"""
Marks the records that a job logs with its id, and passes them to its `JobLog`.

A handler would not do. It misses loggers that do not propagate, and by default Python drops INFO
before any handler sees it. So three methods of `Logger` are wrapped. The project's handlers get
exactly the records that they would get without this.
"""

import logging
import traceback
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from ..client.context import job_here, running, started_by
from ..core.compat import signals

_LOWEST = logging.INFO


@cache
def capture_logs() -> None:
    """Wrap the methods in this process, once."""
    is_enabled, call_handlers = logging.Logger.isEnabledFor, logging.Logger.callHandlers
    make_record: Any = logging.Logger.makeRecord

    def is_only_for_job(logger: logging.Logger, level: int) -> bool:
        return not is_enabled(logger, level) and _is_wanted(logger, level)

    @wraps(is_enabled)
    def is_enabled_for_job(logger: logging.Logger, level: int) -> bool:
        return is_enabled(logger, level) or _is_wanted(logger, level)

    @wraps(make_record)
    def make_for_job(logger: logging.Logger, /, *args: Any, **kwargs: Any) -> Any:
        try:
            record = make_record(logger, *args, **kwargs)
        except KeyError:
            # `extra` has a reserved name. A call that would have done nothing must not fail a job.
            if len(args) < 8 or not is_only_for_job(logger, args[1]):
                raise
            record = make_record(logger, *args[:8])
        # A record factory runs too early for this: Python would refuse `extra={"attempt": 2}`.
        if (job := job_here()) and job._log:
            fields = vars(record)
            fields.setdefault("job_id", int(job.id) if job.id else None)
            fields.setdefault("attempt", job.attempt)
            fields.setdefault("task", job.task)
        return record

    @wraps(call_handlers)
    def call_for_job(logger: logging.Logger, record: logging.LogRecord) -> None:
        # A record that was rebuilt from a socket may have no level.
        if (record.levelno or 0) >= _LOWEST:
            # Outside our worker, Django logs that a task has started, which says nothing.
            if (job := job_here()) and job._log and record.name != signals.logger.name:
                job._log(record.created, str(record.levelname), str(record.name), _text(record))
            if is_only_for_job(logger, record.levelno):
                return
        call_handlers(logger, record)

    logging.Logger.isEnabledFor = is_enabled_for_job  # type: ignore[method-assign, assignment]
    logging.Logger.makeRecord = make_for_job  # type: ignore[method-assign, assignment]
    logging.Logger.callHandlers = call_for_job  # type: ignore[method-assign, assignment]


def _is_wanted(logger: logging.Logger, level: int) -> bool:
    """Return whether a job is logging, and nothing but the root logger's level could stop it."""
    # Unlike `job_here()`, this cannot change between a record's making and its handling.
    if level < _LOWEST or not ((job := running.get() or started_by.get()) and job._log):
        return False
    if logger.disabled or logger.manager.disable >= level:
        return False
    while logger.parent:
        if logger.level:
            return False
        logger = logger.parent
    return True


def _text(record: logging.LogRecord) -> str:
    """Return a record's message and exception. It is formatted now, as its arguments may change."""
    try:
        text = record.getMessage()
    except Exception as error:
        template = record.msg if isinstance(record.msg, str) else ""
        text = f"{template} (not formatted: {type(error).__name__})"
    if record.exc_info:
        with suppress(Exception):  # An exception with hostile attributes.
            text += "\n" + "".join(traceback.format_exception(*record.exc_info)).rstrip()
    return text
