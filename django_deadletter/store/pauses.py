"""Pausing a queue or a task. A pause is a key that lets nothing through."""

from django.db.models import Q, QuerySet

from ..models import Key
from ..policy import keys
from . import db
from .gate import rows, waking


def in_force() -> QuerySet[Key]:
    """People's pauses, and tripped breakers, whose `paused_until` is only their next probe."""
    lasting = Q(paused_until=None) | Q(paused_until__gt=db.now()) | Q(kind=Key.Kind.LIMIT)
    return Key.objects.filter(lasting, paused_at__isnull=False)


def pause(kind: Key.Kind, name: str, until: float | None, note: str) -> None:
    """In the caller's transaction. Pausing again changes the end and the note."""
    digest = keys.flow_digest(kind, name, "")
    rows.create([(digest, name, kind)])
    already = in_force().filter(digest=digest).exists()
    with rows.locked([digest]) as (key,):
        now = db.now()
        key.paused_at, key.paused_until, key.note = key.paused_at if already else now, until, note
        waking.wake([key], now)


def resume(digest: str) -> bool:
    """In the caller's transaction. It resets a tripped breaker too. False if it was not paused."""
    with rows.locked([digest]) as found:
        was_paused = in_force().filter(digest=digest).exists()
        for key in found:
            key.paused_at, key.paused_until, key.note, key.failures = None, None, "", 0
        waking.wake(found, db.now())
    return was_paused
