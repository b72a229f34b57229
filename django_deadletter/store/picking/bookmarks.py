"""
Keeping claims quick while an old snapshot stops PostgreSQL from removing the jobs that have gone.

Their index entries stay at the head of each queue, and a claim reads them all. When they are many,
most claims start where the last one found its jobs. Only an occasional one reads from the start,
and finds retries, other queues and other priorities.
"""

import time
from collections.abc import Collection, Iterable
from typing import Any

from ...core.timings import timings
from .. import db
from ..db import QUEUED_INDEX
from . import heads

# A healthy queue has at most a few claims' worth of dead entries.
_MANY = 10_000
# The time between two full reads, for each dead entry. It is many times what reading one takes.
_SECONDS_PER_ENTRY = 5e-6
# While all is well they are counted at most once in a heartbeat, and once for this many jobs.
_JOBS_PER_COUNT = 100


class Bookmarks:
    def __init__(self) -> None:
        # The lowest id that the latest claim found, by queue and priority.
        self._first_ids: dict[tuple[str, int], int] = {}
        self._is_needed = False
        self._next_count = 0.0
        self._jobs = 0

    @property
    def are_in_use(self) -> bool:
        """Whether the next claim starts at the bookmarks."""
        return self._is_needed and time.monotonic() < self._next_count

    def check(self, queues: Collection[str]) -> bool:
        """Count the dead entries if that is due. Return whether this claim uses the bookmarks."""
        if time.monotonic() < self._next_count:
            return self._is_needed
        if (
            not self._is_needed and self._jobs < _JOBS_PER_COUNT
        ) or db.dialect() is not db.POSTGRES:
            return False
        self._jobs = 0
        # A read marks the entries that nobody can see any more, and the next one skips those.
        if (dead := _entries_read(queues)) > _MANY:
            dead = _entries_read(queues)
        self._is_needed = dead > _MANY
        if not self._is_needed:
            self._first_ids.clear()
        wait = dead * _SECONDS_PER_ENTRY if self._is_needed else timings().heartbeat
        self._next_count = time.monotonic() + wait
        return False

    def note(self, count: int, picked: Iterable[tuple[str, int, int]]) -> None:
        """Move the bookmarks, given the queue, priority and id of each job at the heads."""
        self._jobs += count
        if self._is_needed:
            lowest_last = sorted(picked, reverse=True)
            self._first_ids |= {(queue, priority): pk for queue, priority, pk in lowest_last}

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"name": queue, "level": priority, "first_id": first_id}
            for (queue, priority), first_id in self._first_ids.items()
        ]


def _entries_read(queues: Collection[str]) -> int:
    """Return how many index entries it takes to find the first job of each queue."""
    sql = db.POSTGRES
    so_far = f"pg_stat_get_xact_tuples_returned('{QUEUED_INDEX}'::regclass)"
    statement = f"""WITH RECURSIVE {heads.queues_table(sql, every_queue=not queues)}
        SELECT {so_far}, ({heads.peek_sql(sql)}), {so_far}"""
    [(before, _, after)] = db.query(statement, rows=db.queue_rows(queues))
    return int(after - before)
