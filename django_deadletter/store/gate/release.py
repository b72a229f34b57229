"""What the end of an attempt does to the job's keys."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ...core.records import Ending, Outcome
from ...models import Job, Key
from ..transitions import Moved
from . import locking, waking
from .rules import IdempotencyKey, LimitKey, OrderingKey
from .rules.limit import limits_of, trips_breaker


def release(recorded: Sequence[Outcome], jobs: Mapping[int, Moved]) -> None:
    """Release the keys that these endings free, and wake the jobs that are blocked on them."""
    by_digest: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in recorded:
        job = jobs[outcome.id]
        if job.key_digest and outcome.ending in IdempotencyKey.released_by:
            by_digest[job.key_digest].append(outcome)
        if job.order_digest and outcome.ending in OrderingKey.released_by:
            by_digest[job.order_digest].append(outcome)
        if job.limit_digest and outcome.ending in LimitKey.released_by:
            by_digest[job.limit_digest].append(outcome)
    if not by_digest:
        return
    with locking.lock(by_digest) as (keys, now):
        for key in keys:
            for outcome in by_digest[key.digest]:
                key.release(outcome, now)
        waking.wake([key for key in keys if key.row.check_at is not None], now)


def hand_back_behind_breakers(outcomes: Sequence[Outcome]) -> None:
    """Turn failures behind a tripped breaker, a probe's too, into hand-backs that do not count."""
    failed = [
        (outcome, breaker)
        for outcome in outcomes
        if outcome.limits and trips_breaker(outcome)
        if (breaker := limits_of(outcome.limits).breaker)
    ]
    if not failed:
        return
    jobs = Job.objects.filter(pk__in=[outcome.id for outcome, _ in failed])
    digests = dict(jobs.values_list("pk", "limit_digest"))
    # The keys are not locked, because jobs are locked first. A stale count costs only one attempt.
    keys = Key.objects.filter(digest__in=set(digests.values()))
    failures = dict(keys.values_list("digest", "failures"))
    for outcome, breaker in failed:
        if (digest := digests.get(outcome.id, "")) in failures:
            if failures[digest] >= breaker:
                outcome.ending, outcome.delay = Ending.HAND_BACK, 0.0
            failures[digest] += 1
