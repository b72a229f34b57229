"""The service that drives unfinished replays, and carries out bulk decisions."""

import math

from ..services.bulk import decisions
from ..services.replay import driver
from .base import PolledService, RunResult


class Replayer(PolledService):
    name = "replayed"

    def run(self) -> RunResult:
        moved = driver.drive()
        return RunResult(moved, 0 if moved and decisions.unfinished().exists() else math.inf)
