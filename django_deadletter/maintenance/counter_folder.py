"""The service that merges the rows of counter increments into one, so that reading stays cheap."""

from ..store import counters
from .base import PolledService, RunResult


class CounterFolder(PolledService):
    name = "folded"

    def run(self) -> RunResult:
        return RunResult(*counters.fold())
