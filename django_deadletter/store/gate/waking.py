"""Queueing the jobs that wait for a key, when it has room."""

import math
from collections.abc import Collection, Sequence

from django.db.models import Q

from ...core.timings import timings
from ...models import DeadLetter, Job, Key
from .. import db, transitions, wakeups
from ..db import JOB, KEY
from ..sets import id_set
from . import rows, rules
from .rules import Kind

# The most jobs woken for one key at a time. Maintenance wakes the rest.
_WAKE_LIMIT = 1000
_CHECK_BATCH = 500
_SOON = 0.25


def wake(keys: Sequence[Key], now: float) -> int:
    """For locked keys. It also plans maintenance's next look at each."""
    if not keys:
        return 0
    sql = db.dialect()
    # Not EXISTS, which the planner may turn into a read of every blocked job.
    first = f"""SELECT id FROM {JOB} WHERE state = 'blocked' AND blocked_on = v.id
                ORDER BY priority DESC, id LIMIT 1"""
    statement = f"SELECT v.id FROM {sql.rows(id='bigint')} WHERE ({first}) IS NOT NULL"
    waited_for = {key_id for (key_id,) in db.query(statement, rows=[{"id": k.pk} for k in keys])}
    turns = rows.next_in_order(key for key in keys if key.pk in waited_for)
    ids: list[int] = []
    for key in keys:
        if key.pk not in waited_for:
            key.check_at = None
            continue
        waiting = Job.objects.filter(state=Job.State.BLOCKED, blocked_on=key.pk)
        room = rules.room(key, now)
        if key.kind == Kind.ORDERING:
            waiting = waiting.filter(pk=turns[key.digest])
            room = int(waiting.exists())
        # A breaker probes with a different job each time, in case one of them is the problem.
        order = ["state_changed_at"] if key.paused_at is not None else ["-priority", "id"]
        wanted = int(min(room, _WAKE_LIMIT))
        # A claim or a caller may hold one of these rows. The next look wakes that one.
        free = waiting.order_by(*order).select_for_update(skip_locked=True, no_key=True)
        woken = list(free.values_list("pk", flat=True)[:wanted])
        ids += woken

        look = min(rules.opens_at(key, now), now + timings().key_check)
        if len(woken) < room:
            look = min(look, now if len(woken) == wanted else now + _SOON)
        # Never put off, because only maintenance's look drops a holder that has gone.
        key.check_at = look if key.check_at is None else min(look, key.check_at)
    if ids:
        wakeups.send_on_commit()
    return len(transitions.apply_to_ids(transitions.UNBLOCK, ids))


def next_check_sql() -> str:
    sql = db.dialect()
    return f"SELECT min(check_at) - {sql.epoch(sql.now)} FROM {KEY} WHERE check_at IS NOT NULL"


def _seconds_to_next_check() -> float:
    seconds = db.query(next_check_sql())[0][0]
    return math.inf if seconds is None else float(seconds)


def any_due() -> bool:
    return _seconds_to_next_check() <= 0


def check_due() -> tuple[int, float]:
    """Look at a batch of keys. Returns how many jobs woke, and the seconds until the next look."""
    if (seconds := _seconds_to_next_check()) > 0:
        return 0, seconds
    with db.transaction():
        due = Key.objects.filter(check_at__lte=db.now()).order_by("check_at")
        with rows.locked(set(due.values_list("digest", flat=True)[:_CHECK_BATCH])) as keys:
            _drop_stale_holders(keys)
            for key in keys:
                key.check_at = None
            woken = wake(keys, db.now())
    return woken, max(0.0, _seconds_to_next_check())


def check_soon(job_ids: Collection[int] | None = None) -> None:
    """Make maintenance look at once: at these jobs' ordering keys, or at every key with waiters."""
    keys = Key.objects.filter(check_at__isnull=False)
    if job_ids is not None:
        jobs = Job.objects.filter(pk__in=id_set(job_ids), order_digest__gt="")
        # With no waiters too, or the next job to come would find the turn still taken.
        keys = Key.objects.filter(digest__in=jobs.values("order_digest"))
    keys.filter(
        pk__in=list(keys.order_by("id").select_for_update().values_list("pk", flat=True))
    ).update(check_at=0)


def _drop_stale_holders(keys: Sequence[Key]) -> None:
    """A holder may have been deleted, or its dead letter closed."""
    jobs = Job.objects.filter(pk__in=id_set([job for key in keys for job in key.holders]))
    unfinished = Q(finished_at=None)
    unclosed = Q(dead_letter__state__in=[DeadLetter.State.OPEN, DeadLetter.State.REPLAYING])
    still_holding: dict[str, Q] = {
        Kind.IDEMPOTENCY: unfinished,
        Kind.ORDERING: unfinished | unclosed,
        Kind.LIMIT: Q(state=Job.State.RUNNING),
    }
    for kind, condition in still_holding.items():
        if held := [key for key in keys if key.kind == kind and key.holders]:
            holding = set(jobs.filter(condition).values_list("pk", flat=True))
            for key in held:
                key.holders = [job for job in key.holders if job in holding]
