"""Pausing a queue, a task or a service. A pause is a key that lets nothing through."""

from collections.abc import Collection

from django.db.models import Max, Q, QuerySet

from ..core.timings import timings
from ..models import Job, Key
from ..models.job import UNFINISHED_STATES
from ..models.key import BREAKERS
from . import db
from .db import KEY
from .gate import locking, waking
from .gate.rules import BreakerKey
from .gate.rules.pause import in_force_sql
from .sets import id_set

_BATCH = 500


def in_force() -> QuerySet[Key]:
    """Return the pauses in force and the tripped breakers, which never end by time alone."""
    lasting = Q(paused_until=None) | Q(paused_until__gt=db.now()) | Q(kind__in=BREAKERS)
    return Key.objects.filter(lasting, paused_at__isnull=False)


def tripped() -> QuerySet[Key]:
    return Key.objects.filter(kind__in=BREAKERS, paused_at__isnull=False)


def pause(kind: Key.Kind, names: Collection[str], until: float | None, note: str) -> None:
    """Pause by name, in the caller's transaction. A repeat changes the end and note."""
    with locking.lock(needed={locking.named(kind, name): [] for name in names}) as (found, now):
        for key in found:
            if key.room(now):
                key.row.paused_at = now
            key.row.paused_until, key.row.note = until, note
        waking.wake(found, now)


def resume(digests: Collection[str]) -> bool:
    """End pauses or reset breakers, in the caller's transaction. Return whether there was one."""
    with locking.lock(digests) as (found, now):
        was_paused = in_force().filter(digest__in=digests).exists()
        for key in found:
            key.resume()
        waking.wake(found, now)
    return was_paused


def concurrency_keys(some: Collection[Key]) -> dict[int, str]:
    """
    Return the concurrency key of each of these breakers as people may see it, by the breaker's id.

    Only jobs store it. It is read from the one that failed last, or else from those that wait.
    """
    if not (breakers := [key for key in some if key.kind == Key.Kind.LIMIT]):
        return {}
    failed = Job.objects.filter(pk__in=id_set(key.last_job for key in breakers if key.last_job))
    by_digest = dict(failed.values_list("limit_digest", "concurrency_key"))
    found = {key.pk: by_digest.get(key.digest, "") for key in breakers}
    unnamed = id_set(pk for pk, label in found.items() if not label)
    blocked = Job.objects.filter(state=Job.State.BLOCKED, blocked_on__in=unnamed)
    return found | dict(blocked.values_list("blocked_on").annotate(Max("concurrency_key")))


def end_idle_breakers() -> int:
    """
    End a batch of the tripped breakers that have no job left to probe with. Return how many.

    They keep their count of failures. If the outage goes on, the next failure trips one again and
    costs no attempt.
    """
    long_ago = db.now() - timings().breaker_idle
    quiet = tripped().filter(kind=Key.Kind.LIMIT, paused_until__lt=long_ago, check_at=None)
    if not (idle := set(quiet.values_list("digest", flat=True))):
        return 0
    for state in UNFINISHED_STATES:
        jobs = Job.objects.filter(state=state, limit_digest__in=quiet.values("digest"))
        idle -= set(jobs.values_list("limit_digest", flat=True).distinct())
    if not idle:
        return 0
    with db.transaction(), locking.lock(sorted(idle)[:_BATCH]) as (found, _now):
        # A job may have arrived since.
        unused = [key.row for key in found if not key.row.holders and key.row.check_at is None]
        for row in unused:
            row.paused_at = row.paused_until = None
    return len(unused)


def end_idle_outages() -> int:
    """End the outages that hold no job and have long seen no failure. Return how many."""
    outages = tripped().filter(check_at=None).exclude(kind=Key.Kind.LIMIT)
    if not (digests := list(outages.values_list("digest", flat=True)[:_BATCH])):
        return 0
    with db.transaction(), locking.lock(digests) as (found, now):
        idle = [
            key
            for key in BreakerKey.among(found)
            if key.row.check_at is None and key.state.failed_at < now - timings().outage_idle
        ]
        for key in idle:
            key.resume()
    return len(idle)


def names_sql(kind: Key.Kind) -> str:
    """Return a subquery for the names of the paused queues, or of the paused tasks."""
    return f"(SELECT task FROM {KEY} WHERE kind = '{kind}' AND {in_force_sql()})"


def applies(task: str, queue: str) -> bool:
    """Return whether the task or the queue is paused."""
    statement = f"""SELECT %(task)s IN {names_sql(Key.Kind.TASK_PAUSE)}
        OR %(queue)s IN {names_sql(Key.Kind.QUEUE_PAUSE)}"""
    return bool(db.query(statement, {"task": task, "queue": queue})[0][0])
