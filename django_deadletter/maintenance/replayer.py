"""The service that releases the jobs of unfinished replays, and halts or finishes the replays."""

from ..services.replay import driver
from .base import PolledService, RunResult


class Replayer(PolledService):
    name = "replayed"

    def run(self) -> RunResult:
        return RunResult(driver.drive())
