"""Pausing a queue or a task. A pause is a key that lets nothing through."""

from collections.abc import Collection

from django.db.models import Q, QuerySet

from ..models import Key
from ..policy import keys
from . import db
from .gate import rows, rules, waking


def in_force() -> QuerySet[Key]:
    """People's pauses, and tripped breakers, whose `paused_until` is only their next probe."""
    lasting = Q(paused_until=None) | Q(paused_until__gt=db.now()) | Q(kind=Key.Kind.LIMIT)
    return Key.objects.filter(lasting, paused_at__isnull=False)


def pause(kind: Key.Kind, names: Collection[str], until: float | None, note: str) -> None:
    """In the caller's transaction. Pausing again changes the end and the note."""
    digests = {keys.flow_digest(kind, name, ""): name for name in names}
    rows.create((digest, name, kind) for digest, name in digests.items())
    with rows.locked(digests) as found:
        now = db.now()
        for key in found:
            since = now if rules.room(key, now) else key.paused_at
            key.paused_at, key.paused_until, key.note = since, until, note
        waking.wake(found, now)


def resume(digests: Collection[str]) -> bool:
    """In the caller's transaction. It resets a tripped breaker too. False if none was paused."""
    with rows.locked(digests) as found:
        was_paused = in_force().filter(digest__in=digests).exists()
        for key in found:
            key.paused_at, key.paused_until, key.note, key.failures = None, None, "", 0
        waking.wake(found, db.now())
    return was_paused


def names_sql(kind: Key.Kind) -> str:
    """A subquery of the queues, or the tasks, that are paused now."""
    return f"(SELECT task {rows.paused_now(kind)})"


def applies(task: str, queue: str) -> bool:
    statement = f"""SELECT %(task)s IN {names_sql(Key.Kind.TASK_PAUSE)}
        OR %(queue)s IN {names_sql(Key.Kind.QUEUE_PAUSE)}"""
    return bool(db.query(statement, {"task": task, "queue": queue})[0][0])
