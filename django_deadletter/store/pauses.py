"""Pausing a queue or a task. A pause is a key that lets nothing through."""

from collections.abc import Collection

from django.db.models import Q, QuerySet

from ..models import Key
from ..policy import keys
from . import db
from .db import KEY
from .gate import locking, waking
from .gate.rules.pause import in_force_sql


def in_force() -> QuerySet[Key]:
    """Return the pauses in force and the tripped breakers, which never end by time alone."""
    lasting = Q(paused_until=None) | Q(paused_until__gt=db.now()) | Q(kind=Key.Kind.LIMIT)
    return Key.objects.filter(lasting, paused_at__isnull=False)


def pause(kind: Key.Kind, names: Collection[str], until: float | None, note: str) -> None:
    """Pause queues or tasks, in the caller's transaction. A repeat changes the end and note."""
    needed = [(keys.flow_digest(kind, name, ""), name, kind.value) for name in names]
    with locking.lock(needed={name: [] for name in needed}) as (found, now):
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


def names_sql(kind: Key.Kind) -> str:
    """Return a subquery for the names of the paused queues, or of the paused tasks."""
    return f"(SELECT task FROM {KEY} WHERE kind = '{kind}' AND {in_force_sql()})"


def applies(task: str, queue: str) -> bool:
    """Return whether the task or the queue is paused."""
    statement = f"""SELECT %(task)s IN {names_sql(Key.Kind.TASK_PAUSE)}
        OR %(queue)s IN {names_sql(Key.Kind.QUEUE_PAUSE)}"""
    return bool(db.query(statement, {"task": task, "queue": queue})[0][0])
