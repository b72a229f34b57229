import json
from operator import attrgetter
from typing import Any

from django.contrib import admin
from django.db.models import Case, QuerySet, When
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from .. import redacted, search
from ..models import Attempt, AuditEvent, DeadLetter, Effect, Job
from ..policy.definitions import find_definition
from ..replay import roles
from ..replay.plans import TaskShare
from ..store import effects
from . import filters
from .base import ReadOnlyAdmin, badge, task_name

# Characters of each stored value that a page shows.
_SHOWN = 10_000
_EFFECTS_SHOWN = 50
_EFFECT_RESULT_SHOWN = 1000
_LABELS = {
    "arguments": _("Arguments"),
    "result": _("Result"),
    "checkpoint": _("Checkpoint"),
    "metadata": _("Metadata"),
}


def shown_values(job: Job) -> list[tuple[Any, str]]:
    return [
        (_LABELS[name], _printable(json.dumps(value, indent=2, ensure_ascii=False)))
        for name, value in redacted.values_of(job, _SHOWN).items()
    ]


def shown_effects(job: Job) -> dict[str, Any]:
    definition = find_definition(job.task)
    recorded = effects.of_job(job, definition.names)
    # In a long list, those in doubt must not be the ones that are cut.
    first = recorded.order_by(Case(When(state=Effect.State.STARTED, then=0), default=1), "pk")[
        :_EFFECTS_SHOWN
    ]
    rows = redacted.effects_of(job, sorted(first, key=attrgetter("pk")), _EFFECT_RESULT_SHOWN)
    for row in rows:
        if row["result"] is not None:
            row["result"] = _printable(json.dumps(row["result"], ensure_ascii=False))
    return {
        "effects": rows,
        "more_effects": recorded.count() - len(rows),
        "risk": TaskShare(job.task, 1, definition.policy, recorded=int(bool(rows))).risk,
    }


def _printable(text: str) -> str:
    # An argument may hold half a surrogate pair, which no page can encode.
    return text.encode(errors="backslashreplace").decode()


def job_context(request: HttpRequest, job: Job) -> dict[str, Any]:
    """What the pages of a job and of its dead letter both show."""
    history = Attempt.objects.filter(job=job)
    first, last = history.first(), history.last()
    events = AuditEvent.objects.filter(subjects__job_id=job.pk).order_by("pk")
    return {
        "job": job,
        "values": shown_values(job),
        **shown_effects(job),
        "last_error": last,
        "first_error": None if first == last else first,
        "attempts": history.defer("message", "causes", "traceback"),
        "events": events if roles.may(request.user, "view_auditevent") else [],
    }


class JobAdmin(ReadOnlyAdmin):
    list_display = [
        "number",
        "task_name",
        "state_badge",
        "queue",
        "attempts",
        "reason",
        "enqueued_at",
    ]
    list_filter = filters.OF_JOBS
    search_fields = ["reason"]
    search_help_text = _("Narrow this list by an id, a key, a reason or a tag.")
    detail_template = "job.html"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return super().get_queryset(request).defer(*redacted.LARGE_FIELDS)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Job], search_term: str
    ) -> tuple[QuerySet[Job], bool]:
        return search.jobs(queryset, search_term) if search_term else queryset, False

    @admin.display(description=_("task"), ordering="task")
    def task_name(self, job: Job) -> str:
        return task_name(job.task)

    @admin.display(description=_("state"), ordering="state")
    def state_badge(self, job: Job) -> str:
        return badge(job.state, job.get_state_display())

    def detail_context(self, request: HttpRequest, obj: Job) -> dict[str, Any]:
        obj.refresh_from_db(fields=redacted.LARGE_FIELDS)
        return {**job_context(request, obj), "letter": DeadLetter.objects.filter(job=obj).first()}
