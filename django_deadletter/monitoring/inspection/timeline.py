"""One job's history in order: its attempts, and what people did about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import Any

from django.db.models import Q, QuerySet
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from ...core.text import as_json
from ...models import Attempt, AuditEvent, Job, ReplayItem
from ...models.base import M
from ...payloads.redaction import Redactor
from ...policy.definitions import find_definition
from ...services import roles
from ...services.visibility import visible
from ...store.dead_letters import replays

# Only the first and last entries are shown, because a throttled job can have thousands.
_FIRST, _LAST = 10, 40
_CHANGE_SHOWN = 1000
_PAUSES = (
    "pause_queue",
    "resume_queue",
    "pause_task",
    "resume_task",
    "pause_service",
    "resume_service",
)


@dataclass
class TimelineEntry:
    at: datetime
    # "enqueued", "attempt", "gap" or an audit entry's action.
    kind: str
    title: str
    text: str = ""
    # A person, or a worker and its code version.
    by: str = ""
    # How the attempt or the replay ended, as a value and in words.
    outcome: str = ""
    outcome_label: str = ""
    changes: Sequence[dict[str, str]] = field(default_factory=list)
    replay: int | None = None
    audit_entry: int | None = None


def of(job: Job, user: Any = None) -> list[TimelineEntry]:
    """Return a job's timeline. With a user, it has only the audit entries that they may see."""
    history = Attempt.objects.filter(job=job).defer("message", "causes", "traceback", "log")
    entries = [
        TimelineEntry(job.enqueued_at, "enqueued", _("Enqueued")),
        *_first_and_last(history, _failed_attempt),
    ]
    # An attempt that has not failed has no row of its own.
    if job.attempted_at and job.attempts and not history.filter(number=job.attempts).exists():
        entries.append(_current_attempt(job, job.finished_at or job.attempted_at))
    if job.duplicate_of and job.finished_at:
        title = _("Skipped as a duplicate of job %(id)s") % {"id": job.duplicate_of}
        entries.append(TimelineEntry(job.finished_at, "skipped", title))
    if user is None or roles.may(user, "view_auditevent"):
        items = {item.replay_id: item for item in ReplayItem.objects.filter(letter__job=job)}
        made = replays.with_progress().in_bulk(items)
        for item in items.values():
            item.replay = made[item.replay_id]
        # A moved database may give out an id again, so entries from before this job are left out.
        events = AuditEvent.objects.filter(subjects__job_id=job.pk, at__gte=job.enqueued_at)
        for audited in events.order_by("pk"), _pauses_during(job):
            shown = visible(user, audited)
            entries += _first_and_last(shown, lambda event: _audited_action(event, items))
    return sorted(entries, key=attrgetter("at"))


def _pauses_during(job: Job) -> QuerySet[AuditEvent]:
    """Return the pauses and resumptions that applied to a job, which explain a wait."""
    ours = Q(details__queue=job.queue) | Q(details__task=find_definition(job.task).name)
    for service in job.services:
        ours |= Q(details__service=service)
    events = AuditEvent.objects.filter(ours, action__in=_PAUSES, at__gte=job.enqueued_at)
    return (events.filter(at__lte=job.finished_at) if job.finished_at else events).order_by("pk")


def changes_of(event: AuditEvent) -> list[dict[str, str]]:
    """Return an edit's changes. A value is JSON, or empty if the field was added or removed."""

    def shown(change: dict[str, Any], side: str, absent: str) -> str:
        value = Redactor().value(change[side], _CHANGE_SHOWN)
        return "" if change.get("kind") == absent else as_json(value)

    return [
        {"field": c["field"], "old": shown(c, "old", "added"), "new": shown(c, "new", "removed")}
        for c in event.details.get("changes", ())
    ]


def _first_and_last(
    rows: QuerySet[M], describe: Callable[[M], TimelineEntry]
) -> list[TimelineEntry]:
    last = [describe(row) for row in rows.reverse()[: _FIRST + _LAST + 1]][::-1]
    if len(last) <= _FIRST + _LAST:
        return last
    first = [describe(row) for row in rows[:_FIRST]]
    gap = _("… %(count)s more …") % {"count": rows.count() - _FIRST - _LAST}
    return [*first, TimelineEntry(first[-1].at, "gap", gap), *last[-_LAST:]]


def _failed_attempt(attempt: Attempt) -> TimelineEntry:
    seconds = (attempt.finished_at - attempt.started_at).total_seconds()
    facts = (_("%(seconds).1f s") % {"seconds": seconds}, attempt.worker, attempt.code_version)
    return TimelineEntry(
        attempt.finished_at,
        "attempt",
        _("Attempt %(number)s") % {"number": attempt.number},
        text=attempt.summary,
        by=" · ".join(filter(None, facts)),
        outcome=attempt.outcome,
        outcome_label=attempt.get_outcome_display(),
    )


def _current_attempt(job: Job, at: datetime) -> TimelineEntry:
    title = _("Attempt %(number)s") % {"number": job.attempts}
    return TimelineEntry(
        at, "attempt", title, job.reason, job.worker, job.state, job.get_state_display()
    )


def decision(event: AuditEvent) -> TimelineEntry:
    entry = TimelineEntry(event.at, event.action, event.summary, event.reason, audit_entry=event.pk)
    entry.changes, entry.replay = changes_of(event), event.details.get("replay")
    if event.action == AuditEvent.Action.SETTLE:
        entry.outcome_label = f"{event.details.get('effect')}: {answer_of(event)}"
    return entry


def _audited_action(event: AuditEvent, items: dict[Any, ReplayItem]) -> TimelineEntry:
    entry = decision(event)
    if event.action == AuditEvent.Action.REPLAY and (item := items.get(entry.replay)):
        entry.outcome, entry.outcome_label = item.state, item.get_state_display()
        # This job's own part counts here, whatever became of the rest of the replay.
        if item.released_at:
            entry.title = _("Replayed by %(actor)s") % {"actor": event.actor}
        elif item.state != ReplayItem.State.BLOCKED:
            entry.outcome_label = capfirst(item.replay.standstill) or entry.outcome_label
    return entry


def answer_of(event: AuditEvent) -> str:
    """Return the answer that a person gave when they settled an effect."""
    details = event.details
    if "same_as" in details:
        same = _("It is %(name)s, renamed") % {"name": details["same_as"]}
        return same if details["same_as"] else _("It is a new effect")
    answer = _("It happened") if details.get("happened") else _("It did not happen")
    if details.get("with_result"):
        answer = _("It happened, and a result was given")
    if "is_correction" in details:
        return _("%(answer)s (a correction)") % {"answer": answer}
    return answer
