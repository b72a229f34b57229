"""The rules of a `concurrency_limit`, a `rate_limit` and a `breaker`."""

import math

import msgspec
from django.db.models import Q

from ....core.records import Claim, Ending, Limits, Outcome
from ....errors import Category
from ....models import Job
from .base import LockedKey

_TRIPPING = (Category.TRANSIENT, Category.UNAUTHORIZED)
# These say nothing either way about whether the provider is back.
_NEUTRAL = (Category.THROTTLED, Category.TIMEOUT, Category.WORKER_LOST, Category.UNKNOWN_TASK)


def limits_of(stored: str) -> Limits:
    return msgspec.json.decode(stored, type=Limits) if stored else Limits()


def trips_breaker(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.category in _TRIPPING


class LimitKey(LockedKey):
    """
    Enforces the three limits of one task, or of one of its concurrency keys.

    `limits` and `limits_at` say what the limits are. The concurrency limit uses `holders` (the
    running jobs), and the rate limit uses `starts`. The breaker uses `failures` (those in a row),
    `note` and `last_job` (the latest of them), `paused_at` (when it tripped) and `paused_until`
    (its next probe).
    """

    reason = "it waits for a limit or a breaker"
    released_by = tuple(Ending)
    still_holds = Q(state=Job.State.RUNNING)

    def room(self, now: float) -> float:
        row, limits = self.row, limits_of(self.row.limits)
        free = (limits.concurrency or math.inf) - len(row.holders)
        if limits.rate:
            free = min(free, limits.rate - sum(n for until, n in row.starts if until > now))
        if row.paused_at is not None:  # A tripped breaker lets one probe pass at a time.
            free = min(free, int(not row.holders and now >= (row.paused_until or 0)))
        return max(free, 0)

    def lets_pass(self, claim: Claim, now: float) -> bool:
        self._update_limits(claim.limits, as_of=claim.enqueued_at)
        return super().lets_pass(claim, now)

    def take(self, job_id: int, now: float) -> None:
        super().take(job_id, now)
        limits = limits_of(self.row.limits)
        if limits.rate:
            # A job starts a little after it is admitted, so its start counts a little longer.
            # Rounding up keeps the list to a hundred entries.
            step = limits.period / 100
            until = math.ceil((now + limits.period + min(limits.period / 10, 1)) / step) * step
            starts = {end: n for end, n in self.row.starts if end > now}
            starts[until] = starts.get(until, 0) + 1
            self.row.starts = [[end, n] for end, n in starts.items()]

    def release(self, outcome: Outcome, now: float) -> None:
        if outcome.id in self.row.holders:
            self.drop_holder(outcome.id)
            if outcome.limits is not None:
                self._update_limits(outcome.limits, as_of=now)
            self._update_breaker(outcome, now)

    def opens_at(self, now: float) -> float:
        times = [self.row.paused_until, *(until for until, _ in self.row.starts)]
        return float(min((time for time in times if time and time > now), default=math.inf))

    def backlog(self) -> tuple[str, str]:
        return "limit_digest", self.digest

    def _update_limits(self, limits: str, as_of: float) -> None:
        """Keep the newest limits. Jobs and outcomes bring them, as the gate runs no task's code."""
        if as_of >= self.row.limits_at and limits != self.row.limits:
            self.row.limits, self.row.limits_at = limits, as_of
            if not limits_of(limits).breaker:
                self.resume()

    def _update_breaker(self, outcome: Outcome, now: float) -> None:
        row, failure = self.row, outcome.failure
        if not (breaker := limits_of(row.limits).breaker):
            return
        has_run = outcome.ending in (Ending.SUCCEED, Ending.SKIP, Ending.DIE, Ending.RETRY)
        if failure and trips_breaker(outcome):
            row.failures, row.note, row.last_job = row.failures + 1, failure.reason, outcome.id
            if row.failures >= breaker and row.paused_at is None:
                row.paused_at = now
        elif has_run and not (failure and failure.category in _NEUTRAL):
            self.resume()
        if row.paused_at is not None:
            # Probe soon after a short failure, and once a minute in a long outage.
            row.paused_until = now + min(max(1.0, (now - row.paused_at) / 4), 60.0)
