"""Keeps django-q2's "Resubmit" from running a dead letter's task again and leaving it open."""

from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django_q import admin as theirs

from ...models import Job
from .packages import SOURCE


@admin.action(description=theirs.resubmit_task.short_description, permissions=["change"])
def resubmit_task(model_admin: Any, request: HttpRequest, queryset: QuerySet[Any]) -> None:
    chosen = list(queryset.values_list("pk", flat=True))
    jobs = Job.objects.filter(source=SOURCE, origin__in=chosen)
    ours = list(jobs.values_list("origin", flat=True))
    theirs.resubmit_task(model_admin, request, queryset.exclude(pk__in=ours))
    if ours:
        text = _("Not resubmitted, because they are replayed under Dead letters: %(count)d.")
        model_admin.message_user(request, text % {"count": len(ours)}, messages.WARNING)


theirs.FailAdmin.actions = [resubmit_task]
