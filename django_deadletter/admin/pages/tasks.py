"""The list of tasks with their recent work, and the page of one task."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from django.core.paginator import Paginator
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core.figures import interval, rate
from ...models import Key
from ...monitoring import trends, waits
from ...monitoring.inspection import policies
from ...monitoring.tasks import Backlog, History, backlogs, percentile, uncounted_since
from ...policy.definitions import define, find_definition
from ...policy.names import declared_tasks
from ...services import pausing, roles
from ...store.activity import SPANS, Activity
from .. import refreshing
from ..base import ReadOnlyAdmin, task_name
from . import charts

_A_PAGE = 50
_SPAN_LABELS = {"hour": _("Last hour"), "day": _("Last 24 hours"), "week": _("Last 7 days")}


@dataclass
class Row:
    """A task's figures. `activity` is None if the user may see only some of its jobs."""

    name: str
    activity: Activity | None
    backlog: Backlog
    holds: list[waits.Hold]
    seconds: float

    @property
    def label(self) -> str:
        return task_name(self.name)

    @property
    def throughput(self) -> str:
        return rate(self.activity.done, self.seconds) if self.activity else ""

    @cached_property
    def times(self) -> dict[str, float | None]:
        return _times(self.activity or Activity())


# What the columns sort by, largest first. Rows that are equal stay in the order of their names.
_ORDERS: dict[str, Callable[[Row], float]] = {
    "name": lambda row: 0,
    "done": lambda row: row.activity.done if row.activity else -1,
    "failed": lambda row: (
        row.activity.failed / (row.activity.attempts or 1) if row.activity else -1
    ),
    "wait": lambda row: row.times["wait_p95"] or 0,
    "run": lambda row: row.times["run_p95"] or 0,
    "backlog": lambda row: row.backlog.due,
    "letters": lambda row: row.backlog.open_letters,
}


class TaskAdmin(ReadOnlyAdmin):
    list_display_links = []
    view_permission = "view_job"

    def get_urls(self) -> list[URLPattern]:
        return [
            path("", self.guarded(self.tasks), name="django_deadletter_taskactivity_changelist"),
            # The name is a parameter, because another system's task may be called anything.
            path("task/", self.guarded(self.task), name="django_deadletter_taskactivity_task"),
        ]

    def tasks(self, request: HttpRequest) -> HttpResponse:
        now, text = trends.now(), request.GET.get("q", "").strip()
        history, context = _history(request, now)
        by_task, waiting = history.by_task(), backlogs(request.user)
        declared = {name: task for name, task in declared_tasks().items() if history.covers(name)}
        words = text.casefold().split()
        known = sorted({*declared, *by_task, *waiting})
        names = [name for name in known if all(word in name.casefold() for word in words)]

        holds_of, rows = _Holds(history), []
        for name in names:
            activity = by_task.get(name, Activity()) if history.covers(name) else None
            backlog = waiting.get(name, Backlog())
            holds = holds_of.task(name, backlog, declared.get(name))
            rows.append(Row(name, activity, backlog, holds, history.seconds))
        order = request.GET["o"] if request.GET.get("o") in _ORDERS else "done"
        rows.sort(key=_ORDERS[order], reverse=True)

        if any(row.activity for row in rows):
            periods = history.by_period(names if words else None)
            context["charts"] = [
                charts.attempts(gettext("Attempts"), history, periods),
                charts.failure_share(history, periods),
            ]
        page = Paginator(rows, _A_PAGE).get_page(request.GET.get("page"))
        context |= {"page": page, "order": order, "text": text}
        return self.page(request, "tasks/list.html", gettext("Tasks"), context)

    def task(self, request: HttpRequest) -> HttpResponse:
        now, name = trends.now(), request.GET.get("name", "")
        history, context = _history(request, now)
        if "\0" in name or not history.covers(name):
            raise Http404
        declared, backlog = declared_tasks().get(name), backlogs(request.user, name).get(name)
        # Finding the definition imports the name, so it has to be more than typed text.
        if not (declared or backlog or history.has_any_of(name)):
            raise Http404
        definition, backlog = find_definition(name), backlog or Backlog()
        whole, periods = history.of_task(name)
        holds = _Holds(history).task(name, backlog, declared)
        names, peaks = charts.period_names(history), history.backlog_peaks(name, backlog)
        context |= {
            "row": Row(name, whole, backlog, holds, history.seconds),
            "charts": [
                charts.attempts(gettext("Attempts"), history, periods),
                charts.failure_share(history, periods),
                charts.times(gettext("Wait"), history, [period.waits for period in periods]),
                charts.times(gettext("Run time"), history, [period.runs for period in periods]),
                charts.backlog(history, peaks),
            ],
            "periods": [
                (time, period, _times(period), peak)
                for time, period, peak in zip(names, periods, peaks, strict=True)
                if period.waits or any(peak or ())
            ],
            # Plain values only, because a template calls any function that it looks at.
            "is_loaded": definition.function is not None,
            "current_name": definition.name,
            "queue": declared and declared.queue_name,
            "priority": declared and declared.priority,
            "options": list(policies.describe(definition)),
            "may_pause": not any(hold.kind == "task" for hold in holds)
            and pausing.permitted(request.user, Key.Kind.TASK_PAUSE, [name]),
        }
        return self.page(request, "tasks/task.html", name.rpartition(".")[2], context)


def _history(request: HttpRequest, now: datetime) -> tuple[History, dict[str, Any]]:
    """Return the history of the span that was asked for, and what both pages say about it."""
    span = request.GET["span"] if request.GET.get("span") in SPANS else "hour"
    history = History(request.user, SPANS[span], now)
    return history, {
        **refreshing.context(request, now),
        "span": span,
        "span_label": _SPAN_LABELS[span],
        "spans": _SPAN_LABELS,
        "may_view_letters": roles.may(request.user, roles.VIEW),
        "history": history,
        "period": interval(history.span.seconds),
        "uncounted_since": uncounted_since(now),
    }


class _Holds:
    """The pauses and breakers in force, for the badges beside the tasks' names."""

    def __init__(self, history: History) -> None:
        self._in_force = waits.InForce()
        tripped = (
            hold for hold in self._in_force.holds if hold.outage and hold.key.scope == "task"
        )
        # For someone who sees only some of a task's jobs, its breaker may be another tenant's.
        self._breakers = {hold.name: hold for hold in tripped if history.covers(hold.name)}

    def task(self, name: str, backlog: Backlog, declared: Any) -> list[waits.Hold]:
        """Return one hold of each kind that keeps some of the task's jobs from starting."""
        queues = backlog.queues | {declared.queue_name if declared else ""}
        limits = define(declared).policy.limits if declared and self._in_force.holds else ""
        subjects = (waits.Subject(name, queue, "", limits, is_retry=True) for queue in queues)
        found = {hold.kind: hold for each in subjects for hold in self._in_force.on(each)}
        if name in self._breakers:
            found["breaker"] = self._breakers[name]
        return sorted(found.values(), key=lambda hold: (hold.kind == "breaker", hold.kind))


def _times(activity: Activity) -> dict[str, float | None]:
    histograms = {"wait": activity.waits, "run": activity.runs}
    return {
        f"{name}_p{percent}": percentile(histogram, percent)
        for name, histogram in histograms.items()
        for percent in (50, 95)
    }
