"""Periodic tasks, with their last and next runs, and what holds them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from django.db.models import Max, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from ...core.figures import interval
from ...core.timings import timings
from ...models import Job, Schedule
from ...monitoring import trends, waits
from ...monitoring.inspection import next_steps
from ...policy.names import declared_tasks
from ...services import redacted, roles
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
        jobs = visible(request.user, Job.objects.defer(*redacted.LARGE_FIELDS))
        last = jobs.in_bulk([schedule.job_id for schedule in schedules if schedule.job_id])
        earlier, in_force = _earlier_runs(jobs, last.values()), waits.InForce()
        queues = {name: task.queue_name for name, task in declared_tasks().items()}
        rows = []
        for schedule in schedules:
            job = last.get(schedule.job_id)
            queue = queues.get(schedule.task, job.queue if job else "")
            limits = (job.limit_digest, job.limits) if job else ("", "")
            holds = in_force.on(waits.Subject(schedule.task, queue, *limits))
            ran = job and (job.started_at or earlier.get(job.task))
            held = {"ran": ran, "holds": holds, "held": next_steps.for_holds(holds)}
            rows.append(_row(schedule, job, now) | held)
        is_narrowed = roles.whole_tasks(request.user, roles.VIEW) is not None
        context = {"rows": rows, "now": now, "is_narrowed": is_narrowed}
        return self.page(request, "schedules.html", _("Schedules"), context)


def _earlier_runs(jobs: QuerySet[Job], latest: Iterable[Job]) -> dict[str, datetime]:
    """Return when each task last began to run, for those whose latest job has not."""
    tasks = [job.task for job in latest if not job.started_at]
    return dict(jobs.filter(task__in=tasks).values_list("task").annotate(Max("started_at")))


def _row(schedule: Schedule, job: Job | None, now: datetime) -> dict[str, Any]:
    long_ago = now.timestamp() - timings().schedule_unseen
    return {
        "schedule": schedule,
        "name": task_name(schedule.task),
        "every": interval(schedule.every),
        "job": job,
        "tick": schedule.last_at and datetime.fromtimestamp(schedule.last_at, UTC),
        "next": datetime.fromtimestamp(schedule.next_at, UTC),
        "is_unattended": schedule.seen_at < long_ago,
        "is_overdue": schedule.next_at < long_ago,
    }
