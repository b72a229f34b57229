"""A job's journal as people see it: its effects, steps, sleeps, events and gathers, in order."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from django.db.models import Case, Count, OuterRef, Subquery, TextField, When
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...client.results import moment
from ...core.figures import number
from ...models import DeadLetter, Effect, Job, Member
from ...services import redacted, roles
from ...services.visibility import visible
from ...store import db
from ...store.sets import in_state
from . import lineage

Kind = Effect.Kind
State = Effect.State
Row = dict[str, Any]

_RESULT_SHOWN = 1000
_LETTERS_SHOWN = 10
# Where a gather's members can be, in the order of its bar.
PARTS = {
    "succeeded": _("%(count)s succeeded"),
    "skipped": _("%(count)s skipped"),
    "failed": _("%(count)s failed"),
    "dead": _("%(count)s with an open dead letter"),
    "unfinished": _("%(count)s still to end"),
}
# By the state of a member or, if it is dead, of its dead letter.
_PART_BY_STATE = {
    "succeeded": "succeeded",
    "skipped": "skipped",
    "open": "dead",
    **dict.fromkeys(["cancelled", "resolved", "dismissed"], "failed"),
}


def facts(entry: Effect) -> Row:
    """Return what can be shown of an entry without its result."""
    is_over = entry.state not in (State.STARTED, State.WAITING)
    return {
        "kind": entry.kind,
        "name": entry.name,
        "state": entry.state,
        "key": entry.key,
        "started_at": entry.started_at,
        "ended_at": entry.state_changed_at if is_over else None,
        "until": None if entry.due_at is None else moment(entry.due_at),
        "event": entry.event_name,
        "is_undone": entry.undo_job is not None,
    }


def rows(job: Job, entries: Sequence[Effect]) -> list[Row]:
    """Return these entries with their redacted results. They say nothing of other jobs."""
    found = redacted.effects_of(job, entries, _RESULT_SHOWN)
    for row, entry in zip(found, entries, strict=True):
        row |= facts(entry) | {"id": entry.pk, "settled_at": entry.settled_at}
    return found


def add_other_jobs(found: Sequence[Row], entries: Sequence[Effect], user: Any) -> None:
    """Add to `rows` each gather's members and each undo job, as far as a user may see them."""
    undo_ids = [entry.undo_job for entry in entries if entry.undo_job]
    undo_jobs = {job.id: job for job in lineage.relatives(user, pk__in=undo_ids)}
    for row, entry in zip(found, entries, strict=True):
        undo_job = undo_jobs.get(entry.undo_job or 0)
        row["undo_job"] = undo_job and asdict(undo_job)
        row["members"] = None
        if entry.kind == Kind.GATHER and entry.has_begun:
            row["members"] = _members(entry, row["result"], user)


def status(job: Job, row: Row, may_be_replayed: bool = False) -> str:
    """Return an entry's state in words."""
    state = row["state"]
    if row["is_undone"]:
        is_done = (row.get("undo_job") or {}).get("state") == Job.State.SUCCEEDED
        return gettext("Undone") if is_done else gettext("Done, and an undo was asked for")
    if state == State.STARTED and job.state == Job.State.RUNNING:
        return gettext("Begun")
    if state == State.WAITING:
        is_left = job.waits_in not in (None, row["id"]) or job.finished_at
        if is_left and job.state != Job.State.DEAD:
            return gettext("Not waited for")
    if may_be_replayed and state == State.DONE:
        return gettext("Done, so a replay skips it")
    if may_be_replayed and state == State.NOT_PERFORMED:
        return gettext("Not performed, so a replay runs it")
    return str(State(state).label)


def parts(of_gather: Row) -> list[tuple[str, int, str]]:
    """Return the name, the count and the words of each part that a gather's members have."""
    counts = ((name, of_gather[name], text) for name, text in PARTS.items())
    return [(name, n, text % {"count": number(n)}) for name, n, text in counts if n]


def _members(gather: Effect, result: Any, user: Any) -> Row:
    is_frozen = gather.state == State.DONE and isinstance(result, dict)
    is_narrowed = user is not None and roles.whole_tasks(user, roles.VIEW) is not None
    # Members may be pruned once their parent has gone on, and the counts are then its own result.
    counts = Counter(result) if is_frozen else _count(gather, user)
    letters: list[int] = []
    if (counts["failed"] or counts["dead"]) and (user is None or roles.may(user, roles.VIEW)):
        letters = _open_letters(gather, user)
    return {
        **{name: counts[name] for name in PARTS},
        "total": counts.total(),
        "is_narrowed": is_narrowed and not is_frozen,
        "dead_letters": letters,
    }


@db.for_large_joins()
def _count(gather: Effect, user: Any) -> Counter[str]:
    # Each member is looked up by itself. A join would be planned for what the tables held before
    # the gather, and could take minutes.
    letter = DeadLetter.objects.filter(job=OuterRef("pk")).values("state")[:1]
    state = Case(When(state=Job.State.DEAD, then=letter), default="state", output_field=TextField())
    job = visible(user, Job.objects.filter(pk=OuterRef("job_id"))).values(own=state)[:1]
    members = Member.objects.filter(gather_id=gather.pk).annotate(own=Subquery(job))
    counts = Counter[str]()
    for own, count in members.values_list("own").annotate(Count("pk")):
        if own:  # Otherwise it is hidden.
            counts[_PART_BY_STATE.get(own, "unfinished")] += count
    return counts


@db.for_large_joins()
def _open_letters(gather: Effect, user: Any) -> list[int]:
    own = in_state(DeadLetter.objects.filter(job=OuterRef("job_id")), DeadLetter.State.OPEN)
    letter = Subquery(visible(user, own).values("pk")[:1])
    members = Member.objects.filter(gather_id=gather.pk).annotate(letter=letter)
    dead = members.filter(letter__isnull=False).order_by("gather_id", "pk")
    return list(dead.values_list("letter", flat=True)[:_LETTERS_SHOWN])
