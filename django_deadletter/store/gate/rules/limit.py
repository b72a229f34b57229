"""The rules of a `concurrency_limit` and a `rate_limit`, for a task and for a service."""

import math

from ....core.conf import Service, config
from ....core.records import Claim, Limits, Outcome, limits_of
from ....errors import Category
from .base import Queued
from .breaker import TRIPPING, BreakerKey
from .outage import end_of_window

_HAS_WINDOW_AND_NO_EXPIRY = """expires_at IS NULL AND NOT is_brokered
    AND limits LIKE '%%"window":%%'"""


class LimitKey(BreakerKey):
    """
    Enforces the limits of one task, or of one of its concurrency keys, and its `breaker` if set.

    `limits` and `limits_at` say what the limits are. The concurrency limit uses `holders` (the
    running jobs), and the rate limit uses `starts`.
    """

    reason = "it waits for a limit or a breaker"

    @property
    def limits(self) -> Limits:
        return limits_of(self.row.limits)

    @property
    def threshold(self) -> int | None:
        return self.limits.breaker

    def room(self, now: float) -> float:
        row, limits = self.row, self.limits
        free = (limits.concurrency or math.inf) - len(row.holders)
        if limits.rate:
            free = min(free, limits.rate - sum(n for until, n in row.starts if until > now))
        return max(free, 0)

    def lets_pass(self, claim: Claim, now: float) -> bool:
        self._update_limits(claim.limits, as_of=claim.enqueued_at)
        return super().lets_pass(claim, now)

    def take(self, claim: Claim, now: float) -> None:
        super().take(claim, now)
        self.add_holder(claim.id)
        if (limits := self.limits).rate:
            # A job starts a little after it is admitted, so its start counts a little longer.
            # Rounding up keeps the list to a hundred entries.
            step = limits.period / 100
            until = math.ceil((now + limits.period + min(limits.period / 10, 1)) / step) * step
            starts = {end: n for end, n in self.row.starts if end > now}
            starts[until] = starts.get(until, 0) + 1
            self.row.starts = [[end, n] for end, n in starts.items()]

    def spares(self, outcome: Outcome, now: float) -> bool:
        # A task that sets `breaker` asks for this whatever its other options say.
        if outcome.own_failure and outcome.own_failure.category in TRIPPING:
            # One that has ended for want of jobs has kept its count.
            return self.is_tripped or self.row.failures >= (self.threshold or math.inf)
        return self._counts(outcome) and super().spares(outcome, now)

    def release(self, outcome: Outcome, now: float) -> None:
        if outcome.id in self.row.holders and outcome.limits is not None:
            self._update_limits(outcome.limits, as_of=now)
        if self.threshold:
            super().release(outcome, now)
        else:
            self.drop_holder(outcome.id)

    def opens_at(self, now: float) -> float:
        ends = (until for until, _ in self.row.starts if until > now)
        return min([super().opens_at(now), *ends])

    def _counts(self, outcome: Outcome) -> bool:
        return bool(self.threshold) and super()._counts(outcome)

    def _update_limits(self, limits: str, as_of: float) -> None:
        """Keep the newest limits. Jobs and outcomes bring them, as the gate runs no task's code."""
        if as_of >= self.row.limits_at and limits != self.row.limits:
            self.row.limits, self.row.limits_at = limits, as_of
            if not self.threshold:
                self.resume()


class ServiceLimitKey(LimitKey):
    """
    Enforces the limits that the settings give a service, and the wait that a 429 asks for.

    That wait uses `paused_at`, `paused_until`, `note` and `failures` (1 until the jobs that were
    blocked before it have been seen to). The service's breaker is another key.
    """

    reason = "it waits for a service's limit"
    is_tripped = False

    @property
    def limits(self) -> Limits:
        service = config().SERVICES.get(self.task, Service())
        return Limits(service.concurrency_limit, *(service.rate_limit or ()))

    def room(self, now: float) -> float:
        return 0 if self._is_throttled(now) else super().room(now)

    def release(self, outcome: Outcome, now: float) -> None:
        self.drop_holder(outcome.id)
        row, failure = self.row, outcome.failure
        if failure and failure.category == Category.THROTTLED and failure.retry_after:
            until = now + min(failure.retry_after, config().OUTAGE_LIMIT)
            row.paused_at = row.paused_at if self._is_throttled(now) else now
            row.failures = 1
            row.paused_until, row.note = max(until, row.paused_until or 0), failure.reason
        elif row.paused_at is not None and row.check_at is None and not self._is_throttled(now):
            self.resume()

    def expiry(self, job: Claim | Queued, now: float) -> float | None:
        return end_of_window(job, job.limits, now) if self._is_throttled(now) else None

    def lock_jobs_to_wake(self, now: float, most: int) -> tuple[list[int], float]:
        if self._is_throttled(now):
            woken = self._lock_expired(most)
            if self.row.failures:
                # Jobs with a window that waited here before the 429 come back to get an expiry.
                earlier = self._lock_blocked(most, _HAS_WINDOW_AND_NO_EXPIRY)
                self.row.failures = int(len(earlier) == most)
                woken += (place.id for place in earlier)
            return woken[:most], len(woken) + (len(woken) >= most)
        if self.row.paused_at is not None:
            # The wait is over. Jobs with an expiry come back to lose it, so their windows stop.
            if timed := self._lock_blocked(most, "expires_at IS NOT NULL", "expires_at"):
                return [place.id for place in timed], len(timed) + 1
            self.resume()
        return super().lock_jobs_to_wake(now, most)

    def _is_throttled(self, now: float) -> bool:
        return now < (self.row.paused_until or 0)

    def _update_limits(self, limits: str, as_of: float) -> None:
        """Ignore a job's limits, which are those of its task."""
