"""Which jobs started, and when: a record that depends on no queue and costs one system call."""

import os
import struct
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from django.conf import settings

RECORD = struct.Struct("qd")


class Mark(NamedTuple):
    number: int
    at: float


@cache
def _descriptor(setting: str) -> int:
    return os.open(getattr(settings, setting), os.O_WRONLY | os.O_APPEND)


def write(number: int, setting: str = "MARKS") -> None:
    os.write(_descriptor(setting), RECORD.pack(number, time.time()))


def count(path: Path) -> int:
    return path.stat().st_size // RECORD.size


def read(path: Path) -> list[Mark]:
    return list(map(Mark._make, RECORD.iter_unpack(path.read_bytes())))
