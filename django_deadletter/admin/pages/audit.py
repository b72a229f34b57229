"""The audit log, and the page of one entry."""

from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.text import Truncator, smart_split
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ...client.results import moment
from ...core.figures import number
from ...models import AuditEvent, AuditSubject
from ...monitoring.inspection import search, timeline
from ...store import audit
from .. import lists
from ..base import ReadOnlyAdmin, task_name, time_cell

_SUBJECTS_SHOWN = 100
_MOST_WORDS = 10


class _AuditChangeList(lists.ConsoleChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        # Reading the queryset fills its cache, so the list draws these very objects.
        events = audit.with_replays(self.result_list)
        subjects = AuditSubject.objects.filter(event__in=[e.pk for e in events if e.count == 1])
        by_event = {subject.event_id: subject for subject in subjects}
        for event in events:
            vars(event)["only_subject"] = by_event.get(event.pk)


class AuditEventAdmin(ReadOnlyAdmin):
    list_display = ["time", "actor", "what", "about", "short_reason"]
    list_display_links = ["time"]
    list_filter = ["action", "at"]
    search_fields = ["actor", "reason"]
    search_help_text = _(
        "A person, a task, a queue, words of a reason, or an id: 12, letter:12 or job:12."
    )
    detail_template = "audit_entry.html"

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[lists.ConsoleChangeList]:
        return _AuditChangeList

    @admin.display(description=_("time"), ordering="at")
    def time(self, event: AuditEvent) -> str:
        return time_cell(event.at)

    @admin.display(description=_("action"), ordering="action")
    def what(self, event: AuditEvent) -> str:
        return f"{event.label} ({event.caveat})" if event.caveat else event.label

    @admin.display(description=_("about"))
    def about(self, event: Any) -> str:
        details = event.details
        tasks = [details["task"]] if details.get("task") else sorted(event.tasks)
        if job_id := details.get("job"):
            named = gettext("Job %(id)s") % {"id": job_id}
        elif count := details.get("jobs"):
            named = gettext("%(count)s jobs") % {"count": number(count)}
        elif details.get("key") or details.get("schedule"):
            named = details.get("key") or details["schedule"]
        elif subject := event.only_subject:
            named = gettext("Dead letter %(id)s") % {"id": subject.letter_id}
            tasks = [subject.task]
        elif details.get("queue") or details.get("service") or details.get("task"):
            return details.get("queue") or details.get("service") or task_name(details["task"])
        else:
            text = ngettext("%(count)s dead letter", "%(count)s dead letters", event.count)
            named = text % {"count": number(event.count)}
        if len(tasks) > 1:
            return format_html("{}<br>{}", named, _("of %(count)s tasks") % {"count": len(tasks)})
        return format_html("{}<br>{}", named, task_name(tasks[0])) if tasks else named

    @admin.display(description=_("reason"))
    def short_reason(self, event: AuditEvent) -> str:
        return Truncator(event.reason).chars(200)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[AuditEvent], search_term: str
    ) -> tuple[QuerySet[AuditEvent], bool]:
        words = [word.strip("\"'") or word for word in smart_split(search_term)]
        by_text = queryset.filter(*map(_mentions, words[:_MOST_WORDS]))
        if not (ids := search.Search(search_term).ids):
            return by_text, False
        about = Q(job_id__in=[ids.get("job")]) | Q(letter_id__in=[ids.get("letter")])
        by_id = queryset.filter(pk__in=AuditSubject.objects.filter(about).values("event"))
        # A bare number may also be a ticket that a reason names.
        return (by_id if len(ids) == 1 else by_id | by_text), False

    def detail_context(self, request: HttpRequest, obj: AuditEvent) -> dict[str, Any]:
        subjects = AuditSubject.objects.filter(event=obj).order_by("letter_id", "job_id")
        audit.with_replays([obj])
        count = obj.bulk.done if obj.bulk else obj.count
        return {
            "event": obj,
            "action": self.what(obj),
            "count": count,
            "is_live": obj.bulk and not obj.bulk.finished_at,
            "changes": timeline.changes_of(obj),
            "answer": timeline.answer_of(obj),
            "until": (until := obj.details.get("until")) and moment(until),
            "subjects": subjects[:_SUBJECTS_SHOWN],
            "more": max(0, obj.details.get("jobs", count) - _SUBJECTS_SHOWN),
        }


def _mentions(word: str) -> Q:
    """Match the entries that have this word in their actor, reason, queue or any of their tasks."""
    own = Q(actor__icontains=word) | Q(reason__icontains=word)
    if word.isdecimal():
        return own
    of_task = AuditSubject.objects.filter(task__icontains=word).values("event")
    return (
        own
        | Q(details__queue__icontains=word)
        | Q(details__key__icontains=word)
        | Q(details__schedule__icontains=word)
        | Q(pk__in=of_task)
    )
