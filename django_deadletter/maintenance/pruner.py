"""The step of maintenance that deletes what is past its period."""

import math
import time

from ..store import retention

# Periods are days long.
INTERVAL = 3600.0
# Between batches, so that claims get the database too.
_PAUSE = 0.05


class Pruner:
    def __init__(self) -> None:
        self._due: list[retention.Rule] = []
        # Its own, because `--burst` runs every step many times a second.
        self._next_look = 0.0

    def __call__(self) -> tuple[int, float]:
        if not self._due and time.monotonic() >= self._next_look:
            self._due = retention.due()
            self._next_look = time.monotonic() + INTERVAL
        if not self._due:
            return 0, math.inf
        # They take turns, so that a flood of jobs does not keep the rest for ever.
        rule = self._due.pop(0)
        if (pruned := retention.prune_batch(rule)) == retention.BATCH:
            self._due.append(rule)
        return pruned, _PAUSE if self._due else math.inf
