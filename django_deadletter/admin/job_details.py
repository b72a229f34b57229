"""A job's values, effects and history, as several pages and actions show them."""

from operator import attrgetter
from typing import Any

from django.core.paginator import Paginator
from django.db.models import Case, When
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ..core.text import as_json
from ..models import Attempt, Effect, Job, Replay, Tag
from ..monitoring.inspection import lineage, timeline, tracebacks
from ..policy.definitions import find_definition
from ..services import redacted, roles
from ..services.plans import TaskShare
from ..services.visibility import visible
from ..store import effects

_ATTEMPTS_SHOWN = 20
_EFFECTS_SHOWN = 50
_EFFECT_RESULT_SHOWN = 1000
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


def shown_effects(job: Job, number: str | None = None) -> dict[str, Any]:
    """Return a page of a job's effects."""
    definition = find_definition(job.task)
    recorded = effects.of_job(job, definition.names)
    # In a long list, those in doubt are on the first page.
    ordered = recorded.order_by(Case(When(state=Effect.State.STARTED, then=0), default=1), "pk")
    page = Paginator(ordered, _EFFECTS_SHOWN).get_page(number)
    shown = sorted(page, key=attrgetter("pk"))
    rows = redacted.effects_of(job, shown, _EFFECT_RESULT_SHOWN)
    for row, effect in zip(rows, shown, strict=True):
        row["settled_at"] = effect.settled_at
        if row["result"] is not None:
            row["result"] = as_json(row["result"])
    return {
        "job": job,
        "effects": rows,
        "effects_page": page,
        "more_effects": page.paginator.count - len(rows),
        "risk": TaskShare(job.task, 1, definition.policy, recorded=int(bool(rows))).risk,
    }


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
        **shown_effects(job, request.GET.get("effects")),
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
