"""What the end of an attempt does to the job's keys."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from django.db.models import Q

from ...core.records import Ending, Outcome, Symptom, limits_of
from ...models import Job, Key
from ...models.job import OWN_SOURCE
from .. import db
from ..sets import id_set
from ..transitions import Moved
from . import locking, waking
from .locking import KeyName, named
from .rules import (
    BY_KIND,
    BreakerKey,
    IdempotencyKey,
    KeyRow,
    LockedKey,
    OrderingKey,
    OutageKey,
    ServiceOutageKey,
    breaker_of,
)

Kind = Key.Kind
# Each outcome with the digests of the keys that it concerns.
_Endings = list[tuple[Outcome, list[str]]]


def release(recorded: Sequence[Outcome], jobs: Mapping[int, Moved]) -> None:
    """Release the keys that these endings free, and wake the jobs that are blocked on them."""
    new = [name for o in recorded if o.failure for name in _breakers_needed(o, jobs[o.id])]
    failing = {task for _, task, kind in new if kind == Kind.OUTAGE}
    endings = []
    for outcome in recorded:
        job = jobs[outcome.id]
        is_failing = job.is_failing or job.task in failing
        if is_failing or job.key_digest or job.order_digest or job.limits:
            shared = _shared_digests(job.task if is_failing else "", job.limits)
            endings.append((outcome, [*_own_digests(outcome, job), *shared]))
    _release(endings, new)


def release_in_handler(outcome: Outcome, job: Moved) -> None:
    """
    Do what `release` does for a success that commits with its handler's writes.

    Many jobs write to the keys of outages and services, which would break a transaction under
    REPEATABLE READ. So those follow the commit. If that is lost, maintenance drops the holder.
    """
    _release([(outcome, [*_own_digests(outcome, job)])])
    if shared := [*_shared_digests(job.task if job.is_failing else "", job.limits)]:
        db.after_commit(partial(_release, [(outcome, shared)]))


def hold_during_outages(outcomes: Sequence[Outcome]) -> None:
    """Turn the failures that a tripped breaker spares into holds, which do not count."""
    if not any(o.symptom is Symptom.DOWN or (o.limits and o.failure) for o in outcomes):
        return
    found = Job.objects.filter(pk__in=id_set(outcome.id for outcome in outcomes))
    rows = found.annotate(is_own=Q(source=OWN_SOURCE))
    columns = "id", "task", "limit_digest", "limits", "is_own"
    jobs: dict[int, Any] = {job.id: job for job in rows.values_list(*columns, named=True)}
    endings, copies = [], {}
    for outcome in outcomes:
        if job := jobs.get(outcome.id):
            endings.append((outcome, [job.limit_digest, *_shared_digests(job.task, job.limits)]))
            for digest, name, kind in _breakers_needed(outcome, job) if outcome.failure else ():
                copies[digest] = BY_KIND[kind](digest, name, KeyRow(0))
    # The keys are not locked, because jobs are locked first. So the batch is tried out on copies,
    # and a stale count costs only one attempt.
    stored = Key.objects.filter(digest__in={d for _, digests in endings for d in digests})
    copies |= {key.digest: breaker_of(key) for key in stored}
    now = db.now()
    for outcome, digests in endings:
        own = BreakerKey.among(copies[digest] for digest in digests if digest in copies)
        if any(key.spares(outcome, now) for key in own):
            outcome.ending, outcome.delay = Ending.HOLD, 0.0
            outcome.reason = outcome.failure.reason if outcome.failure else ""
        _end_attempt(own, outcome, now)


def _own_digests(outcome: Outcome, job: Moved) -> Iterator[str]:
    if job.key_digest and outcome.ending in IdempotencyKey.released_by:
        yield job.key_digest
    if job.order_digest and OrderingKey.is_released(job.order_digest, outcome.ending):
        yield job.order_digest
    if job.limit_digest:
        yield job.limit_digest


def _shared_digests(task: str, limits: str) -> Iterator[str]:
    """Yield the digests of the services' keys, and then that of the task's outage, if given."""
    for service in limits_of(limits).services:
        yield named(Kind.SERVICE_LIMIT, service)[0]
        yield named(Kind.SERVICE_OUTAGE, service)[0]
    if task:
        yield named(Kind.OUTAGE, task)[0]


def _breakers_needed(outcome: Outcome, job: Moved) -> Iterator[KeyName]:
    """Yield the breakers that a failure may count for, and that no claim creates."""
    yield from (named(Kind.SERVICE_OUTAGE, name) for name in limits_of(job.limits).services)
    # Another system's tasks are left out, because their successes are not recorded.
    is_down = outcome.symptom in (Symptom.DOWN, Symptom.DOUBT)
    if is_down and job.is_own and not limits_of(outcome.limits or "").breaker:
        yield named(Kind.OUTAGE, job.task)


def _release(endings: _Endings, new: Iterable[KeyName] = ()) -> None:
    if not (digests := {digest for _, own in endings for digest in own}):
        return
    with locking.lock(digests, {name: [] for name in new}) as (keys, now):
        by_digest = defaultdict(list)
        for key in keys:
            by_digest[key.digest].append(key)
        for outcome, own in endings:
            _end_attempt([key for digest in own for key in by_digest[digest]], outcome, now)
        waking.wake([key for key in keys if key.row.check_at is not None], now)


def _end_attempt(keys: Sequence[LockedKey], outcome: Outcome, now: float) -> None:
    for key in keys:
        key.release(outcome, now)
    if not outcome.failure:
        return
    services = ServiceOutageKey.among(keys)
    for key in BreakerKey.among(keys):
        if key in services:
            # Nothing tells which of several services has failed.
            counts = len(services) == 1 or key.is_tripped or bool(key.threshold)
        else:
            # A service's outage is not also one of each of its tasks.
            is_explained = isinstance(key, OutageKey) and any(s.is_tripped for s in services)
            counts = key.is_tripped or not is_explained
        if counts:
            key.count_failure(outcome, now)
