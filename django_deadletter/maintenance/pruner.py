"""The service that deletes what is past its retention period."""

import time

from ..store import retention
from .base import RunResult, Service

# The pause between two batches, which lets claims use the database too.
_PAUSE = 0.05


class Pruner(Service):
    name = "pruned"
    # Retention periods are days long.
    interval = 3600.0

    def __init__(self) -> None:
        self._due_rules: list[retention.Rule] = []
        # The pruner keeps its own time, because `--burst` runs every service many times a second.
        self._next_check = 0.0

    def run(self) -> RunResult:
        if not self._due_rules and time.monotonic() >= self._next_check:
            self._due_rules = retention.due()
            self._next_check = time.monotonic() + self.interval
        if not self._due_rules:
            return RunResult(0)
        # The rules take turns, so that a flood of old jobs does not hold up the other tables.
        rule = self._due_rules.pop(0)
        self._due_rules.append(rule)  # It stays due if it fails.
        if (pruned := retention.prune_batch(rule)) < retention.BATCH:
            self._due_rules.pop()
        return RunResult(pruned, _PAUSE) if self._due_rules else RunResult(pruned)
