"""The service that enqueues the ticks of periodic tasks."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from typing import Any

from ..backend import DeadLetterBackend
from ..core.compat import Task
from ..core.timings import timings
from ..execution.logs import brief, log_error, logger
from ..models import Schedule
from ..policy import names
from ..policy.definitions import define
from ..store import db, schedules
from ..store.schedules import Periodic
from .base import RunResult, Service
from .loading import TimedImport

# The wait without schedules, when all there is to do is to forget those that are gone.
_SELDOM = 3600.0
# The wait after a change, or while another worker has locked a schedule's row.
_SOON = 0.1
# How long one run waits for imports, because the other services share its thread.
_IMPORT_WAIT = 0.1


class Ticker(Service):
    name = "ticked"

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._finder = _TaskFinder()
        self._missing: set[str] | None = None
        self._periodic: list[tuple[Task[Any, Any], Periodic]] = []
        self._failing: set[str] = set()
        self._rest_until = 0.0

    @property
    def interval(self) -> float:
        return timings().service_interval

    def run(self) -> RunResult:
        """Enqueue or skip each tick that is due, once the tasks' modules have been imported."""
        if not self._finder.import_more():
            return RunResult(0, again_in=0.0)
        # A slow module may finish its import at any time.
        if (missing := self._finder.missing.copy()) != self._missing:
            self._periodic = [
                (task, Periodic(define(task), timetable))
                for task in self._finder.tasks().values()
                if (timetable := define(task).policy.schedule)
                and isinstance(task.get_backend(), DeadLetterBackend)
            ]
            self._missing, self._rest_until = missing, 0.0
        if (rest := self._rest_until - time.monotonic()) > 0:
            return RunResult(0, rest)
        began = time.monotonic()
        result = self._check_schedules(missing)
        self._rest_until = began + result.again_in
        return result

    def _check_schedules(self, missing: set[str]) -> RunResult:
        now, rows = db.now(), list(Schedule.objects.all())
        since = now - (time.monotonic() - self._started)
        count = 0
        rest = timings().schedule_check if self._periodic else _SELDOM
        in_force, unknown = [], set(rows)
        for task, periodic in self._periodic:
            own = periodic.among(rows)
            unknown -= set(own)
            in_force += [row for row in own if row.version == periodic.version]
            if (wait := periodic.wants_at(own) - now) > 0:
                rest = min(rest, wait)
                continue
            try:
                count += _tick(task, periodic, own, since)
            except Exception as error:
                if db.is_outage(error) and not db.connection().is_usable():
                    raise
                # The tick stays due, and the other schedules go on.
                if task.module_path not in self._failing:
                    log_error(f"The tick of {task.module_path} could not be enqueued", error)
                self._failing.add(task.module_path)
            else:
                self._failing.discard(task.module_path)
                rest = min(rest, _SOON)
        # Schedules in a broken module are not gone. They become overdue, which raises an alert.
        prefixes = tuple(f"{name}." for name in missing)
        if broken := {row for row in unknown if f"{row.task}.".startswith(prefixes)}:
            rest = min(rest, timings().schedule_check)
        schedules.mark_seen([*in_force, *broken], now)
        schedules.forget(unknown - broken, now)
        return RunResult(count, rest)


def _tick(task: "Task[Any, Any]", periodic: Periodic, known: list[Schedule], since: float) -> bool:
    """Update a schedule's row, and return whether a tick was due and so enqueued or skipped."""
    with db.transaction():
        now = db.now()
        if (row := periodic.lock(known, since, now)) is None:
            return False
        if is_due := row.next_at <= now:
            tick = periodic.timetable.latest(row.next_at, now)
            row.next_at = periodic.timetable.after(tick)
            if reason := periodic.why_skip(row, now - tick):
                schedules.record_skip(task, tick, reason)
                row.skips += 1
            else:
                result = task.using(run_after=datetime.fromtimestamp(tick, UTC)).enqueue()
                row.last_at, row.job_id, row.skips = tick, int(result.id), 0
        row.save()
        return is_due


class _TaskFinder:
    """
    Imports every module and task that may have a schedule.

    It imports one at a time, because modules that import each other would fail side by side.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[str], object]] = {
            **dict.fromkeys(names.task_modules(), import_module),
            **dict.fromkeys(names.scheduled_in_settings(), names.find_task),
        }
        self._found: dict[str, object] = {}
        self._current: TimedImport | None = None
        # The modules and tasks whose import has failed or has not ended yet.
        self.missing = set(self._waiting)

    def import_more(self) -> bool:
        """Import for a moment, and return whether each import has ended or had its time."""
        until = time.monotonic() + _IMPORT_WAIT
        while self._current or self._waiting:
            if self._current is None:
                name = next(iter(self._waiting))
                load = partial(self._load, self._waiting.pop(name))
                self._current = TimedImport(name, load, time.monotonic() + timings().import_timeout)
            if not self._current.wait(until):
                if time.monotonic() < self._current.deadline:
                    return False
                logger.warning("%s is slow to load, and its schedules wait.", self._current.name)
            self._current = None
        return True

    def tasks(self) -> "dict[str, Task[Any, Any]]":
        found = self._found.copy()
        named = {item.module_path: item for item in found.values() if isinstance(item, Task)}
        return names.tasks_in(found) | named

    def _load(self, load: Callable[[str], object], name: str) -> None:
        try:
            self._found[name] = load(name)
            self.missing.discard(name)
        except BaseException as error:
            logger.error("%s cannot be loaded, so no schedule in it runs (%s).", name, brief(error))
