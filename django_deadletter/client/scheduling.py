"""Storing a named schedule. Its call is checked as at enqueue, so that its ticks will fit."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..core.compat import Task
from ..errors import UnknownTask
from ..models import Schedule
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..policy import names
from ..policy.definitions import define
from ..policy.schedules import Timetable
from ..store import schedules
from . import calls, new_jobs

# What `Task.using` can change for every tick.
_USING = ("queue_name", "priority", "backend")


def checked_name(name: object) -> str:
    return calls.stripped_name(name, "A schedule's")


def columns_for(task: "Task[Any, Any]", arguments: Arguments) -> dict[str, Any]:
    """Return the columns that store a call, or raise what `enqueue` would."""
    if task.run_after:
        raise ValueError("A schedule says when its task runs, so the task cannot have run_after.")
    names.check_runs_as_declared(task)
    definition = define(task)
    job, declared = new_jobs.maker(definition)(arguments), names.find_task(definition.name)
    # Only what differs is stored, so that the ticks follow later changes to the task.
    using = {k: getattr(task, k) for k in _USING if getattr(task, k) != getattr(declared, k)}
    return {
        "task": definition.name,
        "owner": definition.policy.owner,
        "task_version": definition.policy.version,
        "payload": job.payload,
        "secrets": job.secrets,
        "using": using,
    }


def store(
    name: str, task: "Task[Any, Any]", timetable: Timetable, kwargs: Mapping[str, Any]
) -> None:
    """Add or change a schedule. If it is as given already, nothing is written or locked."""
    arguments = new_jobs.with_parent_secrets(define(task).arguments((), kwargs))
    columns = columns_for(task, arguments) | {"runs_left": None}
    row = Schedule.objects.filter(name=name).first()
    if not (row and schedules.has_timetable(row, timetable) and _has(row, columns)):
        schedules.put(name, timetable, columns)


def _has(row: Schedule, columns: Mapping[str, Any]) -> bool:
    if all(getattr(row, name) == value for name, value in columns.items() if name != "secrets"):
        # No two encrypted texts are alike, and the old one's key may be gone.
        with suppress(UnknownTask):
            old, new = (encoding.load(text) for text in (row.secrets, columns["secrets"]))
            return encoding.to_json(old) == encoding.to_json(new)
    return False
