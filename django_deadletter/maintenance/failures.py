"""
Notices the maintenance steps that keep failing, timing out or hanging.

A failure is counted in the database. So the count outlives the process, and an outage, during
which nothing can be written, is held against no step.
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import Error

from ..execution.logs import brief, log_error, logger
from ..monitoring.alerts.detectors.workers import keeps_failing
from ..policy.recognise import recognise
from ..store import alerts, db
from ..store.connections import cut_if_silent, discard

_NAME_BYTES = 64
# The name of the step that each thread is in. The supervisor maps this memory before it forks, so
# a maintenance process can read where the one before it hung or crashed.
_running = mmap.mmap(-1, mmap.PAGESIZE)


class StepFailures:
    """Logs and counts the failures of one thread's steps."""

    def __init__(self, thread: int) -> None:
        self._cell = slice(thread * _NAME_BYTES, (thread + 1) * _NAME_BYTES)
        # The step that this thread of the previous process never left, or an empty string.
        self.unfinished = _running[self._cell].rstrip(b"\0").decode()
        self._show("")
        # The steps that have a count in the database, once that has been read.
        self._counted: set[str] | None = None
        self._logged: set[str] = set()
        self._warned: set[str] = set()

    @contextmanager
    def running(self, step: str) -> Iterator[None]:
        self._show(step)
        yield
        self._show("")

    def note_success(self, step: str) -> None:
        self._logged.discard(step)
        self._warned.discard(step)
        if self._counted is None or step in self._counted:
            with _if_the_database_answers():
                if self._counted is None:
                    self._counted = {name for name, _, _ in alerts.failed_steps()}
                if step in self._counted:
                    alerts.forget_failures(step)
                    self._counted.remove(step)

    def note_error(self, step: str, error: Exception, was_connected: bool) -> None:
        if db.is_outage(error):  # The supervisor reports outages.
            logger.debug("Maintenance is waiting for the database (%s).", brief(error))
            # A locked, full or read-only database stops every step, yet may take a small write.
            is_locked = (known := recognise(error)) and known.reason == "database_locked"
            if not was_connected or is_locked or db.refusal_in(error):
                return
        elif step not in self._logged:
            log_error(f"The maintenance step {step!r} failed", error)
            self._logged.add(step)
        self.count(step, brief(error))

    def count(self, step: str, cause: str) -> None:
        """Count a failure, and warn once if the step keeps failing."""
        with _if_the_database_answers():
            failures, seconds = alerts.count_failure(step)
            if self._counted is not None:
                self._counted.add(step)
            if keeps_failing(failures, seconds) and step not in self._warned:
                self._warned.add(step)
                logger.warning(
                    "The maintenance step %r has failed %d times in a row: %s",
                    step,
                    failures,
                    cause,
                )

    def _show(self, step: str) -> None:
        _running[self._cell] = step.encode()[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")


@contextmanager
def _if_the_database_answers() -> Iterator[None]:
    try:
        with cut_if_silent(db.connection()):
            yield
    except Error:
        discard(db.connection())
