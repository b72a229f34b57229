"""The rules of each kind of key, as a class that wraps a locked `Key` row."""

from ....models import Key
from .base import KeyRow, LockedKey
from .idempotency import IdempotencyKey
from .limit import LimitKey, limits_of
from .ordering import OrderingKey
from .pause import QueuePauseKey, TaskPauseKey

BY_KIND: dict[str, type[LockedKey]] = {
    Key.Kind.IDEMPOTENCY: IdempotencyKey,
    Key.Kind.ORDERING: OrderingKey,
    Key.Kind.LIMIT: LimitKey,
    Key.Kind.TASK_PAUSE: TaskPauseKey,
    Key.Kind.QUEUE_PAUSE: QueuePauseKey,
}

__all__ = [
    "BY_KIND",
    "IdempotencyKey",
    "KeyRow",
    "LimitKey",
    "LockedKey",
    "OrderingKey",
    "limits_of",
]
