"""Making jobs of schedules' ticks. The caller has locked the rows, and saves them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from ..backend import DeadLetterBackend
from ..core.compat import InvalidTask, Task
from ..models import Schedule
from ..payloads.arguments import Arguments
from ..policy import names
from ..policy.definitions import Definition, define, load_definition
from ..policy.schedules import Timetable
from ..store import jobs, schedules
from . import enqueueing, enqueuer, middleware, new_jobs

OVERLAP = "previous tick has not finished"
MISSED = "missed tick"

# With `catch_up` off, a tick may still be this late: a restart is not downtime.
_ON_TIME = 60.0


class Tick(NamedTuple):
    """A schedule, and the checked job that it is about to get."""

    row: Schedule
    timetable: Timetable
    arguments: Arguments
    job: jobs.NewJob


def task_of(row: Schedule) -> "Task[Any, Any]":
    """Return the task that a named schedule enqueues, or raise the reason why there is none."""
    # In a worker, only `load_definition` gives up on an import that hangs.
    task = names.find_task(load_definition(row.task).name).using(**row.using or {})
    if not isinstance(task.get_backend(), DeadLetterBackend):
        raise InvalidTask(f"Its backend {task.backend!r} is not a DeadLetterBackend.")
    return task


def arguments_of(row: Schedule, definition: Definition) -> Arguments:
    """Return a schedule's JSON arguments as the task's current version takes them."""
    if not row.payload:
        return Arguments([], {})
    return definition.upgraded(Arguments.load(row.payload, row.secrets), row.task_version)


def prepare(row: Schedule, timetable: Timetable, definition: Definition) -> Tick:
    arguments = arguments_of(row, definition)
    return Tick(row, timetable, arguments, new_jobs.maker(definition)(arguments))


def run_due(task: "Task[Any, Any]", due: Sequence[Tick], now: float) -> None:
    """Enqueue or skip the latest tick of each of a task's schedules, and move their rows on."""
    unfinished = schedules.unfinished_jobs(tick.row for tick in due)
    # Thousands of schedules may share a timetable.
    latest, after = cache(Timetable.latest), cache(Timetable.after)
    by_time: defaultdict[float, list[Tick]] = defaultdict(list)
    for tick in due:
        by_time[latest(tick.timetable, tick.row.next_at, now)].append(tick)
    job_ids: dict[int, int] = {}
    for at, group in by_time.items():
        reasons = [(tick, _why_skip(tick, now - at, unfinished)) for tick in group]
        _skip(task, [(tick, why) for tick, why in reasons if why], at)
        wanted = [tick for tick, why in reasons if not why]
        job_ids |= zip((t.row.pk for t in wanted), enqueue(task, wanted, at), strict=True)
    # The rows change last, so that an error above leaves every tick due.
    for at, group in by_time.items():
        for row, timetable, *_job in group:
            row.next_at = after(timetable, at)
            if row.pk in job_ids:
                row.last_at, row.job_id, row.skips = at, job_ids[row.pk], 0
                row.runs_left = row.runs_left and row.runs_left - 1
            else:
                row.skips += 1


def enqueue(task: "Task[Any, Any]", ticks: Sequence[Tick], at: float) -> list[int]:
    """Store the jobs of ticks that share a time, and return their ids."""
    if not ticks:
        return []
    names.check_runs_as_declared(task)
    metadata = middleware.capture(task)
    for tick in ticks:
        new_jobs.add_metadata(tick.job, metadata)
    rows, by = [tick.job for tick in ticks], enqueuer.current(metadata)
    stored = jobs.insert(rows, task, define(task), task.backend, at, by)
    if enqueueing.has_receivers():
        given = [tick.arguments for tick in ticks]
        enqueueing.send_for_new(task.get_backend(), task, stored, given)
    return [job.id for job in stored]


def _why_skip(tick: Tick, late_by: float, unfinished: set[int]) -> str:
    """Return the reason to skip a tick, or "" if it should run."""
    if late_by > _ON_TIME and not tick.timetable.catch_up:
        return f"{MISSED} (no worker ran at its time)"
    if not tick.timetable.overlap and tick.row.job_id in unfinished:
        return f"{OVERLAP} (job {tick.row.job_id})"
    return ""


def _skip(task: "Task[Any, Any]", skipped: Sequence[tuple[Tick, str]], at: float) -> None:
    if skipped:
        # These have no keys, because under a `unique_key` one would merge into the unfinished job.
        bare = [jobs.NewJob(tick.job.payload, tags=tick.job.tags) for tick, _why in skipped]
        stored = jobs.insert(bare, task, define(task), task.backend, at)
        schedules.record_skips({job.id: why for job, (_, why) in zip(stored, skipped, strict=True)})
