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
        self.is_over = False
        # Both stay empty if the statement failed for a reason that may be one row's.
        self.results: Sequence[Result] = ()
        self.outage: Error | None = None


class GroupCommit(Generic[Row, Result]):
    """
    Calls `statement` with the rows that arrived while the shared connection was busy.

    `statement` returns a result for each row. No row waits for others to arrive, and there is no
    writer thread: the caller that finds no write under way writes for all.
    """

    def __init__(self, statement: Callable[[Sequence[Row]], Sequence[Result]]) -> None:
        self._statement = statement
        self._next: _Batch[Row, Result] = _Batch()
        self._is_writing = False
        self._changed = threading.Condition()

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
        with self._changed:
            batch, index = self._next, len(self._next.rows)
            batch.rows.append(row)
            self._changed.wait_for(lambda: batch.is_over or not self._is_writing)
            if batch.is_over:
                return batch, index
            self._is_writing = True
        try:
            with shared.borrow():
                self._close(batch)
                batch.results = self._statement(batch.rows)
        except Error as error:
            # Written alone, each row would only wait for its own connect time-out.
            if (known := recognise(error)) and known.reason == "database_unavailable":
                batch.outage = error
        finally:
            with self._changed:
                self._close(batch)
                batch.is_over, self._is_writing = True, False
                self._changed.notify_all()
        return batch, index

    def _close(self, batch: _Batch[Row, Result]) -> None:
        """Send the rows that arrive from now on to a new batch."""
        with self._changed:
            if self._next is batch:
                self._next = _Batch()
