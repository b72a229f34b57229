"""Figures as Markdown tables, and what they were measured on."""

import os
import platform
import sqlite3
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median

from .databases import Database, query


def print_conditions(server: Database) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    postgres, fsync, synchronous = (
        query(server, f"SHOW {name}")[0][0].split()[0]
        for name in ("server_version", "fsync", "synchronous_commit")
    )
    print(
        f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"{platform.system()} {platform.release()}, load {os.getloadavg()[0]:.1f} at the start\n"
        f"Python {platform.python_version()}, Django {version('Django')}, "
        f"psycopg {version('psycopg')}, SQLite {sqlite3.sqlite_version}\n"
        f"PostgreSQL {postgres} on the same machine, fsync {fsync}, "
        f"synchronous_commit {synchronous}",
        flush=True,
    )


def spread(figures: Sequence[float], style: str) -> list[str]:
    """The cells for the median, the lowest and the highest."""
    return [format(pick(figures), style) for pick in (median, min, max)]


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for name, *cells in [header, ["-" * width for width in widths], *rows]:
        line = " | ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        print(f"| {line} |", flush=True)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
