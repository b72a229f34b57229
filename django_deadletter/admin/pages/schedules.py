"""Schedules, with their last and next runs, and what holds them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from django.db.models import Max, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.http import urlencode
from django.utils.translation import gettext as _

from ...core.figures import interval
from ...core.text import as_json, storable
from ...core.timings import timings
from ...models import AuditEvent, Job, Schedule
from ...monitoring import trends, waits
from ...monitoring.inspection import next_steps
from ...policy.names import declared_tasks
from ...services import redacted, roles, scheduling
from ...services.visibility import visible
from ..actions import schedules as actions
from ..base import KEPT, ReadOnlyAdmin, task_name

_A_PAGE = 50
_MOST_WORDS = 10
_ENTRIES_SHOWN = 10
_AUDITED = [action for action in AuditEvent.Action.values if action.endswith("_schedule")]
_STATES = {
    "off": Q(is_on=False),
    # The first condition is the one that has an index.
    "failing": Q(seen_at__isnull=False) & ~Q(problem=""),
}


class ScheduleAdmin(ReadOnlyAdmin):
    list_display_links = []
    view_permission = "view_job"
    detail_template = "schedules/schedule.html"
    console_actions = [
        actions.AddAction,
        actions.EditAction,
        actions.SwitchOffAction,
        actions.SwitchOnAction,
        actions.RunAction,
        actions.DeleteAction,
    ]

    def get_urls(self) -> list[URLPattern]:
        name = "django_deadletter_schedule_change"
        return [
            path("", self.guarded(self.schedules), name=f"{name}list"),
            path("<object_id>/change/", self.guarded(self.change_view), name=name),
            *self.action_urls(),
        ]

    def schedules(self, request: HttpRequest) -> HttpResponse:
        """
        List the declared schedules, and then the named ones.

        A page begins after a name and nothing is counted, so each costs the same.
        """
        query, after, state = (
            storable(request.GET.get(name, ""), 1000).strip() for name in ("q", "after", "state")
        )
        everything = self.get_queryset(request).defer("payload", "secrets")
        found = everything.filter(_STATES.get(state, Q()))
        for word in query.split()[:_MOST_WORDS]:
            found = found.filter(Q(name__icontains=word) | Q(task__icontains=word))
        declared = [] if after else list(found.filter(name=None).order_by("task"))
        named = list(found.filter(name__gt=after).order_by("name")[: _A_PAGE + 1])
        filters = {name: value for name, value in (("q", query), ("state", state)) if value}
        has_more = len(named) > _A_PAGE
        context = {
            "rows": _rows(request, declared + named[:_A_PAGE]),
            "query": query,
            "state": state if state in _STATES else "",
            "first_page": f"?{urlencode(filters)}" if after else "",
            "next_page": has_more and f"?{urlencode({**filters, 'after': named[-2].name or ''})}",
            "kept": f"?{urlencode({KEPT: request.GET.urlencode()})}" if request.GET else "",
            "has_failing": everything.filter(_STATES["failing"]).exists(),
            "may_add": scheduling.tasks_for(request.user),
            "is_narrowed": roles.whole_tasks(request.user, roles.VIEW) is not None,
        }
        return self.page(request, "schedules/list.html", _("Schedules"), context)

    def title_of(self, obj: Schedule) -> str:
        return str(obj)

    def detail_context(self, request: HttpRequest, obj: Schedule) -> dict[str, Any]:
        [row] = _rows(request, [obj])
        # A tag covers a schedule's last job, and its arguments may have changed since that.
        tasks = roles.whole_tasks(request.user, roles.VIEW)
        shows_arguments = obj.name and (tasks is None or obj.task in tasks)
        entries = AuditEvent.objects.filter(action__in=_AUDITED, details__schedule=obj.name)
        shows_entries = obj.name and roles.may(request.user, "view_auditevent")
        return {
            "schedule": obj,
            "every": row["every"],
            "row": row,
            "runs": obj.is_running and actions.as_times(scheduling.next_runs(obj), obj.zone),
            "arguments": shows_arguments and as_json(scheduling.shown_arguments(obj), indent=2),
            "entries": shows_entries
            and visible(request.user, entries).order_by("-pk")[:_ENTRIES_SHOWN],
            "may": self.offered_actions(request, obj),
            "is_schedulable": scheduling.is_schedulable(obj.task),
        }


def _rows(request: HttpRequest, schedules: list[Schedule]) -> list[dict[str, Any]]:
    now = trends.now()
    jobs = visible(request.user, Job.objects.defer(*redacted.LARGE_FIELDS))
    last = jobs.in_bulk([schedule.job_id for schedule in schedules if schedule.job_id])
    # A named schedule shares its task with others, so only its own last job says when it ran.
    of_declared = [last[s.job_id] for s in schedules if not s.name and s.job_id in last]
    earlier, in_force = _earlier_runs(jobs, of_declared), waits.InForce()
    queues = {name: task.queue_name for name, task in declared_tasks().items()}
    rows = []
    for schedule in schedules:
        job = last.get(schedule.job_id)
        queue = queues.get(schedule.task, job.queue if job else "")
        queue = (schedule.using or {}).get("queue_name", queue)
        limits = (job.limit_digest, job.limits) if job else ("", "")
        holds = in_force.on(waits.Subject(schedule.task, queue, *limits))
        ran = job and (job.started_at or (not schedule.name and earlier.get(job.task)))
        held = {"ran": ran, "holds": holds, "held": next_steps.for_holds(holds)}
        rows.append(_row(schedule, job, now) | held)
    return rows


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
        "is_unattended": not schedule.name and (schedule.seen_at or 0.0) < long_ago,
        "is_overdue": schedule.next_at < long_ago,
    }
