"""
An attempt's own log: the last lines that it has logged, in a ring of bytes.

A worker's child shares that memory with its supervisor, which reads it after a crash or a time-out.
The supervisor does not know a job's secrets, so those are masked as each line is added. What only
looks secret is masked when a log is stored, which spares a success that work.
"""

import threading
from collections.abc import Callable

from ..core import log_lines
from ..core.log_lines import LogLine
from ..core.text import one_line, storable
from ..payloads.redaction import Redactor

# A longer line loses its middle.
_LINE_BYTES = 4096
# The memory starts with a count of the bytes that were ever written, which is raised after each
# write. The ring has room for a line more than is read, so a write that is cut off spoils nothing.
_COUNT_BYTES = 8
_RING_BYTES = log_lines.MOST_BYTES + 2 * _LINE_BYTES
MEMORY_BYTES = _COUNT_BYTES + _RING_BYTES


class Ring:
    """Encoded lines in `MEMORY_BYTES` of memory, where new ones overwrite the oldest."""

    def __init__(self, memory: memoryview) -> None:
        self._written = memory[:_COUNT_BYTES].cast("q")
        self._bytes = memory[_COUNT_BYTES:]

    @classmethod
    def private(cls) -> "Ring":
        return cls(memoryview(bytearray(MEMORY_BYTES)))

    def clear(self) -> None:
        self._written[0] = 0

    def write(self, data: bytes) -> None:
        start = self._written[0] % _RING_BYTES
        fits = min(len(data), _RING_BYTES - start)
        self._bytes[start : start + fits] = data[:fits]
        self._bytes[: len(data) - fits] = data[fits:]
        self._written[0] += len(data)

    def lines(self) -> list[LogLine]:
        written = self._written[0]
        end = written % _RING_BYTES
        oldest = self._bytes[end:] if written >= _RING_BYTES else b""
        return log_lines.last_of(b"".join([oldest, self._bytes[:end]]))

    def to_store(self, redactor: Redactor) -> str:
        """Return the lines, scrubbed, as text to store."""
        lines = self.lines()
        names = {name: redactor.text(name) for name in {line.logger for line in lines}}
        for line in lines:
            line.logger, line.message = names[line.logger], redactor.text(line.message)
        return log_lines.dump(lines)


class JobLog:
    """Takes lines from any of an attempt's threads, until it is closed."""

    # These are made for the first line, under the lock.
    ring: Ring | None = None
    _redactor: Redactor | None = None
    _count = 0

    def __init__(self, new_ring: Callable[[], Ring], new_redactor: Callable[[], Redactor]) -> None:
        self._sources: tuple[Callable[[], Ring], Callable[[], Redactor]] | None
        self._sources = new_ring, new_redactor
        # It is re-entrant, because a signal handler or a finalizer may log at any point.
        self._lock = threading.RLock()

    def add(self, created: float, level: str, logger: str, message: str) -> None:
        with self._lock:
            if not self._sources:
                return
            new_ring, new_redactor = self._sources
            self.ring = self.ring or new_ring()
            self._redactor = redactor = self._redactor or new_redactor()
            self._count += 1
            names = one_line(level, 20), one_line(logger, 100)
            line = LogLine(self._count, round(created, 3), *names, message)
            self.ring.write(_encode(line, redactor))

    def mask_new_secrets(self) -> None:
        """Go over the lines again, because an effect's result has given the job more secrets."""
        with self._lock:
            if self._sources and self.ring:
                self._redactor = redactor = self._sources[1]()
                encoded = [_encode(line, redactor) for line in self.ring.lines()]
                self.ring.clear()
                for data in encoded:
                    self.ring.write(data)

    def close(self) -> None:
        """Take no more lines. A thread may outlive the attempt, and the ring serves the next."""
        with self._lock:
            self._sources = None


def _encode(line: LogLine, redactor: Redactor) -> bytes:
    """Return a line without the job's secrets, in at most `_LINE_BYTES`."""
    message, limit = line.message, _LINE_BYTES
    if len(message) < limit and not redactor.is_echoed_in(message):
        line.message = storable(message, 8 * limit)
        if len(data := line.encode()) <= _LINE_BYTES:
            return data
    # The redactor comes before any cut, which could leave part of a secret unrecognisable.
    message = redactor.text(message, limit)
    while True:
        line.message = storable(message, limit)
        if len(data := line.encode()) <= _LINE_BYTES:
            return data
        limit = limit * 7 // 8
