"""Write the audit log, and find the entry that last changed a dead letter."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from django.db.models import Count, QuerySet, Value

from ..core.text import one_line
from ..models import AuditEvent, AuditSubject, BulkDecision, DeadLetter, Job
from . import submissions
from .dead_letters import replays
from .sets import grouped, id_set, insert, one_of

# Actions that leave a dead letter's state and revision as they are.
_CHANGE_NOTHING = (AuditEvent.Action.REVEAL, AuditEvent.Action.ASSIGN, AuditEvent.Action.NOTE)


@dataclass(frozen=True)
class Actor:
    """Who did something, as an audit entry and a replay store it."""

    name: str
    # Empty for the system, and for a command in a project without users.
    id: str = ""

    @classmethod
    def of(cls, user: Any) -> Self:
        """Return the actor for a request's user, or for the one that a command's `--as` names."""
        return cls(one_line(str(user.get_username()), 300), str(user.pk))

    @classmethod
    def system(cls, part: str) -> Self:
        """Return the actor for a part of the queue that acts by itself, such as "retention"."""
        return cls(f"({part})")

    def is_(self, user: Any) -> bool:
        # Compare ids, because a name can be changed. A project without users has only the name.
        other = self.of(user)
        return self.id == other.id if self.id else self.name == other.name


def record(
    action: AuditEvent.Action,
    letter_ids: Collection[int],
    *,
    actor: Actor,
    reason: str,
    details: dict[str, Any],
) -> AuditEvent:
    """Write an entry about dead letters. Call it in the transaction that makes the change."""
    event = _add(action, actor, reason, len(letter_ids), details)
    add_subjects(event, letter_ids)
    return event


def record_ahead(
    action: AuditEvent.Action, count: int, actor: Actor, reason: str, details: dict[str, Any]
) -> AuditEvent:
    """Write the entry of a `BulkDecision`. Each batch adds the subjects that it changes."""
    return _add(action, actor, reason, count, {**details, "in_batches": True})


def add_subjects(event: AuditEvent, letter_ids: Collection[int]) -> None:
    letters = DeadLetter.objects.filter(one_of("pk", letter_ids))
    insert(
        AuditSubject,
        letters,
        event_id=Value(event.pk),
        letter_id="id",
        job_id="job_id",
        task="task",
    )


def record_one(
    action: AuditEvent.Action,
    *,
    task: str = "",
    job_id: int | None = None,
    letter_id: int | None = None,
    actor: Actor,
    reason: str,
    details: dict[str, Any],
) -> AuditEvent:
    """Write an entry about one job, one task, or a queue that `details` names."""
    event = _add(action, actor, reason, int(letter_id is not None), details)
    AuditSubject.objects.create(event=event, letter_id=letter_id, job_id=job_id, task=task)
    return event


def record_for_jobs(
    action: AuditEvent.Action, job_ids: Sequence[int], *, actor: Actor, reason: str
) -> AuditEvent:
    """Write one entry about these jobs, which names each."""
    rows = Job.objects.filter(pk__in=id_set(job_ids))
    tasks = Counter(dict(rows.values_list("task").annotate(count=Count("*"))))
    details: dict[str, Any] = {"tasks": tasks, "jobs": len(job_ids)}
    if len(job_ids) == 1:
        details = {"task": min(tasks), "job": job_ids[0]}
    event = _add(action, actor, reason, 0, details)
    insert(AuditSubject, rows, event_id=Value(event.pk), job_id="id", task="task")
    return event


def record_for_tasks(
    action: AuditEvent.Action, tasks: Counter[str], *, actor: Actor, reason: str
) -> AuditEvent:
    """Write one entry about so many jobs of each task, which names only the tasks."""
    details: dict[str, Any] = {"jobs": tasks.total(), "jobs_by_task": tasks}
    if len(tasks) == 1:
        details["task"] = min(tasks)
    event = _add(action, actor, reason, 0, details)
    AuditSubject.objects.bulk_create(AuditSubject(event=event, task=task) for task in tasks)
    return event


def _add(action: str, actor: Actor, reason: str, count: int, details: dict[str, Any]) -> AuditEvent:
    event = AuditEvent(
        action=action,
        actor=actor.name,
        actor_id=actor.id,
        reason=reason,
        count=count,
        details=details,
    )
    submissions.save(event)
    return event


def latest(letter_ids: Collection[int]) -> dict[int, AuditEvent]:
    """Return the last entry that changed each of these dead letters, for those that have one."""
    if not letter_ids:
        return {}
    subjects = AuditSubject.objects.filter(one_of("letter_id", letter_ids))
    changed = subjects.exclude(event__action__in=_CHANGE_NOTHING).values("event_id", "letter_id")
    found = sorted(grouped(changed, by=["event_id"], numbers=["letter_id"]))
    events = AuditEvent.objects.filter(pk__in=id_set(event_id for event_id, _ids in found))
    by_id = {event.pk: event for event in with_replays(events)}
    return {letter: by_id[event_id] for event_id, ids in found for letter in ids}


def changes_to(letter_ids: Any) -> QuerySet[AuditSubject]:
    """Return what people did to these dead letters that changes what a replay of them does."""
    actions = (AuditEvent.Action.EDIT, AuditEvent.Action.SETTLE, AuditEvent.Action.SEND_EVENT)
    return AuditSubject.objects.filter(letter_id__in=letter_ids, event__action__in=actions)


def with_replays(events: Iterable[AuditEvent]) -> list[AuditEvent]:
    """Give each entry its `replay` and its `bulk`, so that it says what came of it."""
    events = list(events)
    if batched := {event.pk: event for event in events if event.details.get("in_batches")}:
        for bulk in BulkDecision.objects.filter(pk__in=batched).defer("selection", "choices"):
            batched[bulk.pk].bulk = bulk
    if requests := [event for event in events if event.action == AuditEvent.Action.REPLAY]:
        ids = {event.details.get("replay", 0) for event in requests}
        found = {replay.pk: replay for replay in replays.with_progress().filter(one_of("pk", ids))}
        for event in requests:
            # A moved database may give out the id of a pruned replay again.
            if (
                replay := found.get(event.details.get("replay", 0))
            ) and replay.created_at <= event.at:
                event.replay = replay
    return events
