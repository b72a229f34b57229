"""Queueing the jobs that are blocked on a key, when the key has room."""

import math
from collections.abc import Collection, Sequence

from django.db.models import QuerySet

from ...core.timings import timings
from ...models import Job, Key
from .. import db, transitions, wakeups
from ..db import JOB, KEY, Prepare
from ..sets import id_set
from . import locking
from .rules import BY_KIND, LockedKey, ordering

# The most jobs that are woken for one key at a time. Maintenance wakes the rest.
_WAKE_LIMIT = 1000
_CHECK_BATCH = 500
_SOON = 0.25


def wake(keys: Sequence[LockedKey], now: float) -> int:
    """Queue the jobs for which these keys have room, and set each key's next check. Count them."""
    if not keys:
        return 0
    waited_for = _with_blocked_jobs(keys)
    ordering.lock_turns(key for key in keys if key.row.id in waited_for)
    ids: list[int] = []
    for key in keys:
        if key.row.id in waited_for:
            ids += _choose_jobs(key, now)
        else:
            key.row.check_at = None
    if ids:
        wakeups.send_on_commit()
    return len(transitions.apply_to_ids(transitions.UNBLOCK, ids))


def _with_blocked_jobs(keys: Sequence[LockedKey]) -> set[int]:
    # EXISTS would let the planner read every blocked job.
    found = db.query(
        f"""SELECT v.id FROM {db.dialect().rows(id="bigint")} WHERE (
                SELECT id FROM {JOB} WHERE state = 'blocked' AND blocked_on = v.id
                ORDER BY priority DESC, id LIMIT 1
            ) IS NOT NULL""",
        rows=[{"id": key.row.id} for key in keys],
        prepare=Prepare.IF_DEDICATED,
    )
    return {pk for (pk,) in found}


def _choose_jobs(key: LockedKey, now: float) -> list[int]:
    """Lock and return the jobs to wake for one key, and set when maintenance checks it next."""
    # A claim or a caller may have locked one of these jobs. The next check wakes that one.
    chosen, room = key.lock_jobs_to_wake(now, _WAKE_LIMIT)
    check_at = min(key.opens_at(now), now + timings().key_check)
    if len(chosen) < room:
        check_at = min(check_at, now if len(chosen) == _WAKE_LIMIT else now + _SOON)
    # A check is never put off, because only a check drops a holder that has gone.
    key.row.check_at = check_at if key.row.check_at is None else min(check_at, key.row.check_at)
    return chosen


def next_check_sql() -> str:
    """Return a query for the seconds until a key is due to be checked, or null."""
    sql = db.dialect()
    return f"SELECT min(check_at) - {sql.epoch(sql.now)} FROM {KEY} WHERE check_at IS NOT NULL"


def _seconds_to_next_check() -> float:
    seconds = db.query(next_check_sql())[0][0]
    return math.inf if seconds is None else float(seconds)


def any_due() -> bool:
    """Return whether a key is due for a check, or is letting its backlog return after an outage."""
    return _seconds_to_next_check() <= 0 or recovering().exists()


def recovering() -> QuerySet[Key]:
    """Return the breakers whose outage has ended, and whose backlog is still returning."""
    return Key.objects.filter(check_at__isnull=False, paused_at=None, paused_until__gt=db.now())


def check_due() -> tuple[int, float]:
    """Check a batch of due keys. Return how many jobs woke, and the seconds to the next check."""
    if (seconds := _seconds_to_next_check()) > 0:
        return 0, seconds
    with db.transaction():
        due = Key.objects.filter(check_at__lte=db.now()).order_by("check_at")
        digests = set(due.values_list("digest", flat=True)[:_CHECK_BATCH])
        with locking.lock(digests) as (keys, now):
            _drop_stale_holders(keys)
            for key in keys:
                key.row.check_at = None
            woken = wake(keys, now)
    return woken, max(0.0, _seconds_to_next_check())


def check_soon(job_ids: Collection[int] | None = None) -> None:
    """Make these jobs' ordering keys due for a check, or else every key with blocked jobs."""
    keys = Key.objects.filter(check_at__isnull=False)
    if job_ids is not None:
        jobs = Job.objects.filter(pk__in=id_set(job_ids), order_digest__gt="")
        # Keys with no blocked jobs count too, or the next job would find the turn still taken.
        keys = Key.objects.filter(digest__in=jobs.values("order_digest"))
    locked = list(keys.order_by("id").select_for_update().values_list("pk", flat=True))
    keys.filter(pk__in=locked).update(check_at=0)


def _drop_stale_holders(keys: Sequence[LockedKey]) -> None:
    """Drop the holders that have been deleted, or whose dead letters have been closed."""
    for kind in BY_KIND.values():
        if held := [key.row for key in kind.among(keys) if key.row.holders]:
            holders = id_set(job_id for row in held for job_id in row.holders)
            jobs = Job.objects.filter(kind.still_holds, pk__in=holders)
            holding = set(jobs.values_list("pk", flat=True))
            for row in held:
                row.holders = [job_id for job_id in row.holders if job_id in holding]
