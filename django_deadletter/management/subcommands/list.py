"""List dead letters, newest first."""

from argparse import ArgumentParser, Namespace

from ...monitoring.inspection import export
from . import Report, _listing
from ._choosing import counted
from ._filters import number
from ._terminal import table

_COLUMNS = ("state", "died_at", "task", "category", "reason")


def add_arguments(parser: ArgumentParser) -> None:
    _listing.add_arguments(parser)
    parser.add_argument("--limit", type=number, default=50, help="at most this many (default: 50)")


def run(options: Namespace) -> Report:
    letters = _listing.matching(options)
    matched = letters.count()
    rows = [*export.summaries([*letters.values_list("pk", flat=True)[: options.limit]])]
    cells = ([str(row["id"]), *(row[name] for name in _COLUMNS)] for row in rows)
    lines = table(["id", "state", "died", "task", "category", "reason"], cells) if rows else []
    more = (
        f" These are the newest {len(rows):,}; --limit shows more." if matched > len(rows) else ""
    )
    return Report(
        {"matched": matched, "dead_letters": rows}, [*lines, f"{counted(matched)}.{more}"]
    )
