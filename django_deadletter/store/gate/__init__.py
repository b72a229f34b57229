"""
The gate, which makes a claimed job wait for a key, a limit, an outage or a pause.

Each of those is a `Key` row, and `rules/` has a class for each kind. `admission` lets a claimed job
pass or blocks it, `release` frees its keys when its attempt ends, and `waking` queues blocked jobs.

The gate runs inside the caller's transaction. It locks a job first, then the job's keys in the
order of their ids, and then, without waiting, the jobs that are blocked on those keys.
"""

from .admission import DUPLICATE, admit
from .release import hold_during_outages, release, release_in_handler
from .waking import any_due, check_due, check_soon, next_check_sql, recovering

__all__ = [
    "DUPLICATE",
    "admit",
    "any_due",
    "check_due",
    "check_soon",
    "hold_during_outages",
    "next_check_sql",
    "recovering",
    "release",
    "release_in_handler",
]
