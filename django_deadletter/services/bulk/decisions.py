"""Store a decision for the workers to carry out, and read how far they have come."""

from collections.abc import Callable, Sized
from typing import Any

from django.db.models import F, QuerySet
from django.db.models.functions import Now

from ...models import AuditEvent, BulkDecision
from ...store import audit, db
from ...store.audit import Actor
from .. import auditing, roles
from ..plans import Plan, Receipt
from ..selection import Selection, pack, unpack
from ..visibility import visible

# The most dead letters that one transaction changes, in a request of the admin or in a worker.
BATCH = 2000
_SHOWN = 10


def is_large(selection: Sized) -> bool:
    return len(selection) > BATCH


def decide(
    action: AuditEvent.Action,
    selection: Selection,
    carry_out: Callable[[], Plan],
    user: roles.User,
    reason: str,
    wait: bool,
    **details: Any,
) -> Receipt:
    """Carry a decision out and audit it. Without `wait`, a large one is left to the workers."""
    if not wait and is_large(selection):
        return store(action, selection, user, reason, details)
    with db.transaction():
        return auditing.receipt_for(action, carry_out(), user, reason, **details)


def store(
    action: AuditEvent.Action,
    selection: Selection,
    user: roles.User,
    reason: str,
    details: dict[str, Any] | None = None,
    choices: dict[str, Any] | None = None,
) -> Receipt:
    """Audit a decision, and leave it to the workers. The caller has checked the permission."""
    details, packed = details or {}, pack(selection)
    with db.transaction():
        event = audit.record_ahead(action, len(selection), Actor.of(user), reason, details)
        event.bulk = BulkDecision.objects.create(
            event=event,
            replay_id=details.get("replay"),
            total=len(selection),
            selection=packed,
            choices=choices or {},
        )
    return Receipt([], [], event)


def unfinished() -> QuerySet[BulkDecision]:
    return BulkDecision.objects.filter(finished_at=None).order_by("pk")


def remaining(decision: BulkDecision, most: int | None = None) -> Selection:
    """Return the dead letters that have not had their turn, in the order of their ids."""
    end = None if most is None else decision.reached + most
    return unpack(decision.selection, slice(decision.reached, end))


def finish(decisions: QuerySet[BulkDecision]) -> None:
    """End decisions where they stand. One that a worker has locked is left to that worker."""
    free = list(decisions.select_for_update(skip_locked=True).values_list("pk", flat=True))
    BulkDecision.objects.filter(pk__in=free).update(finished_at=Now(), selection="", choices={})


def under_way(user: roles.User) -> list[AuditEvent]:
    """Return the audit entries of the first unfinished decisions that this user may see."""
    if not (ids := list(unfinished().values_list("pk", flat=True))):
        return []
    events = AuditEvent.objects.filter(pk__in=ids).exclude(action__in=AuditEvent.IMMEDIATE)
    if not roles.may(user, "view_auditevent"):
        events = events.filter(actor_id=Actor.of(user).id)
    return audit.with_replays(visible(user, events).order_by("pk")[:_SHOWN])


def of_replay(replay_id: int) -> list[AuditEvent]:
    """Return the entries of a replay's preparation and cancellation, unless all is done."""
    short = BulkDecision.objects.filter(replay_id=replay_id, done__lt=F("total"))
    actions = AuditEvent.Action.REPLAY, AuditEvent.Action.CANCEL_REPLAY
    events = AuditEvent.objects.filter(pk__in=short.values("pk"), action__in=actions)
    return audit.with_replays(events.order_by("pk"))
