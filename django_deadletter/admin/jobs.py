from contextlib import nullcontext
from operator import attrgetter
from typing import Any

from django.contrib import admin, messages
from django.db.models import Case, QuerySet, When
from django.http import HttpRequest
from django.urls import URLPattern
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core.figures import number
from ..core.text import as_json
from ..models import Attempt, DeadLetter, Effect, Job, Key, Replay, Tag
from ..monitoring import next_steps, search, timeline, tracebacks, waits
from ..policy.definitions import find_definition
from ..services import pausing, redacted, roles
from ..services.plans import TaskShare
from ..services.visibility import visible
from ..store import effects, tags
from ..store.sets import one_of
from . import filters, lists
from .base import ReadOnlyAdmin, badge, task_name, time_cell
from .controls import CONTROLS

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
            row["result"] = as_json(row["result"])
    return {
        "effects": rows,
        "more_effects": recorded.count() - len(rows),
        "risk": TaskShare(job.task, 1, definition.policy, recorded=int(bool(rows))).risk,
    }


def job_context(request: HttpRequest, job: Job) -> dict[str, Any]:
    """What the pages of a job and of its dead letter both show."""
    history = Attempt.objects.filter(job=job)
    first, last = history.first(), history.last()
    entries = timeline.of(job, request.user)
    replays = Replay.objects.filter(pk__in={entry.replay for entry in entries if entry.replay})
    if not roles.may(request.user, "view_replay"):
        replays = replays.none()
    return {
        "job": job,
        "tags": Tag.objects.filter(job=job).order_by("name").values_list("name", flat=True),
        "values": shown_values(job),
        **shown_effects(job),
        "last_error": last,
        "last_traceback": last and tracebacks.parts(last.traceback, job.task),
        "first_error": None if first == last else first,
        "first_traceback": first and tracebacks.parts(first.traceback, job.task),
        "timeline": entries,
        "readable_replays": set(visible(request.user, replays).values_list("pk", flat=True)),
    }


class _JobsPage(lists.Page):
    def get_results(self, request: HttpRequest) -> None:
        # A million whole rows would be slow to sort.
        listed = ("task", "state", "queue", "attempts", "reason", "enqueued_at")
        self.queryset = self.queryset.only(*listed)
        # A viewer with tags alone has no OR, and a join in bulk would read everyone's jobs.
        has_tasks = roles.whole_tasks(request.user, roles.VIEW)
        with tags.joined_in_bulk() if has_tasks else nullcontext():
            super().get_results(request)


class JobAdmin(ReadOnlyAdmin):
    list_display = [
        "number",
        "task_name",
        "state_badge",
        "queue",
        "attempts",
        "reason",
        "enqueued",
    ]
    list_filter = filters.OF_JOBS
    linked_lookups = {"attempts__gt": int, "worker": str}
    search_fields = ["reason"]
    search_help_text = _("Narrow this list by an id, a key, a reason or a tag.")
    detail_template = "job.html"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return super().get_queryset(request).defer(*redacted.LARGE_FIELDS)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[lists.Page]:
        return _JobsPage

    def get_urls(self) -> list[URLPattern]:
        return [control.url(self) for control in CONTROLS] + super().get_urls()

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Job], search_term: str
    ) -> tuple[QuerySet[Job], bool]:
        if not search_term:
            return queryset, False
        ids = search.Search(search_term).jobs(queryset, search.LISTED)
        if len(ids) > search.LISTED:
            text = gettext("More than %(count)s jobs match, and only some are listed. Add a word.")
            self.message_user(request, text % {"count": number(search.LISTED)}, messages.WARNING)
        return queryset.filter(one_of("pk", ids[: search.LISTED])), False

    @admin.display(description=_("task"), ordering="task")
    def task_name(self, job: Job) -> str:
        return task_name(job.task)

    @admin.display(description=_("state"), ordering="state")
    def state_badge(self, job: Job) -> str:
        return badge(job.state, job.get_state_display())

    @admin.display(description=_("enqueued"), ordering="enqueued_at")
    def enqueued(self, job: Job) -> str:
        return time_cell(job.enqueued_at)

    def detail_context(self, request: HttpRequest, obj: Job) -> dict[str, Any]:
        obj.refresh_from_db(fields=redacted.LARGE_FIELDS)
        key = Key.objects.filter(pk=obj.blocked_on).first() if obj.blocked_on else None
        row = Job.objects.filter(pk=obj.pk)
        may_control = not obj.finished_at and roles.covers(request.user, roles.CONTROL, row, "pk")
        return {
            **job_context(request, obj),
            "letter": DeadLetter.objects.filter(job=obj).first(),
            "next_step": next_steps.for_job(obj, key),
            "ahead": key and waits.ahead(obj, key),
            "is_paused": key and key.paused_at is not None,
            "may_control": may_control and not obj.cancel,
            "may_pause": may_control
            and pausing.permitted(request.user, Key.Kind.TASK_PAUSE, [obj.task]),
        }
