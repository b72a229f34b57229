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
    """People's pauses, and tripped breakers, whose `paused_until` is only their next probe."""
    lasting = Q(paused_until=None) | Q(paused_until__gt=db.now()) | Q(kind=Key.Kind.LIMIT)
    return Key.objects.filter(lasting, paused_at__isnull=False)


def pause(kind: Key.Kind, names: Collection[str], until: float | None, note: str) -> None:
    """In the caller's transaction. Pausing again changes the end and the note."""
    digests = {keys.flow_digest(kind, name, ""): name for name in names}
    locking.create_missing((digest, name, kind) for digest, name in digests.items())
    with locking.lock(digests) as found:
        now = db.now()
        for key in found:
            if key.room(now):
                key.row.paused_at = now
            key.row.paused_until, key.row.note = until, note
        waking.wake(found, now)


def resume(digests: Collection[str]) -> bool:
    """In the caller's transaction. It resets a tripped breaker too. False if none was paused."""
    with locking.lock(digests) as found:
        was_paused = in_force().filter(digest__in=digests).exists()
        for key in found:
            key.resume()
        waking.wake(found, db.now())
    return was_paused


def names_sql(kind: Key.Kind) -> str:
    """A subquery of the queues, or the tasks, that are paused now."""
    return f"(SELECT task FROM {KEY} WHERE kind = '{kind}' AND {in_force_sql()})"


def applies(task: str, queue: str) -> bool:
    statement = f"""SELECT %(task)s IN {names_sql(Key.Kind.TASK_PAUSE)}
        OR %(queue)s IN {names_sql(Key.Kind.QUEUE_PAUSE)}"""
    return bool(db.query(statement, {"task": task, "queue": queue})[0][0])
