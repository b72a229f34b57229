"""Decide from the first attempts of a replay's jobs whether it goes on, waits or halts."""

from dataclasses import dataclass

from django.db.models import QuerySet

from ...core.conf import config
from ...models import Job, ReplayItem

# The most jobs that are released and not yet tried, however well it goes.
MOST_UNTRIED = 1000
# Only this many of the latest attempts count, so that a good start cannot hide a provider that goes
# down again.
SAMPLE = 100


@dataclass(frozen=True)
class FirstAttempts:
    """How the first attempts of the released jobs went."""

    untried: int
    passed: int
    # Whether each of the latest first attempts failed.
    sample: list[bool]

    @property
    def is_bad(self) -> bool:
        size = max(len(self.sample), min(config().REPLAY_CANARY, SAMPLE))
        return sum(self.sample) / size >= config().REPLAY_HALT_SHARE

    def room(self, most_untried: float = MOST_UNTRIED) -> int:
        """Return how many more jobs may be released. After the canary, each success allows one."""
        canary, failed = config().REPLAY_CANARY, sum(self.sample)
        if self.passed + failed < min(canary, SAMPLE):
            return max(0, canary - self.passed - failed - self.untried)
        trusted = max(canary, int(min(self.passed, most_untried, MOST_UNTRIED)))
        return max(0, trusted - self.untried - failed) if self.untried else trusted


def read(released: QuerySet[ReplayItem]) -> FirstAttempts:
    # A job that a person stopped says nothing, unless it had failed by then.
    relevant = released.exclude(state=ReplayItem.State.CANCELLED, was_retried=False)
    latest = relevant.order_by("-released_at", "-pk")
    rows = latest.values_list("state", "was_retried", "letter__job__state")
    rows = rows[: 2 * max(MOST_UNTRIED, config().REPLAY_CANARY)]
    # A job that has come as far as a wait has passed, because that wait may take days.
    failed = [
        was_retried or state not in ("succeeded", "released")
        for state, was_retried, job_state in rows
        if was_retried or state != "released" or job_state == Job.State.WAITING
    ]
    return FirstAttempts(len(rows) - len(failed), failed.count(False), failed[:SAMPLE])
