"""
The subcommands of `manage.py deadletter`.

Each module's docstring is its help. It has `add_arguments(parser)` and `run(options) -> Report`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class Exit(IntEnum):
    OK = 0
    REFUSED = 1
    # The same code that argparse uses.
    USAGE = 2
    LEFT_OUT = 3


@dataclass(frozen=True)
class Report:
    """One answer in both its forms: `data` for --json, and `lines` for people."""

    data: Any
    lines: list[str]
    exit: Exit = Exit.OK
    # Goes to stderr when `exit` is not OK.
    problem: str = ""
    # In place of both forms: output too large to hold, which is written as it comes.
    stream: Iterable[str] | None = None
