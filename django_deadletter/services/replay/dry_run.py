"""A dry run of a replay: the verdicts, and all that an attempt does before its handler."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, islice, takewhile, zip_longest

from ...core.records import Failure
from ...execution.dry_run import dry_run as dry_run_job
from ...models import Job
from .. import roles
from ..plans import Plan
from ..selection import Selection
from ..verdicts import Cause, Letters, Verdict
from . import starting

# A web request has to end, and a precheck may ask a provider.
SAMPLE_SIZE = 100
SAMPLE_SECONDS = 5


@dataclass(frozen=True)
class DryRunResult:
    plan: Plan
    # By dead letter: why its import, upgrade, validation or precheck failed.
    failures: dict[int, Failure]
    checked: int

    @property
    def problems(self) -> set[int]:
        """The dead letters that could not succeed. The need for a choice is not a problem."""
        return {*self.failures, *(verdict.letter for verdict in self.plan.blocked)}


def dry_run(
    letters: Letters,
    user: roles.User | None = None,
    watch: Callable[[list[Verdict]], Iterable[Verdict]] = iter,
) -> DryRunResult:
    """Check every dead letter, calling no handler and writing nothing. `watch` shows progress."""
    plan = starting.preview(letters, user)
    # Other blocks can be lifted, so it is worth knowing what lies behind them.
    final = (Cause.NOT_OPEN, Cause.NOT_PERMITTED)
    return _check(plan, watch([v for v in plan.verdicts if v.cause not in final]))


def sample(selection: Selection, user: roles.User) -> DryRunResult:
    """Check as much of a preview as a web request has time for, with a share of every task."""
    roles.require(user, roles.to_replay(len(selection) > 1), selection)
    plan = starting.review(selection)
    by_task = defaultdict(list)
    for verdict in plan.offered:
        by_task[verdict.task].append(verdict)
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_task.values())))
    deadline = time.monotonic() + SAMPLE_SECONDS
    in_time = takewhile(lambda _: time.monotonic() < deadline, in_turn)
    return _check(plan, islice(in_time, SAMPLE_SIZE))


def _check(plan: Plan, chosen: Iterable[Verdict]) -> DryRunResult:
    failures, checked = {}, 0
    for verdict in chosen:
        checked += 1
        # Jobs are read one at a time, because a payload can be many megabytes.
        if failure := dry_run_job(Job.objects.get(pk=verdict.job)):
            failures[verdict.letter] = failure
    return DryRunResult(plan, failures, checked)
