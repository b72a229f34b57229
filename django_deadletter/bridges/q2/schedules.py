"""Moves django-q2's schedules here, and finds those that run in both systems."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from django.db import Error, router
from django.db.transaction import atomic
from django_q.conf import Conf
from django_q.models import Schedule as Q2Schedule

from ...client import calls, scheduling, ticks
from ...core.compat import InvalidTask, Task
from ...core.text import one_line
from ...errors import UnknownTask
from ...models import Schedule
from ...models.base import as_aware
from ...payloads import encoding
from ...payloads.arguments import Arguments
from ...payloads.redaction import Redactor
from ...policy.definitions import define
from ...policy.names import find_task
from ...store import db, schedules
from .schedule_rows import CannotCarry, call_of, timetable_of

_PREFIX = "q2:"
_IMPORTED = re.compile(rf"{_PREFIX}(\d+)(?: |$)")
# Without these options a schedule would do less than it does in django-q2.
_NEEDED = {"hook", "chain", "iter_count"}


class ImportResult(NamedTuple):
    id: int
    # The name that it has or would have here.
    name: str
    # "imported", "known", "stopped" or "left_out".
    kind: str
    # Why it was left out, or what differs for one that was imported.
    why: str = ""


class _Here:
    """The schedules that were here before, by which a row of django-q2 is known to run twice."""

    def __init__(self) -> None:
        names = Schedule.objects.filter(name__startswith=_PREFIX).values_list("name", "check_at")
        found = ((_IMPORTED.match(name or ""), check_at) for name, check_at in names)
        # Whether each imported one still runs, by its id in django-q2.
        self.imported = {int(match[1]): check_at is not None for match, check_at in found if match}
        self._calls: dict[str, dict[str, str]] = {}

    @cached_property
    def _ids(self) -> set[int]:
        return set(Q2Schedule.objects.values_list("pk", flat=True))

    def twin_of(self, row: Q2Schedule) -> str:
        """Return, in words, what does this row's work here, or "" if nothing does."""
        if self.imported.get(row.pk):
            return "it was imported, and has been started again in django-q2"
        with suppress(UnknownTask, TypeError, ValueError):
            task, call = find_task(row.func.strip()), call_of(row)
            if define(task).policy.schedule and not (call.args or call.kwargs):
                return "its task declares a schedule"
            arguments = define(task).arguments(call.args, call.kwargs)
            if name := self._calls_of(task).get(_as_text(arguments)):
                return f"the schedule {name!r} has the same task and arguments"
        return ""

    def _calls_of(self, task: "Task[Any, Any]") -> dict[str, str]:
        if task.module_path not in self._calls:
            calls = self._calls[task.module_path] = {}
            rows = Schedule.objects.filter(task__in=define(task).names).exclude(check_at=None)
            for name, *stored in rows.values_list("name", "payload", "secrets"):
                # Two rows of django-q2 may well make one call at different times.
                match = _IMPORTED.match(name or "")
                if not (match and int(match[1]) in self._ids):
                    calls[_as_text(Arguments.load_what_can_be(*map(str, stored)))] = str(name)
        return self._calls[task.module_path]


def _as_text(arguments: Arguments) -> str:
    return encoding.to_json(sorted(arguments.by_name().items()))


def count() -> int:
    return int(Q2Schedule.objects.count())


def running_in_both() -> Iterator[tuple[int, str]]:
    """Yield the id of each schedule of django-q2 that also runs here, and how that is known."""
    here = _Here()
    for row in Q2Schedule.objects.exclude(repeats=0).exclude(next_run=None).order_by("pk"):
        if twin := here.twin_of(row):
            yield row.pk, twin


def import_schedules(dry_run: bool) -> Iterator[ImportResult]:
    """Import each schedule that can be, stop it in django-q2, and yield what became of it."""
    here, alias = _Here(), router.db_for_write(Q2Schedule)
    for pk in list(Q2Schedule.objects.order_by("pk").values_list("pk", flat=True)):
        # django-q2's scheduler takes the same lock, so no run falls between the two systems. With
        # two databases ours commits first: a crash then leaves a twin, which is reported.
        with db.transaction() if alias == db.connection().alias else atomic(using=alias):
            row = Q2Schedule.objects.using(alias).select_for_update().filter(pk=pk).first()
            result = row and _import(row, here, dry_run)
        if result:
            yield result


def _import(row: Q2Schedule, here: _Here, dry_run: bool) -> ImportResult:
    name = one_line(f"{_PREFIX}{row.pk} {row.name or ''}".strip(), calls.LONGEST_NAME)
    if row.repeats == 0 or row.next_run is None:
        return ImportResult(row.pk, name, "known" if row.pk in here.imported else "stopped")
    try:
        if twin := here.twin_of(row):
            raise CannotCarry(f"it runs in both systems, because {twin}. Stop one of the two")
        if row.pk in here.imported:
            raise CannotCarry("it was imported before, and does not run here. Delete that first")
        return ImportResult(row.pk, name, "imported", "; ".join(_move(row, name, dry_run)))
    except CannotCarry as error:
        return ImportResult(row.pk, name, "left_out", str(error))


def _move(row: Q2Schedule, name: str, dry_run: bool) -> list[str]:
    """Make a schedule of a row and stop the row. Return what will be different."""
    call, (timetable, notes) = call_of(row), timetable_of(row)
    options = {option: value for option, value in call.options.items() if value is not None}
    if needed := sorted(_NEEDED & options.keys()):
        raise CannotCarry(f"it has the option {needed[0]}. Do that work in the task instead")
    if row.intended_date_kwarg:
        raise CannotCarry("it has intended_date_kwarg. Read current_job().scheduled_at instead")
    task = _task_for(row.func.strip(), options.pop("cluster", options.pop("broker_name", None)))
    try:
        columns = scheduling.columns_for(task, define(task).arguments(call.args, call.kwargs))
    except Exception as error:
        if isinstance(error, Error) and db.is_outage(error):
            raise
        raise CannotCarry(f"its arguments do not fit: {Redactor().brief(error)}") from None
    if options:
        notes.append(
            f"its task's policy replaces the options {', '.join(sorted(map(str, options)))}"
        )
    repeats = row.repeats if row.repeats > 0 else None
    columns["runs_left"] = 1 if row.schedule_type == Q2Schedule.ONCE else repeats
    if not dry_run:
        with db.transaction():
            schedules.add(name, timetable, columns, first=as_aware(row.next_run).timestamp())
        Q2Schedule.objects.using(row._state.db).filter(pk=row.pk).update(repeats=0)
    return notes


def _task_for(function: str, cluster: str | None) -> "Task[Any, Any]":
    try:
        task = ticks.task_of(Schedule(task=function))
    except (UnknownTask, InvalidTask) as error:
        problem = Redactor().brief(error.__cause__ or error)
        raise CannotCarry(f"{one_line(function)} is not a task of ours yet ({problem})") from None
    try:
        return task.using(queue_name=cluster) if cluster and cluster != Conf.PREFIX else task
    except InvalidTask:
        raise CannotCarry(f"its cluster {cluster!r} is not among the backend's QUEUES") from None
