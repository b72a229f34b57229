"""A task's retry policy: whether a failed job has attempts and time left, and how long it waits."""

import math
import random

import msgspec

from ..core import values
from ..core.conf import config
from ..core.records import Claim, Ending, Failure, Outcome, Symptom
from ..errors import Category
from .options import Policy

# A provider's "Retry-After: 0" must not turn the window into a busy loop.
_LEAST_THROTTLE = 1.0
# The categories that an outage shows as.
OF_AN_OUTAGE = (Category.TRANSIENT, Category.TIMEOUT)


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
    window_left = policy.window - claim.window_used - seconds
    outcome = Outcome(claim.id, claim.token, Ending.RETRY, reason=failure.reason, seconds=seconds)
    outcome.failure = failure

    if claim.is_expired:
        outcome.is_expired = True
        return give_up(policy, outcome, "its retry window ended while it was held")
    if failure.category == Category.UNKNOWN_TASK:
        if window_left <= 0:
            return give_up(policy, outcome, "no worker with this task came in the retry window")
        # Soon at first, for a rolling deploy; seldom later, for a task that is gone.
        waited = policy.window - window_left
        outcome.ending, outcome.delay = Ending.DEFER, min(max(1.0, waited / 4), 60.0, window_left)
        return outcome

    budget = count_failure(claim.budget, failure)
    if failure.category not in (*policy.max_attempts, Category.THROTTLED):
        if failure.category == Category.UNAUTHORIZED and policy.max_attempts["transient"] > 1:
            outcome.symptom = Symptom.DENIED
        return give_up(policy, outcome)
    is_repeated = budget.same_in_a_row >= (policy.max_same_error or math.inf)
    if _may_wait(policy, failure, window_left) and not is_repeated:
        outcome.symptom = Symptom.DOWN
    if _is_spent(policy, budget, failure.category):
        return give_up(policy, outcome, "no attempts left")
    if is_repeated:
        return give_up(policy, outcome, f"the same error {budget.same_in_a_row} times in a row")
    try:
        delay = _delay(policy, budget, failure)
    except Exception as error:
        outcome.symptom = None
        return give_up(policy, outcome, f"its backoff function raised {type(error).__name__}")
    if _is_owed(policy, budget, failure, delay):
        window_left = math.inf
    if delay > window_left:
        outcome.symptom = outcome.symptom if policy.retry_window is None else None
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


def _may_wait(policy: Policy, failure: Failure, window_left: float) -> bool:
    """Return whether an outage may put off the end of this job's attempts and default window."""
    if failure.category not in OF_AN_OUTAGE or policy.max_attempts[failure.category] == 1:
        return False
    is_in_window = policy.retry_window is None or window_left > 0
    return is_in_window and (failure.retry_after or 0.0) <= config().OUTAGE_LIMIT


def _is_spent(policy: Policy, budget: Budget, category: str) -> bool:
    """Return whether no attempt is left for a category that is retried."""
    if category not in (limits := policy.max_attempts):
        return False
    # The highest limit also caps the sum, so that mixed failures do not add up their limits.
    counted = sum(n for name, n in budget.failures.items() if name in limits)
    return budget.failures[category] >= limits[category] or counted >= max(limits.values())


def _is_owed(policy: Policy, budget: Budget, failure: Failure, delay: float) -> bool:
    """Return whether a retry is one that the attempts and the backoff ask for, in any window."""
    if not policy.window_fits_attempts:
        return False
    if failure.category in policy.max_attempts:
        asked = failure.retry_after or 0.0
        return asked <= policy.window or asked < delay
    # Throttles use no attempts. They get as many backoffs as other failures would.
    is_early = budget.failures[failure.category] < max(policy.max_attempts.values())
    return is_early and failure.retry_after is None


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
