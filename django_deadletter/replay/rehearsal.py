"""A dry run of a replay: the verdicts, and all that a run does before it calls the handler."""

from dataclasses import dataclass

from ..execution.dry_run import dry_run as dry_run_job
from ..models import Job
from ..records import Failure
from . import service
from .plans import Plan
from .verdicts import Cause, Letters


@dataclass(frozen=True)
class Rehearsal:
    plan: Plan
    # By dead letter: why its import, upgrade, validation or precheck failed.
    failures: dict[int, Failure]

    @property
    def problems(self) -> set[int]:
        """The dead letters that could not succeed. The need for a choice is not a problem."""
        return {*self.failures, *(verdict.letter for verdict in self.plan.blocked)}


def dry_run(letters: Letters) -> Rehearsal:
    """It calls no handler and writes nothing."""
    plan, failures = service.preview_replay(letters), {}
    # Other blocks can be lifted, so it is worth knowing what lies behind them.
    for verdict in (v for v in plan.verdicts if v.cause is not Cause.NOT_OPEN):
        # One at a time, because a payload can be many megabytes.
        if failure := dry_run_job(Job.objects.get(pk=verdict.job)):
            failures[verdict.letter] = failure
    return Rehearsal(plan, failures)
