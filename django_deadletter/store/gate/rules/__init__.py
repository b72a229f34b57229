"""The rules of each kind of key, as a class that wraps a locked `Key` row."""

from ....models import Key
from .base import KeyRow, LockedKey, Queued
from .breaker import BreakerKey
from .idempotency import IdempotencyKey
from .limit import LimitKey, ServiceLimitKey
from .ordering import OrderingKey
from .outage import OutageKey, ServiceOutageKey
from .pause import QueuePauseKey, ServicePauseKey, TaskPauseKey

BY_KIND: dict[str, type[LockedKey]] = {
    Key.Kind.IDEMPOTENCY: IdempotencyKey,
    Key.Kind.ORDERING: OrderingKey,
    Key.Kind.LIMIT: LimitKey,
    Key.Kind.OUTAGE: OutageKey,
    Key.Kind.TASK_PAUSE: TaskPauseKey,
    Key.Kind.QUEUE_PAUSE: QueuePauseKey,
    Key.Kind.SERVICE_PAUSE: ServicePauseKey,
    Key.Kind.SERVICE_LIMIT: ServiceLimitKey,
    Key.Kind.SERVICE_OUTAGE: ServiceOutageKey,
}


def breaker_of(key: Key) -> BreakerKey:
    """Return the rules of a limit or an outage for a row that is not locked. Nothing is saved."""
    columns = {name: getattr(key, name) for name in KeyRow.__struct_fields__ if name != "new_use"}
    rules = BY_KIND[key.kind](key.digest, key.task, KeyRow(**columns))
    assert isinstance(rules, BreakerKey)
    return rules


__all__ = [
    "BY_KIND",
    "BreakerKey",
    "IdempotencyKey",
    "KeyRow",
    "LimitKey",
    "LockedKey",
    "OrderingKey",
    "OutageKey",
    "Queued",
    "ServiceOutageKey",
    "breaker_of",
]
