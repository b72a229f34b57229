"""The list of dead letters, and the page of one dead letter."""

from functools import cached_property, partial
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import URLPattern, path
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...client import results
from ...errors import Category
from ...models import DeadLetter, Job
from ...models.deadletter import CLOSED
from ...monitoring.inspection import arguments, next_steps, search
from ...services import late_events
from ...services.replay import starting
from ...services.settle import corrections
from ...services.undo import undoing
from ...services.verdicts import Cause
from ...services.visibility import hide_entries, visible
from ...store import db
from ...store.dead_letters import replays
from .. import filters, lists, refusals
from ..actions.casework import AssignAction, NoteAction, RevealAction
from ..actions.dismiss import DismissAction, ReopenAction, ResolveAction
from ..actions.edit import EditAction
from ..actions.effects import CorrectAction, RenamedAction
from ..actions.events import SupplyEventAction
from ..actions.replay import ReplayAction
from ..actions.settle import SettleAction
from ..actions.undo import UndoAction
from ..base import ReadOnlyAdmin, badge, task_name, time_cell
from ..job_details import job_context
from .export import download
from .search import search_page

_UNDO_JOBS_SHOWN = 50


class _LetterChangeList(lists.ConsoleChangeList):
    @cached_property
    def open_count(self) -> int:
        """How many of the listed dead letters can be replayed or dismissed."""
        if self._has_only(DeadLetter.State.OPEN):
            return int(self.result_count)
        return int(self.queryset.filter(state=DeadLetter.State.OPEN).count())

    @property
    def only_closed(self) -> bool:
        return self._has_only(*CLOSED)

    def _has_only(self, *states: str) -> bool:
        (spec,) = (spec for spec in self.filter_specs if isinstance(spec, filters.StateFilter))
        return set(spec.values) <= set(states)


class DeadLetterAdmin(ReadOnlyAdmin):
    list_display = ["number", "task_name", "reason", "category", "state_badge", "died"]
    list_filter = filters.OF_LETTERS
    search_fields = ["reason"]
    search_help_text = _(
        "Narrow this list by an id, a key, a reason, a tag, a task or an argument."
    )
    ordering = ["-died_at"]
    change_list_template = "django_deadletter/letters.html"
    detail_template = "letter.html"
    console_actions = [
        ReplayAction,
        DismissAction,
        ResolveAction,
        ReopenAction,
        SettleAction,
        EditAction,
        RevealAction,
        AssignAction,
        NoteAction,
        CorrectAction,
        RenamedAction,
        SupplyEventAction,
        UndoAction,
    ]

    @admin.display(description=_("task"), ordering="task")
    def task_name(self, letter: DeadLetter) -> str:
        return task_name(letter.task)

    @admin.display(description=_("state"), ordering="state")
    def state_badge(self, letter: DeadLetter) -> str:
        return badge(letter.state, letter.get_state_display())

    @admin.display(description=_("died"), ordering="died_at")
    def died(self, letter: DeadLetter) -> str:
        return time_cell(letter.died_at)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[lists.ConsoleChangeList]:
        return _LetterChangeList

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[DeadLetter], search_term: str
    ) -> tuple[QuerySet[DeadLetter], bool]:
        if not search_term:
            return queryset, False
        found = search.Search(search_term)
        letters = found.letters(queryset)
        if found.skipped_arguments:
            text = gettext(
                "Many dead letters may have this among their arguments, and only the newest "
                "%(count)s were compared."
            )
            self.message_user(request, text % {"count": arguments.MOST_COMPARED}, messages.WARNING)
        return letters, False

    def get_urls(self) -> list[URLPattern]:
        ours = []
        for name, view in (("search", search_page), ("export", download)):
            guarded = self.guarded(partial(view, self))
            ours.append(path(f"{name}/", guarded, name=f"django_deadletter_deadletter_{name}"))
        return ours + super().get_urls()

    def detail_context(self, request: HttpRequest, obj: DeadLetter) -> dict[str, Any]:
        (verdict,) = starting.preview(replays.letters([obj.pk])).verdicts
        hide_entries(request.user, [verdict])
        may = self.offered_actions(request, obj)
        bad_data = obj.category == Category.INVALID_INPUT and verdict.cause is Cause.NOT_RETRYABLE
        job = Job.objects.get(pk=obj.job_id)
        undo_jobs = visible(request.user, undoing.undo_jobs(job)).only("state")
        return {
            "awaited": late_events.awaited(obj),
            "is_undoable": undoing.has_undo_tasks(job),
            "undo_jobs": undo_jobs[:_UNDO_JOBS_SHOWN],
            **refusals.handover(obj, verdict, may),
            **job_context(request, job),
            "letter": obj,
            "fix_first": bad_data and may["edit"],
            "now": results.moment(db.now()),
            "verdict": verdict,
            "next_steps": next_steps.for_letter(obj, verdict),
            "gave_up": next_steps.why_it_gave_up(obj, job),
            "group_size": self.get_queryset(request)
            .filter(fingerprint=obj.fingerprint, state=DeadLetter.State.OPEN)
            .count(),
            "in_doubt": any(effect.in_doubt for effect in verdict.effects),
            "needs_person": any(effect.needs_person for effect in verdict.effects),
            "is_correctable": corrections.correctable(obj).exists(),
            "lacks_result": next_steps.lacks_result(obj) and verdict.cause,
            "differences": next_steps.differences(obj),
            "may": may,
        }
