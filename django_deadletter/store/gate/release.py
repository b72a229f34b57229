"""What the end of an attempt does to the job's keys."""

from collections.abc import Mapping, Sequence

from ...core.records import Ending, Outcome
from ...models import Job, Key
from .. import db, key_uses
from ..transitions import Moved
from . import rows, rules, waking
from .rules import Kind

_FOR_GOOD = (Ending.SUCCEED, Ending.SKIP, Ending.DUPLICATE, Ending.CANCEL, Ending.CANCEL_UNSTARTED)
# The endings that free each kind. A dead job stops its ordering key until a person acts.
_FREED_BY = {
    Kind.IDEMPOTENCY: (*_FOR_GOOD, Ending.DIE),
    Kind.ORDERING: _FOR_GOOD,
    Kind.LIMIT: tuple(Ending),
}


def release(recorded: Sequence[Outcome], jobs: Mapping[int, Moved]) -> None:
    """Free the keys that these endings free, and wake the jobs behind them."""
    freed: dict[str, list[Outcome]] = {}
    for outcome in recorded:
        job = jobs[outcome.id]
        if not (job.key_digest or job.order_digest or job.limit_digest):
            continue
        digests = job.key_digest, job.order_digest, job.limit_digest
        for endings, digest in zip(_FREED_BY.values(), digests, strict=True):
            if digest and outcome.ending in endings:
                freed.setdefault(digest, []).append(outcome)
    if not freed:
        return
    with rows.locked(freed) as keys:
        now, uses = db.now(), {}
        for key in keys:
            for outcome in freed[key.digest]:
                if key.kind == Kind.IDEMPOTENCY and outcome.ending is Ending.DIE:
                    key.failures += 1
                if outcome.id in key.holders:
                    _free(key, outcome, now)
                    if key.kind == Kind.IDEMPOTENCY and outcome.key_use:
                        uses[key.pk] = outcome.key_use
        key_uses.write(uses)
        waking.wake([key for key in keys if key.check_at is not None], now)


def _free(key: Key, outcome: Outcome, now: float) -> None:
    key.holders = [holder for holder in key.holders if holder != outcome.id]
    if key.kind == Kind.IDEMPOTENCY and outcome.ending is Ending.SUCCEED:
        key.succeeded_by = outcome.id
    if key.kind == Kind.LIMIT:
        if outcome.limits is not None:
            rules.adopt(key, outcome.limits, now)
        rules.count_for_breaker(key, outcome, now)


def spare_while_broken(outcomes: Sequence[Outcome]) -> None:
    """Turn failures behind a tripped breaker, a probe's too, into uncharged hand-backs."""
    failed = [
        o for o in outcomes if o.limits and rules.trips(o) and rules.limits_of(o.limits).breaker
    ]
    if not failed:
        return
    jobs = Job.objects.filter(pk__in=[outcome.id for outcome in failed])
    digests = dict(jobs.values_list("pk", "limit_digest"))
    # Unlocked, because the jobs' rows come first. A stale count only charges one attempt more.
    keys = Key.objects.filter(digest__in=set(digests.values()))
    failures = dict(keys.values_list("digest", "failures"))
    for outcome in failed:
        if (digest := digests.get(outcome.id, "")) in failures:
            if failures[digest] >= (rules.limits_of(outcome.limits or "").breaker or 0):
                outcome.ending, outcome.delay = Ending.HAND_BACK, 0.0
            failures[digest] += 1
