"""An attempt's time-out, which stands still while any of its threads waits for the database."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .slot_table import SlotTable

# This guards all clocks. A lock for each would slow the jobs that never wait.
_lock = threading.Lock()


class JobClock:
    has_ended = False
    _waits = 0

    def __init__(self, table: SlotTable, slot: int) -> None:
        self._table, self._slot = table, slot

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with _lock:
            self._waits += 1
            if self._waits == 1 and not self.has_ended:
                self._table.pause(self._slot)
        try:
            yield
        finally:
            while self._table.is_held:
                time.sleep(0.05)
            with _lock:
                if self._waits == 1 and not self.has_ended:
                    self._table.resume(self._slot)
                self._waits -= 1

    def end(self) -> None:
        """End the attempt, so that a thread which outlives it cannot stop the next job's clock."""
        with _lock:
            self.has_ended = True
            if self._waits:
                self._table.resume(self._slot)
