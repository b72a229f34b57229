"""Findings about named schedules that cannot run with the present code."""

from collections.abc import Iterator
from contextlib import nullcontext

from ...client import ticks
from ...core.conf import config
from ...errors import UnknownTask
from ...execution.dry_run import rolled_back
from ...models import Schedule
from ...payloads.arguments import Arguments
from ...payloads.redaction import Redactor
from ...policy.definitions import define, find_definition
from ...policy.names import find_task
from .context import BATCH, Context, Finding


def broken_schedules(context: Context) -> Iterator[Finding]:
    """Try each task's oldest and newest schedules, and some whose last tick failed."""
    running = Schedule.objects.exclude(check_at=None)
    failed = list(running.filter(seen_at__isnull=False).order_by("seen_at")[:BATCH])
    for task in _tasks():
        own = running.filter(task=task)
        sample = {*own.order_by("pk")[:BATCH], *own.order_by("-pk")[:BATCH]}
        sample |= {row for row in failed if row.task == task}
        problems = {str(row.name): why for row in sample if (why := _problem_of(row))}
        if names := sorted(problems):
            more = f" and {len(names) - 3:,} more of those checked" if len(names) > 3 else ""
            yield Finding(
                "error",
                "schedule_broken",
                task,
                f"Schedules cannot run with this code: {', '.join(names[:3])}{more}. "
                f"{problems[names[0]]}",
                "Give the task an alias or an upgrade function, or set these schedules again, "
                "switch them off or remove them.",
            )
    for name in config().SCHEDULABLE_TASKS:
        try:
            find_task(name)
        except UnknownTask as error:
            problem = f"It is in SCHEDULABLE_TASKS, but is not offered. {Redactor().brief(error)}"
            yield Finding("warning", "schedulable_missing", name, problem, "Correct the name.")


def _tasks() -> Iterator[str]:
    """Yield each task that has a schedule, with one look-up in the index for each."""
    names, task = Schedule.objects.order_by("task").values_list("task", flat=True), ""
    while task := names.filter(task__gt=task).first() or "":
        yield task


def _problem_of(row: Schedule) -> str:
    try:
        definition = define(ticks.task_of(row))
        # An upgrade is the project's code, and might write.
        with rolled_back() if row.task_version < definition.policy.version else nullcontext():
            ticks.prepare(row, row.timetable, definition)
    except Exception as error:
        arguments = Arguments.load_what_can_be(row.payload, row.secrets)
        return find_definition(row.task).redactor(arguments).brief(error)
    return ""
