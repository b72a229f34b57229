"""Figures as Markdown tables, and what they were measured on."""

import os
import platform
import sqlite3
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from ..peers import OURS
from .databases import Database, query


class Target(NamedTuple):
    measure: str
    figure: float
    bound: Literal["at least", "at most"]
    limit: float
    basis: str
    ratio: str = ""


def against(
    measure: str,
    figures: dict[str, list[float]],
    bound: Literal["at least", "at most"],
    other: str,
    times: float = 1,
    ours: str = OURS,
) -> list[Target]:
    """Our median against a multiple of another. There is no target unless both were measured."""
    if ours not in figures or other not in figures:
        return []
    basis = other if times == 1 else f"{times:g} times {other}"
    mine, theirs = median(figures[ours]), median(figures[other])
    return [Target(measure, mine, bound, times * theirs, basis, f"{mine / theirs:.2f} times")]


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


def print_figures(title: str, cases: str, figures: dict[str, list[float]], style: str) -> None:
    rows = [[case, *spread(values, style)] for case, values in figures.items()]
    print_table(title, [cases, "median", "lowest", "highest"], rows)


def print_targets(targets: list[Target]) -> None:
    rows = []
    for measure, figure, bound, limit, basis, ratio in targets:
        met = figure >= limit if bound == "at least" else figure <= limit
        style = ",.0f" if limit >= 1000 else ",.2f"
        cells = [format(figure, style), f"{bound} {limit:{style}}", basis]
        rows.append([measure, *cells, ratio, "met" if met else "MISSED"])
    header = ["measure", "ours", "target", "which is", "ours is", ""]
    print_table("Targets, from this run's medians", header, rows)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
