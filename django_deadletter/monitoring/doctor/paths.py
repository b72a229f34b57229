"""The order in which a handler works and waits, which tells what it does again when it goes on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

WAIT = object()
# What one function does, in order. Each item is the name of some work, `WAIT`, a `Choice`, or a
# function that it calls.
Path = list[Any]


class Choice(NamedTuple):
    """Branches of which one runs. Those that return or raise leave the function."""

    going_on: list[Path]
    leaving: list[Path]


def work_before_waits(handler: Any, paths: Mapping[Any, Path]) -> set[str]:
    """Return the names of the work that a wait can follow."""
    found: set[str] = set()
    # For each function: the work that it has done when it returns, and whether it may wait.
    summaries: dict[Any, tuple[set[str], bool]] = {}

    def follow(path: Path) -> tuple[set[str], bool]:
        done, may_wait = set[str](), False
        for item in path:
            work: set[str] = {item} if isinstance(item, str) else set()
            waits = item is WAIT
            if isinstance(item, Choice):
                ends = [follow(branch) for branch in item.going_on + item.leaving]
                work = work.union(*(names for names, _ in ends[: len(item.going_on)]))
                waits = any(waited for _, waited in ends)
            elif item in paths:
                if item not in summaries:
                    summaries[item] = set(), False  # It may call itself.
                    summaries[item] = follow(paths[item])
                work, waits = summaries[item]
            if waits:
                found.update(done)
            done, may_wait = done | work, may_wait or waits
        return done, may_wait

    follow([handler])
    return found
