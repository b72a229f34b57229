"""Schedules that are set at run time, such as one for each customer."""

from collections.abc import Mapping
from datetime import timedelta, tzinfo
from typing import Any

from .core.compat import Task
from .policy.schedules import timetable

__all__ = ["remove", "set"]

# A tasks module may import this one before the models are loaded, so their imports are late.


def set(
    name: str,
    task: "Task[Any, Any]",
    *,
    cron: str | None = None,
    every: float | timedelta | None = None,
    timezone: str | tzinfo | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """
    Add the schedule with this name, or change it, in the caller's transaction.

    Setting the same again changes nothing. One that a person has switched off stays off.
    """
    from .client import scheduling

    name = scheduling.checked_name(name)
    kwargs = {} if kwargs is None else kwargs
    try:
        if not isinstance(task, Task):
            raise TypeError(f"Expected a function that has @task, got {task!r}.")
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise TypeError("kwargs is a dictionary of keyword arguments.")
        ticks = timetable({"cron": cron, "every": every, "timezone": timezone})
        scheduling.store(name, task, ticks, kwargs)
    except Exception as error:
        error.add_note(f"While setting the schedule {name!r}. Nothing was stored.")
        raise


def remove(name: str) -> bool:
    """Delete a schedule in the caller's transaction, and return whether there was one."""
    from .client import scheduling
    from .models import Schedule

    return bool(Schedule.objects.filter(name=scheduling.checked_name(name)).delete()[0])
