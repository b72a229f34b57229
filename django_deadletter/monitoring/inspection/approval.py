"""What a person is asked to approve: a replay's dead letters, their arguments and their edits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from ...models import AuditEvent, Replay
from ...services import roles
from ...services.visibility import visible
from ...store import audit
from ...store.dead_letters import replays
from . import export, timeline


@dataclass(frozen=True)
class Case:
    """One dead letter as its approver sees it. Its values are redacted."""

    id: int
    task: str
    reason: str
    arguments: Any
    edits: list[timeline.TimelineEntry]


def letter_ids(replay: Replay) -> QuerySet[Any, int]:
    """Return the ids of a replay's dead letters. Those that a person has changed come first."""
    ordered = replays.waiting(replay.pk).order_by(_is_changed().desc(), "letter_id")
    return ordered.values_list("letter_id", flat=True)


def count_changed(replay: Replay) -> int:
    return replays.waiting(replay.pk).filter(_is_changed()).count()


def cases(ids: Sequence[int], user: Any = None) -> list[Case]:
    """
    Return these dead letters, which the user must be allowed to view.

    Every change is there. Who made it and why is there only if the audit log would show that.
    """
    subjects = audit.changes_to(ids)
    events = AuditEvent.objects.filter(pk__in=subjects.values("event"))
    if user is not None:
        events = visible(user, events) if roles.may(user, "view_auditevent") else events.none()
    readable = set(events.values_list("pk", flat=True))
    edits = defaultdict(list)
    for subject in subjects.select_related("event").order_by("event_id"):
        entry = timeline.decision(event := subject.event)
        if event.pk not in readable:
            entry = replace(entry, title=event.label, text="", audit_entry=None)
        edits[subject.letter_id].append(entry)
    return [
        Case(
            row["id"],
            row["task"],
            row["reason"],
            row["arguments"],
            # A moved database may give out an id again, so earlier entries are another's.
            [entry for entry in edits[row["id"]] if entry.at >= row["created_at"]],
        )
        for row in export.records(ids)
    ]


def _is_changed() -> Exists:
    return Exists(audit.changes_to([OuterRef("letter_id")]))
