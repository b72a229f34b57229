"""The service that lets blocked jobs through the gate once their keys have room."""

from ..store import gate
from .base import PolledService, RunResult


class Admitter(PolledService):
    name = "admitted"

    def run(self) -> RunResult:
        return RunResult(*gate.check_due())
