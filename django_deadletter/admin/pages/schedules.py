"""Periodic tasks, with their last and next runs."""

from datetime import UTC, datetime, timedelta
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from ...core.timings import timings
from ...models import Job, Schedule
from ...monitoring import trends
from ...services.visibility import visible
from ..base import ReadOnlyAdmin, task_name


class ScheduleAdmin(ReadOnlyAdmin):
    list_display_links = []
    view_permission = "view_job"

    def get_urls(self) -> list[URLPattern]:
        view = self.guarded(self.schedules)
        return [path("", view, name="django_deadletter_schedule_changelist")]

    def schedules(self, request: HttpRequest) -> HttpResponse:
        now, schedules = trends.now(), list(self.get_queryset(request).order_by("task"))
        jobs = visible(request.user, Job.objects.only("state"))
        last = jobs.in_bulk([schedule.job_id for schedule in schedules if schedule.job_id])
        rows = [_row(schedule, last.get(schedule.job_id), now) for schedule in schedules]
        return self.page(request, "schedules.html", _("Schedules"), {"rows": rows, "now": now})


def _row(schedule: Schedule, job: Job | None, now: datetime) -> dict[str, Any]:
    long_ago = now.timestamp() - timings().schedule_unseen
    return {
        "schedule": schedule,
        "name": task_name(schedule.task),
        "every": timedelta(seconds=schedule.every),
        "job": job,
        "last": schedule.last_at and datetime.fromtimestamp(schedule.last_at, UTC),
        "next": datetime.fromtimestamp(schedule.next_at, UTC),
        "is_unattended": schedule.seen_at < long_ago,
        "is_overdue": schedule.next_at < long_ago,
    }
