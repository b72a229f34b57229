"""A task's retry policy: whether a failed job has attempts and time left, and how long it waits."""

import random

import msgspec

from ..core import values
from ..core.records import Claim, Ending, Failure, Outcome
from ..errors import Category
from .options import Policy

# A provider's "Retry-After: 0" must not turn the window into a busy loop.
_LEAST_THROTTLE = 1.0


class Budget(msgspec.Struct):
    """What a job has spent since it was enqueued or last replayed."""

    failures: dict[str, int] = {}
    fingerprint: str = ""
    same_in_a_row: int = 0

    def dump(self) -> str:
        return msgspec.json.encode(self).decode()


def apply_policy(
    policy: Policy, claim: Claim, failure: Failure, seconds: float, ago: float = 0.0
) -> Outcome:
    """Return the outcome of an attempt that failed `seconds` after its claim, `ago` seconds ago."""
    window_left = policy.retry_window - claim.window_used - seconds
    outcome = Outcome(claim.id, claim.token, Ending.RETRY, reason=failure.reason, seconds=seconds)
    outcome.failure = failure

    if failure.category == Category.UNKNOWN_TASK:
        if window_left <= 0:
            return give_up(policy, outcome, "no worker with this task came in the retry window")
        # Soon at first, for a rolling deploy; seldom later, for a task that is gone.
        waited = policy.retry_window - window_left
        outcome.ending, outcome.delay = Ending.DEFER, min(max(1.0, waited / 4), 60.0, window_left)
        return outcome

    budget = count_failure(claim.budget, failure)
    if failure.category not in (*policy.max_attempts, Category.THROTTLED):
        return give_up(policy, outcome)
    if why := _why_spent(policy, budget, failure.category):
        return give_up(policy, outcome, why)
    try:
        delay = _delay(policy, budget, failure)
    except Exception as error:
        return give_up(policy, outcome, f"its backoff function raised {type(error).__name__}")
    if delay > window_left:
        return give_up(policy, outcome, "a retry would come after the retry window")
    jitter = min(random.uniform(0, policy.jitter), window_left - delay)
    outcome.delay = max(0.0, delay + jitter - ago)
    outcome.budget = budget.dump()
    return outcome


def count_failure(stored: str, failure: Failure) -> Budget:
    """Return the stored budget with one more failure."""
    budget = msgspec.json.decode(stored, type=Budget) if stored else Budget()
    budget.failures[failure.category] = budget.failures.get(failure.category, 0) + 1
    same = budget.fingerprint == failure.fingerprint
    budget.same_in_a_row = budget.same_in_a_row + 1 if same else 1
    budget.fingerprint = failure.fingerprint
    return budget


def spent(stored: str) -> int:
    """Return how many failed attempts a stored budget has counted."""
    return sum(msgspec.json.decode(stored, type=Budget).failures.values()) if stored else 0


def _why_spent(policy: Policy, budget: Budget, category: str) -> str:
    """Return why no retry is left for a category that is retried, or "" if one is."""
    limits = policy.max_attempts
    if category in limits:
        # The highest limit also caps the sum, so that mixed failures do not add up their limits.
        counted = sum(n for name, n in budget.failures.items() if name in limits)
        if budget.failures[category] >= limits[category] or counted >= max(limits.values()):
            return "no attempts left"
    if policy.max_same_error and budget.same_in_a_row >= policy.max_same_error:
        return f"the same error {budget.same_in_a_row} times in a row"
    return ""


def _delay(policy: Policy, budget: Budget, failure: Failure) -> float:
    throttled = failure.category == Category.THROTTLED
    if throttled and failure.retry_after is not None:
        return max(failure.retry_after, _LEAST_THROTTLE)
    # Throttles and other errors are counted apart, so neither lengthens the other's backoff.
    failures = sum(n for name, n in budget.failures.items() if (name == "throttled") == throttled)
    return max(values.seconds(policy.backoff(failures)), failure.retry_after or 0.0)


def give_up(policy: Policy, outcome: Outcome, why: str = "") -> Outcome:
    """Make the outcome final: a dead letter, or a skip for a best-effort task."""
    outcome.ending = Ending.SKIP if policy.best_effort else Ending.DIE
    outcome.owner = policy.owner
    if why:
        outcome.reason += f" ({why})"
    return outcome
