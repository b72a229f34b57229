"""Writing the rows of many slots in one statement, so that they share its commit."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from django.db import Error
from django.utils.asyncio import async_unsafe

from ...policy.recognise import recognise
from . import shared

Row = TypeVar("Row")
Result = TypeVar("Result")


class _Batch(Generic[Row, Result]):
    def __init__(self) -> None:
        self.rows: list[Row] = []
        # Its writer holds this until the write is over. The others then pass it one at a time.
        self.writing = threading.Lock()
        self.writing.acquire()
        # Both stay empty if the statement failed for a reason that may be one row's.
        self.results: Sequence[Result] = ()
        self.outage: Error | None = None


class GroupCommit(Generic[Row, Result]):
    """
    Calls `statement` with the rows that arrived while the shared connection was busy.

    `statement` returns a result for each row. No row waits for others to arrive, and there is no
    writer thread: the caller with a batch's first row writes for all.
    """

    def __init__(self, statement: Callable[[Sequence[Row]], Sequence[Result]]) -> None:
        self._statement = statement
        self._open: _Batch[Row, Result] | None = None
        self._lock = threading.Lock()

    @async_unsafe
    def write(self, row: Row) -> Result:
        """Return the row's result, once it has been committed."""
        if shared.is_enabled():
            with shared.needed():
                batch, index = self._write_with_others(row)
            if batch.results:
                return batch.results[index]
            if batch.outage:
                # Each thread adds its own traceback to the error that it raises.
                raise copy.copy(batch.outage) from batch.outage.__cause__
        with shared.borrow():
            return self._statement([row])[0]

    def _write_with_others(self, row: Row) -> tuple[_Batch[Row, Result], int]:
        with self._lock:
            batch = self._open = self._open or _Batch()
            index = len(batch.rows)
            batch.rows.append(row)
        if index:
            with batch.writing:
                return batch, index
        try:
            with shared.borrow():
                self._close(batch)
                batch.results = self._statement(batch.rows)
        except Error as error:
            # Written alone, each row would only wait for its own connect time-out.
            if (known := recognise(error)) and known.reason == "database_unavailable":
                batch.outage = error
        finally:
            self._close(batch)
            batch.writing.release()
        return batch, index

    def _close(self, batch: _Batch[Row, Result]) -> None:
        """Send the rows that arrive from now on to a new batch."""
        with self._lock:
            if self._open is batch:
                self._open = None
