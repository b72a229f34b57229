"""The service that samples each task's backlog, for the chart on the task's page."""

from ..store import backlog
from ..store.activity import SHORTEST
from .base import RunResult, Service


class BacklogSampler(Service):
    name = "sampled"
    # It is less than a period, so that a late run does not leave a period without a sample.
    interval = 0.9 * SHORTEST.seconds

    def run(self) -> RunResult:
        return RunResult(int(backlog.sample()))
