"""The service that queues scheduled jobs once their time has come."""

from ..store import claims
from .base import PolledService, RunResult


class Promoter(PolledService):
    name = "promoted"

    def run(self) -> RunResult:
        return RunResult(*claims.promote())
