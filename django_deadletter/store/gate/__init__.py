"""
The one gate, for every job that waits on something else: a key, a limit or a pause.

All of it runs inside the caller's transaction. Locks are taken on a job first, then on its keys
in sorted order, and then, without waiting, on the jobs behind them.
"""

from .admission import DUPLICATE, admit
from .release import release, spare_while_broken
from .waking import any_due, check_due, check_soon, next_check_sql

__all__ = [
    "DUPLICATE",
    "admit",
    "any_due",
    "check_due",
    "check_soon",
    "next_check_sql",
    "release",
    "spare_while_broken",
]
