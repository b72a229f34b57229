"""A job's journal as people see it: its effects, steps, sleeps, events and gathers, in order."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from django.db.models import Count, Max, Min
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...client.results import moment
from ...core.figures import number
from ...models import DeadLetter, Effect, Job, Member
from ...models.deadletter import UNCLOSED
from ...services import redacted, roles
from ...services.visibility import visible
from ...store import db, members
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
        of_gather = Member.objects.filter(gather_id=gather.pk).values("job_id")
        dead = DeadLetter.objects.filter(state=DeadLetter.State.OPEN, job_id__in=of_gather)
        # Asked to sort them, the database would walk through every dead letter.
        letters = sorted(visible(user, dead).values_list("pk", flat=True)[:_LETTERS_SHOWN])
    return {
        **{name: counts[name] for name in PARTS},
        "total": counts.total(),
        "is_narrowed": is_narrowed and not is_frozen,
        "dead_letters": letters,
    }


@db.for_large_joins()
def _count(gather: Effect, user: Any) -> Counter[str]:
    # Members' ids lie close together. With their range, the database need not look up each one.
    own = Member.objects.filter(gather_id=gather.pk)
    ends = own.aggregate(first=Min("job_id", default=0), last=Max("job_id", default=0))
    jobs = visible(user, members.jobs_of([gather.pk]).filter(pk__range=list(ends.values())))
    by_state = Counter(dict(jobs.values_list("state").annotate(Count("pk"))))
    counts = Counter({name: by_state.pop(name, 0) for name in ("succeeded", "skipped")})
    dead, by_letter = by_state.pop(Job.State.DEAD, 0), Counter[str]()
    if dead:
        letters = DeadLetter.objects.filter(state__in=UNCLOSED, job__state=Job.State.DEAD)
        letters = visible(user, letters.filter(job_id__in=own.values("job_id")))
        by_letter.update(dict(letters.values_list("state").annotate(Count("pk"))))
    counts["dead"] = by_letter[DeadLetter.State.OPEN]
    counts["failed"] = by_state.pop(Job.State.CANCELLED, 0) + max(dead - by_letter.total(), 0)
    counts["unfinished"] = by_state.total() + by_letter[DeadLetter.State.REPLAYING]
    return counts
