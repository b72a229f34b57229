"""The audit log, and the page of one entry."""

from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ...client.results import moment
from ...models import AuditEvent, AuditSubject
from ...monitoring.inspection import search, timeline
from ..base import ReadOnlyAdmin, time_cell

_SUBJECTS_SHOWN = 100


class AuditEventAdmin(ReadOnlyAdmin):
    list_display = ["time", "actor", "action", "about", "short_reason"]
    list_display_links = ["time"]
    list_filter = ["action", "at"]
    search_fields = ["actor", "reason"]
    search_help_text = _("A name, words of a reason, or an id: 12, letter:12 or job:12.")
    detail_template = "audit_entry.html"

    @admin.display(description=_("time"), ordering="at")
    def time(self, event: AuditEvent) -> str:
        return time_cell(event.at)

    @admin.display(description=_("about"))
    def about(self, event: AuditEvent) -> str:
        if job_id := event.details.get("job"):
            return gettext("Job %(id)s") % {"id": job_id}
        text = ngettext("%(count)s dead letter", "%(count)s dead letters", event.count)
        named = event.details.get("queue") or event.details.get("task")
        return named or text % {"count": event.count}

    @admin.display(description=_("reason"))
    def short_reason(self, event: AuditEvent) -> str:
        return Truncator(event.reason).chars(200)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[AuditEvent], search_term: str
    ) -> tuple[QuerySet[AuditEvent], bool]:
        by_text = super().get_search_results(request, queryset, search_term)[0]
        if not (ids := search.Search(search_term).ids):
            return by_text, False
        about = Q(job_id__in=[ids.get("job")]) | Q(letter_id__in=[ids.get("letter")])
        by_id = queryset.filter(pk__in=AuditSubject.objects.filter(about).values("event"))
        # A bare number may also be a ticket that a reason names.
        return (by_id if len(ids) == 1 else by_id | by_text), False

    def detail_context(self, request: HttpRequest, obj: AuditEvent) -> dict[str, Any]:
        subjects = AuditSubject.objects.filter(event=obj).order_by("letter_id")[:_SUBJECTS_SHOWN]
        return {
            "event": obj,
            "changes": timeline.changes_of(obj),
            "answer": timeline.answer_of(obj),
            "until": (until := obj.details.get("until")) and moment(until),
            "subjects": subjects,
            "more": max(0, obj.count - _SUBJECTS_SHOWN),
        }
