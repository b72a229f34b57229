"""A job's values, journal and history, as several pages and actions show them."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from django.core.paginator import Paginator
from django.db.models import Case, Count, Q, When
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ..core.text import as_json
from ..models import Attempt, Effect, Job, Replay, Tag
from ..monitoring.inspection import journal, lineage, timeline, tracebacks
from ..policy.definitions import find_definition
from ..services import redacted, roles
from ..services.plans import TaskShare
from ..services.visibility import visible
from ..store import journals

_ATTEMPTS_SHOWN = 20
_EFFECTS_SHOWN = 50
_LABELS = {
    "arguments": _("Arguments"),
    "original_arguments": _("Arguments as enqueued"),
    "result": _("Result"),
    "checkpoint": _("Checkpoint"),
    "metadata": _("Metadata"),
}


def shown_values(job: Job) -> list[tuple[Any, str]]:
    return [
        (_LABELS[name], as_json(value, indent=2))
        for name, value in redacted.values_of(job, redacted.SHOWN).items()
    ]


def shown_effects(
    job: Job, number: str | None = None, user: Any = None, *, tell_of_replay: bool = True
) -> dict[str, Any]:
    """Return a page of a job's journal. With a user, it has the members and the undo jobs too."""
    definition = find_definition(job.task)
    recorded = journals.of_job(job, definition.names)
    # In a long list, those in doubt and the one that it waits in are on the first page.
    matters = Q(state=Effect.State.STARTED) | Q(pk=job.waits_in)
    ordered = recorded.order_by(Case(When(matters, then=0), default=1), "pk")
    page = Paginator(ordered, _EFFECTS_SHOWN).get_page(number)
    shown = sorted(page, key=attrgetter("pk"))
    rows = journal.rows(job, shown)
    if user is not None:
        journal.add_other_jobs(rows, shown, user)
    summary = recorded.aggregate(
        undone=Count("undo_job"),
        work=Count("pk", ~Q(kind__in=[Effect.Kind.SLEEP, Effect.Kind.EVENT])),
    )
    may_run_again = tell_of_replay and job.may_run_again and not summary["undone"]
    for row in rows:
        row["kind_label"] = Effect.Kind(row["kind"]).label
        row["status"] = journal.status(job, row, may_run_again and job.state == Job.State.DEAD)
        row["bar"] = list(_bar(row["members"])) if row.get("members") else []
        if row["result"] is not None:
            row["result"] = as_json(row["result"])
    return {
        "job": job,
        "effects": rows,
        "effects_page": page,
        "more_effects": page.paginator.count - len(rows),
        "has_provider_keys": any(row["key"] for row in rows),
        "may_run_again": may_run_again,
        "risk": TaskShare(job.task, 1, definition.policy, recorded=min(summary["work"], 1)).risk,
    }


def _bar(members: journal.Row) -> Iterator[dict[str, Any]]:
    start = 0
    for name, count, text in journal.parts(members):
        yield {"name": name, "start": start, "count": count, "text": text}
        start += count


def job_context(request: HttpRequest, job: Job) -> dict[str, Any]:
    """Return what the pages of a job and of its dead letter both show."""
    history = Attempt.objects.filter(job=job)
    first, last = history.first(), history.last()
    page = Paginator(history, _ATTEMPTS_SHOWN).get_page(request.GET.get("attempts"))
    entries = timeline.of(job, request.user)
    replays = Replay.objects.filter(pk__in={entry.replay for entry in entries if entry.replay})
    if not roles.may(request.user, "view_replay"):
        replays = replays.none()
    return {
        "tags": Tag.objects.filter(job=job).order_by("name").values_list("name", flat=True),
        "lineage": lineage.of(job, request.user),
        "values": shown_values(job),
        **shown_effects(job, request.GET.get("effects"), request.user),
        "has_pages": True,
        "last_error": last,
        "last_traceback": last and tracebacks.parts(last.traceback, job.task),
        "first_error": None if first == last else first,
        "first_traceback": first and tracebacks.parts(first.traceback, job.task),
        # With only two, the first error and the last are all of them.
        "attempts": [(x, tracebacks.parts(x.traceback, job.task)) for x in page]
        if page.paginator.count > 2
        else [],
        "attempts_page": page,
        "timeline": entries,
        "readable_replays": set(visible(request.user, replays).values_list("pk", flat=True)),
    }
