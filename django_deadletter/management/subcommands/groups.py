"""List the failure groups, the one with the most open dead letters first."""

from argparse import ArgumentParser, Namespace
from typing import Any

from ...core.figures import age
from ...monitoring import groups, trends
from . import Report, _filters, _listing

_BATCH = 500
_LEVELS = "▁▂▃▄▅▆▇█"


def add_arguments(parser: ArgumentParser) -> None:
    _listing.add_arguments(parser)
    add = parser.add_argument
    add("--cleared", action="store_true", help="include the groups that are cleared")
    add("--limit", type=_filters.number, default=50, help="at most this many (default: 50)")


def run(options: Namespace) -> Report:
    letters, now = _filters.letters(options, _listing.viewable(options), "all"), trends.now()
    ranked = groups.ranked(letters, options.cleared)
    rows = list(ranked[: options.limit])
    matched = ranked.count() if len(rows) == options.limit else len(rows)
    # In batches, because a statement can hold only so many fingerprints.
    batches = (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))
    found = [group for batch in batches for group in groups.describe(letters, batch, now)]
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
    if _filters.is_narrowed(options) or options.ids or options.state:
        nothing = "No failure group matches."
    if matched > len(found):
        lines += [
            f"These are the largest {len(found):,} of {matched:,} groups; --limit shows more.",
            "",
        ]
    data = {"matched": matched, "groups": [_data(group) for group in found]}
    return Report(data, lines[:-1] or [nothing])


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
