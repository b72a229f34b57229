"""
Memory that a child shares with the supervisor, where each slot shows what it is running.

Announcing a job costs no system call, and the table can still be read when the child holds the
GIL or is dead. In the same file, the table is followed by each slot's log, and then by the
child's last stack, which `faulthandler` writes.
"""

import faulthandler
import mmap
import os
import signal
import tempfile
import time
from collections.abc import Collection
from typing import NamedTuple, Self

from ..execution import log_capture
from ..execution.job_log import MEMORY_BYTES, Ring
from ..payloads.redaction import Redactor

DUMP_STACK = signal.SIGUSR2

# Each slot has these cells. `_LOGGED` is the assignment whose lines its log has, and `_RECORDING`
# the last one whose outcome it began to write itself.
_ASSIGNMENT, _ALLOWED, _DEADLINE, _LOOPED, _PAUSED, _LOGGED, _RECORDING, _FIELDS = range(8)
# These end the table, and are about the whole child.
_CHILD_FIELDS = _CHILDREN, _PULSE, _RETIRING, _HELD = range(-4, 0)
_STARVED_SECONDS = 0.5
_STACK_BYTES = 16 * 1024


class BusySlot(NamedTuple):
    # The number of a job's assignment, or a negative number for maintenance.
    assignment: int
    # The time limit in seconds, and when it ends.
    allowed: float
    deadline: float


class Loop(NamedTuple):
    """A slot's latest pass through its loop."""

    # The seconds since, not counting those for which its clock was stopped.
    seconds_ago: float
    # Its assignment or 0, and that one's time limit.
    assignment: int
    allowed: float
    # For how long its clock has been stopped, if it is.
    paused_for: float | None


def _size(slots: int) -> int:
    return 8 * (slots * _FIELDS + len(_CHILD_FIELDS)) + slots * MEMORY_BYTES


class SlotTable:
    def __init__(self, fd: int, slots: int) -> None:
        self.fd = fd
        self._slots = slots
        self._size = _size(slots)
        memory, logs_at = memoryview(mmap.mmap(fd, self._size)), self._size - slots * MEMORY_BYTES
        # Each cell is one aligned word, so a reader never sees half of a write.
        self._cells = memory[:logs_at].cast("d")
        self._logs = memory[logs_at:]

    @classmethod
    def create(cls, slots: int) -> Self:
        if hasattr(os, "memfd_create"):  # It needs no writable file system.
            fd = os.memfd_create("deadletter-slots")
        else:
            fd, path = tempfile.mkstemp()
            os.unlink(path)
        # Only the pages that are written take memory.
        os.ftruncate(fd, _size(slots))
        os.lseek(fd, 0, os.SEEK_END)
        table = cls(fd, slots)
        for slot in range(slots):
            table.clear(slot)
        return table

    @property
    def retiring(self) -> bool:
        """Whether the child takes no more assignments, and exits once its slots are idle."""
        return bool(self._cells[_RETIRING])

    def retire(self) -> None:
        self._cells[_RETIRING] = 1.0

    @property
    def children(self) -> int:
        """How many children run handlers, those that are retiring included."""
        return int(self._cells[_CHILDREN])

    @children.setter
    def children(self, count: int) -> None:
        self._cells[_CHILDREN] = float(count)

    @property
    def is_held(self) -> bool:
        """Whether jobs that wait for the database must go on waiting, as the lease has ended."""
        return bool(self._cells[_HELD])

    @is_held.setter
    def is_held(self, value: bool) -> None:
        self._cells[_HELD] = float(value)

    def pulse(self) -> None:
        """Note the time. The calling thread does nothing else, so only a held GIL stops it."""
        self._cells[_PULSE] = time.monotonic()

    def is_starved(self, now: float) -> bool:
        """Return whether one of the child's threads keeps the GIL from the others."""
        return now - self._cells[_PULSE] > _STARVED_SECONDS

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

    def pause(self, slot: int) -> None:
        """Stop a busy slot's clock, because its job waits for the database."""
        self._cells[slot * _FIELDS + _PAUSED] = time.monotonic()

    def resume(self, slot: int) -> None:
        cells, start = self._cells, slot * _FIELDS
        waited = time.monotonic() - cells[start + _PAUSED]
        # The pause ends last and is read first, so that a deadline is never seen too early.
        cells[start + _DEADLINE] += waited
        cells[start + _LOOPED] += waited
        cells[start + _PAUSED] = 0.0

    def begin_recording(self, slot: int) -> None:
        """Show that a busy slot's handler has ended, and that the slot writes the outcome."""
        self._cells[slot * _FIELDS + _RECORDING] = self._cells[slot * _FIELDS + _ASSIGNMENT]

    def recording(self) -> set[int]:
        return {int(self._cells[slot * _FIELDS + _RECORDING]) for slot in range(self._slots)}

    def clear(self, slot: int) -> None:
        """Show that a slot is idle, and has just gone round its loop."""
        self._cells[slot * _FIELDS + _ASSIGNMENT] = 0.0
        self._cells[slot * _FIELDS + _LOOPED] = time.monotonic()

    def loops(self, now: float) -> list[Loop]:
        cells, loops = self._cells, []
        for start in range(0, self._slots * _FIELDS, _FIELDS):
            paused_at = cells[start + _PAUSED]
            seconds_ago = max(0.0, (paused_at or now) - cells[start + _LOOPED])
            paused_for = max(0.0, now - paused_at) if paused_at else None
            assignment = int(cells[start + _ASSIGNMENT])
            loops.append(Loop(seconds_ago, assignment, cells[start + _ALLOWED], paused_for))
        return loops

    def running(self) -> list[BusySlot]:
        cells = self._cells
        return [
            BusySlot(int(assignment), cells[start + _ALLOWED], self._deadline(start))
            for start in range(0, self._slots * _FIELDS, _FIELDS)
            if (assignment := cells[start + _ASSIGNMENT])
        ]

    def _deadline(self, start: int) -> float:
        paused_at = self._cells[start + _PAUSED]
        deadline = self._cells[start + _DEADLINE]
        return deadline + time.monotonic() - paused_at if paused_at else deadline

    def begin_log(self, slot: int) -> Ring:
        """Empty a busy slot's log, and give it to the slot's assignment."""
        ring, start = self._ring(slot), slot * _FIELDS
        ring.clear()
        self._cells[start + _LOGGED] = self._cells[start + _ASSIGNMENT]
        return ring

    def last_logs(self, assignments: Collection[int]) -> dict[int, str]:
        """Return what these assignments logged, fit to store, once the child has ended."""
        logged = (int(self._cells[slot * _FIELDS + _LOGGED]) for slot in range(self._slots))
        return {
            assignment: self._ring(slot).to_store(Redactor())
            for slot, assignment in enumerate(logged)
            if assignment in assignments
        }

    def _ring(self, slot: int) -> Ring:
        return Ring(self._logs[slot * MEMORY_BYTES : (slot + 1) * MEMORY_BYTES])

    def record_stacks(self) -> None:
        """Make the calling child write its stack on a fatal signal, and on `DUMP_STACK`."""
        faulthandler.enable(self.fd)
        faulthandler.register(DUMP_STACK, self.fd)

    def has_stack(self) -> bool:
        return os.fstat(self.fd).st_size > self._size

    def last_stack(self) -> str:
        """Return each thread's frames, down to where this package's own begin."""
        dump = os.pread(self.fd, _STACK_BYTES, self._size).decode(errors="replace")
        threads = dump.partition("\nExtension modules:")[0].split("\n\n")
        return "\n\n".join(text for text in map(_projects_part, threads) if "\n  File " in text)


def _projects_part(stack: str) -> str:
    ours = f'  File "{os.path.dirname(os.path.dirname(__file__))}{os.sep}'
    # A call to a logger passes through this package, and the handler's frames are below it.
    in_logging, frame, below = stack.rpartition(f'  File "{log_capture.__file__}"')
    if frame:
        above = (line for line in in_logging.splitlines(True) if not line.startswith(ours))
        stack = "".join(above) + below.partition("\n")[2]
    return stack.partition(f"\n{ours}")[0]
