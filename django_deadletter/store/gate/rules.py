"""What each kind of key lets through. Plain arithmetic on a locked row."""

import math

import msgspec

from ...core.records import Ending, Limits, Outcome
from ...errors import Category
from ...models import Key

Kind = Key.Kind

REASONS = {
    Kind.IDEMPOTENCY: "another job holds its key",
    Kind.ORDERING: "an earlier job with its ordering key comes first",
    Kind.LIMIT: "it waits for a limit or a breaker",
    Kind.TASK_PAUSE: "its task is paused",
    Kind.QUEUE_PAUSE: "its queue is paused",
}
_TRIPPING = (Category.TRANSIENT, Category.UNAUTHORIZED)
# These say nothing either way about whether the provider is back.
_NEUTRAL = (Category.THROTTLED, Category.TIMEOUT, Category.WORKER_LOST, Category.UNKNOWN_TASK)


def limits_of(stored: str) -> Limits:
    return msgspec.json.decode(stored, type=Limits) if stored else Limits()


def adopt(key: Key, limits: str, as_of: float) -> None:
    """The supervisor runs no task's code, so limits reach it with new jobs and with outcomes."""
    if as_of >= key.limits_at and limits != key.limits:
        key.limits, key.limits_at = limits, as_of
        if not limits_of(limits).breaker:
            _resume(key)


def room(key: Key, now: float) -> float:
    """How many more jobs it would let through now."""
    if key.kind in (Kind.TASK_PAUSE, Kind.QUEUE_PAUSE):
        return 0 if key.paused_at is not None and now < (key.paused_until or math.inf) else math.inf
    if key.kind != Kind.LIMIT:
        return math.inf if key.succeeded_by else 1 - len(key.holders)
    limits = limits_of(key.limits)
    free = (limits.concurrency or math.inf) - len(key.holders)
    if limits.rate:
        free = min(free, limits.rate - sum(n for until, n in key.starts if until > now))
    if key.paused_at is not None:  # One probe at a time.
        free = min(free, int(not key.holders and now >= (key.paused_until or 0)))
    return max(free, 0)


def take(key: Key, job_id: int, now: float) -> None:
    if key.kind in (Kind.TASK_PAUSE, Kind.QUEUE_PAUSE):
        return
    if job_id not in key.holders:
        key.holders = [*key.holders, job_id]
    if key.kind == Kind.ORDERING:
        key.last_job = max(key.last_job or 0, job_id)
    limits = limits_of(key.limits)
    if limits.rate:
        # A job starts a little after it is admitted, so its start counts a little longer. Rounding
        # up keeps the list to a hundred entries.
        step = limits.period / 100
        until = math.ceil((now + limits.period + min(limits.period / 10, 1)) / step) * step
        starts = {end: n for end, n in key.starts if end > now}
        key.starts = [[end, n] for end, n in (starts | {until: starts.get(until, 0) + 1}).items()]


def opens_at(key: Key, now: float) -> float:
    """The next time at which its room grows with no job ending."""
    times = [key.paused_until, *(until for until, _ in key.starts)]
    return float(min((time for time in times if time and time > now), default=math.inf))


def trips(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.category in _TRIPPING


def count_for_breaker(key: Key, outcome: Outcome, now: float) -> None:
    if not (breaker := limits_of(key.limits).breaker):
        return
    if outcome.failure and trips(outcome):
        key.failures, key.note = key.failures + 1, outcome.failure.reason
        if key.failures >= breaker and key.paused_at is None:
            key.paused_at = now
    elif outcome.ending in (Ending.SUCCEED, Ending.SKIP, Ending.DIE, Ending.RETRY) and not (
        outcome.failure and outcome.failure.category in _NEUTRAL
    ):
        _resume(key)
    if key.paused_at is not None:
        # Soon after a blip, and once a minute in a long outage.
        key.paused_until = now + min(max(1.0, (now - key.paused_at) / 4), 60.0)


def _resume(key: Key) -> None:
    key.failures, key.paused_at, key.paused_until, key.note = 0, None, None, ""
