"""
Memory that a child shares with the supervisor, where each slot shows what it is running.

Announcing a job costs no system call, and the board can still be read when the child holds the
GIL or is dead. Behind it in the same file, `faulthandler` leaves the child's last stack.
"""

import faulthandler
import mmap
import os
import signal
import tempfile
import time
from typing import NamedTuple, Self

DUMP_STACK = signal.SIGUSR2

_TICKET, _ALLOWED, _DEADLINE, _LOOPED, _FIELDS = range(5)
_STARVED_SECONDS = 0.5
_STACK_BYTES = 16 * 1024


class Running(NamedTuple):
    ticket: int
    allowed: float
    deadline: float


class Board:
    def __init__(self, fd: int, slots: int) -> None:
        self.fd = fd
        self._slots = slots
        self._size = 8 * (2 + slots * _FIELDS)
        # Each cell is one aligned word, so a reader never sees half of a write.
        self._cells = memoryview(mmap.mmap(fd, self._size)).cast("d")

    @classmethod
    def create(cls, slots: int) -> Self:
        if hasattr(os, "memfd_create"):  # It needs no writable file system.
            fd = os.memfd_create("deadletter-board")
        else:
            fd, path = tempfile.mkstemp()
            os.unlink(path)
        os.write(fd, bytes(8 * (2 + slots * _FIELDS)))
        board = cls(fd, slots)
        for slot in range(slots):
            board.clear(slot)
        return board

    @property
    def retiring(self) -> bool:
        """The child takes no more tickets, and exits when its slots are idle."""
        return bool(self._cells[-1])

    def retire(self) -> None:
        self._cells[-1] = 1.0

    def pulse(self) -> None:
        """From a thread that does nothing else, and so stops only when another keeps the GIL."""
        self._cells[-2] = time.monotonic()

    def is_starved(self, now: float) -> bool:
        return now - self._cells[-2] > _STARVED_SECONDS

    def announce(self, slot: int, ticket: int, seconds: float) -> float:
        """Returns the time, read after the ticket was shown."""
        cells, start = self._cells, slot * _FIELDS
        # The deadline first, so that the new ticket is never seen with the old one.
        cells[start + _LOOPED] = now = time.monotonic()
        cells[start + _ALLOWED] = seconds
        cells[start + _DEADLINE] = now + seconds
        cells[start + _TICKET] = ticket
        return time.monotonic()

    def allow(self, slot: int, seconds: float) -> None:
        self._cells[slot * _FIELDS + _ALLOWED] = seconds
        self._cells[slot * _FIELDS + _DEADLINE] = time.monotonic() + seconds

    def clear(self, slot: int) -> None:
        """The slot is idle, and has just gone round its loop."""
        self._cells[slot * _FIELDS + _TICKET] = 0.0
        self._cells[slot * _FIELDS + _LOOPED] = time.monotonic()

    def loops(self) -> list[tuple[float, int, float]]:
        """For each slot: when it last looped, its ticket or 0, and the time that it allows."""
        cells = self._cells
        starts = range(0, self._slots * _FIELDS, _FIELDS)
        return [(cells[s + _LOOPED], int(cells[s + _TICKET]), cells[s + _ALLOWED]) for s in starts]

    def running(self) -> list[Running]:
        cells = self._cells
        return [
            Running(int(ticket), cells[start + _ALLOWED], cells[start + _DEADLINE])
            for start in range(0, self._slots * _FIELDS, _FIELDS)
            if (ticket := cells[start + _TICKET])
        ]

    def record_stacks(self) -> None:
        """In the child: write its stack on a fatal signal, and when asked with `DUMP_STACK`."""
        faulthandler.enable(self.fd)
        faulthandler.register(DUMP_STACK, self.fd)

    def has_stack(self) -> bool:
        return os.fstat(self.fd).st_size > self._size

    def last_stack(self) -> str:
        """Each thread's frames, down to where ours begin."""
        dump = os.pread(self.fd, _STACK_BYTES, self._size).decode(errors="replace")
        package = os.path.dirname(os.path.dirname(__file__))
        threads = dump.partition("\nExtension modules:")[0].split("\n\n")
        own = (text.partition(f'\n  File "{package}{os.sep}')[0] for text in threads)
        return "\n\n".join(text for text in own if "\n  File " in text)
