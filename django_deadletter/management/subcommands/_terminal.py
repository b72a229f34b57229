"""Tables, timelines and progress bars."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, TypeVar

from django.utils import timezone
from tqdm import tqdm

from ...core.text import one_line
from ...monitoring.inspection.timeline import TimelineEntry

T = TypeVar("T")


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]], widest: int = 60) -> list[str]:
    """Return aligned lines, with numbers to the right. Give an id as text, so it gets no commas."""
    rows = list(rows)
    cells = [[name.upper() for name in headings], *([cell(v, widest) for v in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [
        str.rjust if any(isinstance(row[index], int) for row in rows) else str.ljust
        for index in range(len(headings))
    ]
    return [
        "  ".join(pads[index](text, widths[index]) for index, text in enumerate(line)).rstrip()
        for line in cells
    ]


def cell(value: Any, widest: int = 400) -> str:
    if isinstance(value, datetime):
        return f"{timezone.localtime(value) if value.tzinfo else value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, int):
        return f"{value:,}"
    return one_line(str(value or "-"), widest)


def timeline_entry(entry: TimelineEntry) -> list[str]:
    outcome = f" [{entry.outcome_label}]" if entry.outcome_label else ""
    return [
        f"{cell(entry.at)}  {entry.title}{outcome}  {entry.text}".rstrip(),
        *(f"{'':21}{c['field']}: {c['old']} -> {c['new']}" for c in entry.changes),
    ]


def progress(items: Iterable[T] | None, total: int, label: str) -> "tqdm[Any]":
    """
    Return a progress bar, which shows only on a terminal.

    Iterate over it, or give no items and call `update()`.
    """
    # The delay keeps quick work free of flicker.
    return tqdm(items, desc=label, total=total, unit="", disable=None, delay=0.5, leave=False)
