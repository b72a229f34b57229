from functools import partial
from typing import Any

from django.contrib import admin
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext_lazy as _

from ..client import results
from ..errors import Category, ResultMissing
from ..models import DeadLetter, Job
from ..monitoring import next_steps, search
from ..services import roles
from ..services.replay import starting
from ..services.settle import corrections
from ..services.verdicts import Cause
from ..services.visibility import hide_entries
from ..store import db, replays
from . import casework, exporting, filters, searching
from .base import ReadOnlyAdmin, badge, task_name, time_cell
from .decisions import DECISIONS, Dismissal
from .jobs import job_context
from .replaying import Replaying
from .settling import Settling

_DECISIONS = (*DECISIONS, casework.Resolving, casework.Reopening)


class DeadLetterAdmin(ReadOnlyAdmin):
    list_display = ["number", "task_name", "reason", "category", "state_badge", "died"]
    list_filter = filters.OF_LETTERS
    # A replay's page links to its dead letters by outcome.
    linked_lookups = {
        "replay_items__replay": search.read_id,
        "replay_items__state": str,
    }
    search_fields = ["reason"]
    search_help_text = _("Narrow this list by an id, a key, a reason or a tag.")
    ordering = ["-died_at"]
    actions = ["replay", "dismiss", "resolve", "reopen", "settle"]
    change_list_template = "django_deadletter/letters.html"
    detail_template = "letter.html"

    @admin.display(description=_("task"), ordering="task")
    def task_name(self, letter: DeadLetter) -> str:
        return task_name(letter.task)

    @admin.display(description=_("state"), ordering="state")
    def state_badge(self, letter: DeadLetter) -> str:
        return badge(letter.state, letter.get_state_display())

    @admin.display(description=_("died"), ordering="died_at")
    def died(self, letter: DeadLetter) -> str:
        return time_cell(letter.died_at)

    @admin.action(description=_("Replay selected dead letters…"), permissions=["replay"])
    def replay(self, request: HttpRequest, queryset: QuerySet[DeadLetter]) -> HttpResponse:
        return Replaying(self, request).preview(queryset)

    @admin.action(description=_("Dismiss selected dead letters…"), permissions=["dismiss"])
    def dismiss(self, request: HttpRequest, queryset: QuerySet[DeadLetter]) -> HttpResponse:
        return Dismissal(self, request).preview(queryset)

    @admin.action(description=_("Mark selected dead letters as resolved…"), permissions=["dismiss"])
    def resolve(self, request: HttpRequest, queryset: QuerySet[DeadLetter]) -> HttpResponse:
        return casework.Resolving(self, request).preview(queryset)

    @admin.action(description=_("Reopen selected dead letters…"), permissions=["dismiss"])
    def reopen(self, request: HttpRequest, queryset: QuerySet[DeadLetter]) -> HttpResponse:
        return casework.Reopening(self, request).preview(queryset)

    @admin.action(
        description=_("Settle the effects of selected dead letters…"), permissions=["settle"]
    )
    def settle(self, request: HttpRequest, queryset: QuerySet[DeadLetter]) -> HttpResponse:
        return Settling(self, request).preview(queryset)

    def has_settle_permission(self, request: HttpRequest) -> bool:
        return Settling(self, request).is_allowed()

    def has_replay_permission(self, request: HttpRequest) -> bool:
        return Replaying(self, request).is_allowed()

    def has_dismiss_permission(self, request: HttpRequest) -> bool:
        return Dismissal(self, request).is_allowed()

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[DeadLetter], search_term: str
    ) -> tuple[QuerySet[DeadLetter], bool]:
        return search.Search(search_term).letters(queryset) if search_term else queryset, False

    def response_action(self, request: HttpRequest, queryset: Any, *args: Any, **more: Any) -> Any:
        try:
            ticked = [search.read_id(text) for text in request.POST.getlist(ACTION_CHECKBOX_NAME)]
        except ValueError:
            return Dismissal(self, request).refuse_preview()
        if request.POST.get("select_across", "0") == "0":
            # One that has left the list since it was shown stays, so the preview says who took it.
            queryset = self.get_queryset(request).filter(pk__in=ticked)
        return super().response_action(request, queryset, *args, **more)

    def get_urls(self) -> list[URLPattern]:
        ours = [url for decision in _DECISIONS for url in decision.urls(self)]
        for name, view in (("search", searching.results), ("export", exporting.download)):
            guarded = self.guarded(partial(view, self))
            ours.append(path(f"{name}/", guarded, name=f"django_deadletter_deadletter_{name}"))
        return ours + casework.urls(self) + super().get_urls()

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        allowed = self._allowed(request)
        # Django would answer 200, as if no action had been chosen.
        if not all(allowed.get(name, True) for name in request.POST.getlist("action")):
            raise PermissionDenied
        return super().changelist_view(request, {"may": allowed, **(extra_context or {})})

    def detail_context(self, request: HttpRequest, obj: DeadLetter) -> dict[str, Any]:
        row = replays.letters([obj.pk])
        (verdict,) = starting.preview(row).verdicts
        hide_entries(request.user, [verdict])
        needs = {"replay": roles.REPLAY, "dismiss": roles.DISMISS, "settle": roles.SETTLE}
        offered = casework.offered(request, obj)
        bad_data = obj.category == Category.INVALID_INPUT and verdict.cause is Cause.NOT_RETRYABLE
        return {
            **job_context(request, Job.objects.get(pk=obj.job_id)),
            "letter": obj,
            "casework": offered,
            "fix_first": bad_data and offered.get("edit"),
            "now": results.moment(db.now()),
            "verdict": verdict,
            "next_steps": next_steps.for_letter(obj, verdict),
            "group_size": self.get_queryset(request)
            .filter(fingerprint=obj.fingerprint, state=DeadLetter.State.OPEN)
            .count(),
            "in_doubt": any(effect.in_doubt for effect in verdict.effects),
            "needs_person": any(effect.needs_person for effect in verdict.effects),
            "is_correctable": corrections.correctable(obj).exists(),
            "lacks_result": obj.error_type.endswith(ResultMissing.__name__) and verdict.cause,
            "differences": next_steps.differences(obj),
            "may": {name: roles.covers(request.user, needs[name], row) for name in needs},
        }

    def _allowed(self, request: HttpRequest) -> dict[str, bool]:
        return {decision.name: decision(self, request).is_allowed() for decision in _DECISIONS}
