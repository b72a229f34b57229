"""The lines that an attempt has logged, and the text in which they are stored."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from django.conf import settings
from django.utils.translation import ngettext

from . import figures

# An attempt keeps its last lines, as many as fit both limits.
MOST_LINES = 100
MOST_BYTES = 16 * 1024


class LogLine(msgspec.Struct, array_like=True, gc=False):
    """One log record. It is stored as a JSON array on a line of its own."""

    # Its place among all that the attempt logged, from 1.
    number: int
    # Seconds since the epoch, by the worker's clock.
    created: float
    level: str
    logger: str
    message: str

    @property
    def at(self) -> datetime:
        return datetime.fromtimestamp(self.created, UTC if settings.USE_TZ else None)

    @property
    def not_kept(self) -> str:
        """What to say of the lines before it, if it is the first that was kept."""
        count = self.number - 1
        text = ngettext("%s earlier line was not kept.", "%s earlier lines were not kept.", count)
        return text % figures.number(count) if count else ""

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


_decode = msgspec.json.Decoder(LogLine).decode


def load(text: str | None) -> list[LogLine]:
    return last_of((text or "").encode())


def last_of(data: bytes) -> list[LogLine]:
    """Return the last whole lines that fit the limits."""
    if len(data) > MOST_BYTES:
        data = data[-MOST_BYTES - 1 :].partition(b"\n")[2]
    lines = []
    for encoded in data.splitlines()[-MOST_LINES:]:
        # The memory of a process that has crashed may hold anything.
        with suppress(msgspec.DecodeError, UnicodeError):
            lines.append(_decode(encoded))
    return lines


def dump(lines: Sequence[LogLine]) -> str:
    """Return the last lines that fit the limits, as text to store."""
    data = b"".join(line.encode() for line in lines)
    return b"".join(line.encode() for line in last_of(data)).decode()
