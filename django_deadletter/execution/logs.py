"""The worker's log. No line holds a job's arguments."""

import logging
import queue
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..core.compat import signals
from ..core.records import Claim, Ending, Outcome
from ..core.text import one_line
from ..payloads.redaction import Redactor

logger = logging.getLogger("django_deadletter")

_LINES = {
    Ending.SUCCEED: (logging.DEBUG, "succeeded"),
    Ending.SKIP: (logging.INFO, "skipped"),
    Ending.DUPLICATE: (logging.INFO, "skipped"),
    Ending.RETRY: (logging.WARNING, "will be retried"),
    Ending.DIE: (logging.ERROR, "is dead"),
    Ending.DEFER: (logging.WARNING, "waits for a worker that can run it"),
    Ending.HAND_BACK: (logging.DEBUG, "was handed back"),
    Ending.WAIT: (logging.DEBUG, "waits"),
    Ending.HOLD: (logging.WARNING, "waits for an outage to end, and the attempt does not count"),
    Ending.CANCEL: (logging.INFO, "was stopped"),
    Ending.CANCEL_UNSTARTED: (logging.INFO, "was cancelled"),
    Ending.SUSPECT: (logging.WARNING, "was lost with other jobs, and the attempt does not count"),
}


def log_outcome(claim: Claim, outcome: Outcome, recorded: bool = True) -> None:
    level, words = _LINES[outcome.ending]
    if not recorded:
        level, words = logging.WARNING, "was no longer this worker's, so its outcome is ignored"
    elif outcome.reason:
        level = max(level, logging.INFO)
    if not logger.isEnabledFor(level):
        return
    fields = {
        "job_id": claim.id,
        "task": one_line(claim.task),
        "queue": one_line(claim.queue),
        "attempt": claim.attempts,
        "outcome": str(outcome.ending) if recorded else "late",
        "category": outcome.failure.category if outcome.failure else "",
        "reason": outcome.reason,
        "seconds": round(outcome.seconds, 3),
        "retry_in": round(outcome.delay, 1),
        "worker": claim.worker,
    }
    shown = ("attempt", "category", "reason", "seconds", "retry_in")
    details = " ".join(f"{name}={fields[name]!r}" for name in shown if fields[name])
    logger.log(level, "Job %s (%s) %s: %s", claim.id, fields["task"], words, details, extra=fields)


def replace_djangos_lines() -> None:
    """Switch off Django's own log of tasks, which mails ADMINS for every failed or skipped job."""
    signals.task_started.disconnect(signals.log_task_started)
    signals.task_finished.disconnect(signals.log_task_finished)


def brief(error: BaseException) -> str:
    return Redactor().brief(error)


def log_error(what: str, error: BaseException, redactor: Redactor | None = None) -> None:
    """Log a traceback as scrubbed text. With exc_info, error reporters would read its locals."""
    text = "".join(traceback.format_exception(error))
    logger.error("%s:\n%s", what, (redactor or Redactor()).text(text, 20_000))


@contextmanager
def in_background() -> Iterator[None]:
    """Write the log from a thread, because the supervisor cannot wait for a handler that mails."""
    records: queue.Queue[logging.LogRecord | None] = queue.Queue(100_000)

    def divert(record: logging.LogRecord) -> bool:
        with suppress(queue.Full):
            records.put_nowait(record)
        return False

    def write() -> None:
        while record := records.get():
            with suppress(Exception):
                logger.callHandlers(record)

    writer = threading.Thread(target=write, name="deadletter-log", daemon=True)
    writer.start()
    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
        with suppress(queue.Full):
            records.put_nowait(None)
        writer.join(1)
