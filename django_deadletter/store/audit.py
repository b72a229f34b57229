"""Writing the audit log, and asking it who did something."""

from collections.abc import Collection
from typing import Any

from ..models import AuditEvent, AuditSubject
from . import db
from .db import LETTER
from .sets import id_set

# These leave a dead letter's state and revision as they are.
_ASIDES = (AuditEvent.Action.REVEAL, AuditEvent.Action.ASSIGN, AuditEvent.Action.NOTE)


def record(
    action: AuditEvent.Action,
    letter_ids: Collection[int],
    *,
    actor: str,
    actor_id: str,
    reason: str,
    details: dict[str, Any],
) -> AuditEvent:
    """Call it in the transaction that makes the change."""
    event = _add(action, actor, actor_id, reason, len(letter_ids), details)
    db.query(
        f"""INSERT INTO {AuditSubject._meta.db_table} (event_id, letter_id, job_id, task)
            SELECT %(event)s, letter.id, job_id, task
            FROM {db.dialect().rows(id="bigint")} JOIN {LETTER} AS letter ON letter.id = v.id""",
        {"event": event.pk},
        [{"id": letter_id} for letter_id in letter_ids],
    )
    return event


def record_one(
    action: AuditEvent.Action,
    *,
    task: str = "",
    job_id: int | None = None,
    letter_id: int | None = None,
    actor: str,
    actor_id: str,
    reason: str,
    details: dict[str, Any],
) -> AuditEvent:
    """About a job, a task, or a queue that `details` names."""
    event = _add(action, actor, actor_id, reason, int(letter_id is not None), details)
    AuditSubject.objects.create(event=event, letter_id=letter_id, job_id=job_id, task=task)
    return event


def _add(
    action: str, actor: str, actor_id: str, reason: str, count: int, details: dict[str, Any]
) -> AuditEvent:
    return AuditEvent.objects.create(
        action=action, actor=actor, actor_id=actor_id, reason=reason, count=count, details=details
    )


def latest(letter_ids: Collection[int]) -> dict[int, AuditEvent]:
    """The last entry that changed each of these dead letters, for those that have one."""
    if not letter_ids:
        return {}
    subjects = AuditSubject.objects.filter(letter_id__in=id_set(letter_ids)).order_by("event_id")
    subjects = subjects.exclude(event__action__in=_ASIDES)
    event_ids = dict(subjects.values_list("letter_id", "event_id"))
    events = {e.pk: e for e in AuditEvent.objects.filter(pk__in=id_set(set(event_ids.values())))}
    return {letter: events[event_id] for letter, event_id in event_ids.items() if letter}
