"""List the failure groups, the one with the most open dead letters first."""

from argparse import ArgumentParser, Namespace
from typing import Any

from ...core.figures import age
from ...models import DeadLetter
from ...monitoring import groups, trends
from . import Report

_LEVELS = "▁▂▃▄▅▆▇█"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cleared", action="store_true", help="include the groups that are cleared"
    )


def run(options: Namespace) -> Report:
    letters, now = DeadLetter.objects.all(), trends.now()
    found = groups.describe(letters, list(groups.ranked(letters, options.cleared)), now)
    lines = []
    for group in found:
        example, record = group.example, group.record
        mark = "  REGRESSION" if group.is_regression else "  cleared" if group.is_cleared else ""
        version = f" in {record.first_code_version}" if record.first_code_version else ""
        lines += [
            f"{group.fingerprint}  {group.open:,} open of {group.total:,}  {example.task}{mark}",
            f"  error     {example.category}: {example.reason}",
            f"  seen      first {age(record.first_seen_at, now)} ago{version},"
            f" last {age(group.last_seen_at, now)} ago",
            f"  24 hours  {_trend_line(group.trend)}",
            *([f"  owner     {example.owner}"] if example.owner else []),
            *([] if group.is_cleared else [f"  advice    {group.advice}"]),
            "",
        ]
    nothing = "There are no dead letters." if options.cleared else "No dead letter is open."
    return Report({"groups": [_data(group) for group in found]}, lines[:-1] or [nothing])


def _trend_line(counts: list[int]) -> str:
    peak = max(counts)
    return "".join(_LEVELS[(count * 8 - 1) // peak] if count else "·" for count in counts)


def _data(group: groups.Group) -> dict[str, Any]:
    own = ("fingerprint", "open", "replaying", "total", "in_doubt", "last_seen_at", "advice")
    latest = ("task", "category", "error_type", "reason", "owner")
    return {
        **{name: getattr(group, name) for name in own},
        **{name: getattr(group.example, name) for name in latest},
        "first_seen_at": group.record.first_seen_at,
        "first_code_version": group.record.first_code_version,
        "regression": group.is_regression,
        "last_24_hours": group.trend,
    }
