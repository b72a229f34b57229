"""Reads a row of django-q2's `Schedule` as its scheduler would. Nothing in it is evaluated."""

import ast
import calendar
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from django.conf import settings
from django_q.conf import Conf
from django_q.models import Schedule as Q2Schedule

from ...models.base import as_aware
from ...policy.schedules import Timetable, timetable

_DAY = 86400
_MONTHS = {
    Q2Schedule.MONTHLY: 1,
    Q2Schedule.BIMONTHLY: 2,
    Q2Schedule.QUARTERLY: 3,
    Q2Schedule.YEARLY: 12,
}
# `async_task` takes these out of the keyword arguments. The scheduler gives `group` and `cluster`.
_OPTIONS = (
    *("hook", "save", "sync", "cached", "ack_failure", "iter_count", "iter_cached", "chain"),
    *("broker", "timeout", "task_name"),
)
_UNREADABLE = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)


class CannotCarry(ValueError):
    """The row cannot become a schedule here. The message says why, and quotes no argument."""


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # What is meant for django-q2 itself.
    options: dict[str, Any]


def call_of(row: Q2Schedule) -> Call:
    try:
        args = ast.literal_eval(text) if (text := (row.args or "").strip()) else ()
    except _UNREADABLE:
        raise CannotCarry("its args are not plain Python values") from None
    try:
        kwargs = _keywords((row.kwargs or "").strip())
        options = dict(kwargs.pop("q_options", {}))
    except _UNREADABLE:
        raise CannotCarry("its kwargs are not plain Python values by name") from None
    options |= {"hook": row.hook} if row.hook else {}
    options |= {"cluster": row.cluster} if row.cluster else {}
    options |= {k: kwargs.pop(k) for k in _OPTIONS if k in kwargs and k not in options}
    return Call(args if type(args) is tuple else (args,), kwargs, options)


def _keywords(text: str) -> dict[str, Any]:
    """Read `{"x": 1}` or `x=1`."""
    call = ast.parse(f"f({text}\n)", mode="eval").body
    if not isinstance(call, ast.Call) or len(call.args) + bool(call.keywords) > 1:
        raise ValueError
    named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    found: Any = ast.literal_eval(call.args[0]) if call.args else named
    if not isinstance(found, dict) or not all(isinstance(name, str) for name in found):
        raise ValueError
    return {str(name): value for name, value in found.items()}


def timetable_of(row: Q2Schedule) -> tuple[Timetable, list[str]]:
    """Return the timetable that goes on from the row's next run, and how its times will differ."""
    zone, kind = Conf.TIME_ZONE or settings.TIME_ZONE, row.schedule_type
    first = as_aware(row.next_run).astimezone(ZoneInfo(zone))
    intervals = {
        Q2Schedule.MINUTES: 60 * (row.minutes or 1),
        Q2Schedule.HOURLY: 3600,
        Q2Schedule.BIWEEKLY: 14 * _DAY,
        # Any interval would do for a single run.
        Q2Schedule.ONCE: _DAY,
    }
    notes = []
    if kind in intervals:
        if kind == Q2Schedule.BIWEEKLY:
            notes.append("it runs every 14 days exactly, so its hour moves when the clocks change")
        return Timetable(every=float(intervals[kind]), anchor=first.timestamp()), notes
    if kind == Q2Schedule.CRON:
        cron = row.cron or ""
    elif kind == Q2Schedule.DAILY:
        cron = f"{first.minute} {first.hour} * * *"
    elif kind == Q2Schedule.WEEKLY:
        cron = f"{first.minute} {first.hour} * * {first.isoweekday() % 7}"
    elif kind in _MONTHS:
        cron, notes = _monthly(first, _MONTHS[kind])
    else:
        raise CannotCarry(f"its type {kind!r} is unknown")
    try:
        return timetable({"cron": cron, "timezone": zone}), notes
    except ValueError as error:
        raise CannotCarry(str(error)) from None


def _monthly(first: datetime, step: int) -> tuple[str, list[str]]:
    months = [month for month in range(1, 13) if (month - first.month) % step == 0]
    # django-q2 moves to the last day of a month that is too short, and stays on that day.
    day = min(first.day, *(calendar.monthrange(2001, month)[1] for month in months))
    notes = [f"after its next run it keeps to day {day}, which all its months have"]
    listed = ",".join(map(str, months)) if step > 1 else "*"
    return f"{first.minute} {first.hour} {day} {listed} *", notes if day < first.day else []
