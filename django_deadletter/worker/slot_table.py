"""
Memory that a child shares with the supervisor, where each slot shows what it is running.

Announcing a job costs no system call, and the table can still be read when the child holds the
GIL or is dead. `faulthandler` writes the child's last stack after the table, in the same file.
"""

import faulthandler
import mmap
import os
import signal
import tempfile
import time
from typing import NamedTuple, Self

DUMP_STACK = signal.SIGUSR2

# Each slot has these cells. Two more end the table: the pulse, and whether the child is retiring.
_ASSIGNMENT, _ALLOWED, _DEADLINE, _LOOPED, _FIELDS = range(5)
_STARVED_SECONDS = 0.5
_STACK_BYTES = 16 * 1024


class BusySlot(NamedTuple):
    # The number of a job's assignment, or a negative number for maintenance.
    assignment: int
    # The time limit in seconds, and when it ends.
    allowed: float
    deadline: float


class SlotTable:
    def __init__(self, fd: int, slots: int) -> None:
        self.fd = fd
        self._slots = slots
        self._size = 8 * (2 + slots * _FIELDS)
        # Each cell is one aligned word, so a reader never sees half of a write.
        self._cells = memoryview(mmap.mmap(fd, self._size)).cast("d")

    @classmethod
    def create(cls, slots: int) -> Self:
        if hasattr(os, "memfd_create"):  # It needs no writable file system.
            fd = os.memfd_create("deadletter-slots")
        else:
            fd, path = tempfile.mkstemp()
            os.unlink(path)
        os.write(fd, bytes(8 * (2 + slots * _FIELDS)))
        table = cls(fd, slots)
        for slot in range(slots):
            table.clear(slot)
        return table

    @property
    def retiring(self) -> bool:
        """Whether the child takes no more assignments, and exits once its slots are idle."""
        return bool(self._cells[-1])

    def retire(self) -> None:
        self._cells[-1] = 1.0

    def pulse(self) -> None:
        """Note the time. The calling thread does nothing else, so only a held GIL stops it."""
        self._cells[-2] = time.monotonic()

    def is_starved(self, now: float) -> bool:
        """Return whether one of the child's threads keeps the GIL from the others."""
        return now - self._cells[-2] > _STARVED_SECONDS

    def announce(self, slot: int, assignment: int, seconds: float) -> float:
        """Show that a slot is busy, for up to `seconds`. Return the time, read afterwards."""
        cells, start = self._cells, slot * _FIELDS
        # The deadline comes first, so that the new assignment is never seen with the old one.
        cells[start + _LOOPED] = now = time.monotonic()
        cells[start + _ALLOWED] = seconds
        cells[start + _DEADLINE] = now + seconds
        cells[start + _ASSIGNMENT] = assignment
        return time.monotonic()

    def allow(self, slot: int, seconds: float) -> None:
        """Give a busy slot this many seconds from now."""
        self._cells[slot * _FIELDS + _ALLOWED] = seconds
        self._cells[slot * _FIELDS + _DEADLINE] = time.monotonic() + seconds

    def clear(self, slot: int) -> None:
        """Show that a slot is idle, and has just gone round its loop."""
        self._cells[slot * _FIELDS + _ASSIGNMENT] = 0.0
        self._cells[slot * _FIELDS + _LOOPED] = time.monotonic()

    def loops(self) -> list[tuple[float, int, float]]:
        """Return for each slot when it last looped, its assignment or 0, and its time limit."""
        cells = self._cells
        starts = range(0, self._slots * _FIELDS, _FIELDS)
        return [
            (cells[start + _LOOPED], int(cells[start + _ASSIGNMENT]), cells[start + _ALLOWED])
            for start in starts
        ]

    def running(self) -> list[BusySlot]:
        cells = self._cells
        return [
            BusySlot(int(assignment), cells[start + _ALLOWED], cells[start + _DEADLINE])
            for start in range(0, self._slots * _FIELDS, _FIELDS)
            if (assignment := cells[start + _ASSIGNMENT])
        ]

    def record_stacks(self) -> None:
        """Make the calling child write its stack on a fatal signal, and on `DUMP_STACK`."""
        faulthandler.enable(self.fd)
        faulthandler.register(DUMP_STACK, self.fd)

    def has_stack(self) -> bool:
        return os.fstat(self.fd).st_size > self._size

    def last_stack(self) -> str:
        """Return each thread's frames, down to where this package's own begin."""
        dump = os.pread(self.fd, _STACK_BYTES, self._size).decode(errors="replace")
        package = os.path.dirname(os.path.dirname(__file__))
        threads = dump.partition("\nExtension modules:")[0].split("\n\n")
        own = (text.partition(f'\n  File "{package}{os.sep}')[0] for text in threads)
        return "\n\n".join(text for text in own if "\n  File " in text)
