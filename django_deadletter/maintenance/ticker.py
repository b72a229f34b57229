"""The service that enqueues the ticks of schedules, both declared and named."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from ..backend import DeadLetterBackend
from ..client import ticks
from ..core.compat import Task
from ..core.timings import timings
from ..errors import UnknownTask
from ..execution.logs import brief, log_error, logger
from ..models import Schedule
from ..payloads.arguments import Arguments
from ..policy import names
from ..policy.definitions import define, find_definition, load_definition
from ..store import db, schedules
from ..store.schedules import Periodic
from .base import PolledService, RunResult
from .loading import TimedImport

# The wait without schedules, when all there is to do is to forget those that are gone.
_SELDOM = 3600.0
# The wait after a change, or while another worker has locked a schedule's row.
_SOON = 0.1
# How long one run waits for imports, because the other services share its thread.
_IMPORT_WAIT = 0.1


class Ticker(PolledService):
    name = "ticked"

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._finder = _TaskFinder()
        self._missing: set[str] | None = None
        self._periodic: list[tuple[Task[Any, Any], Periodic]] = []
        self._failing: set[str] = set()
        self._rest_until = 0.0
        # When a named schedule is due, as far as this worker knows.
        self._named_at = 0.0

    @property
    def interval(self) -> float:
        return timings().service_interval

    def wake_in(self, seconds: float) -> None:
        self._named_at = min(self._named_at, time.monotonic() + seconds)
        super().wake_in(seconds)

    def run(self) -> RunResult:
        """Enqueue or skip each tick that is due, once the tasks' modules have been imported."""
        if not self._finder.import_more():
            return RunResult(0, again_in=0.0)
        declared, named = self._run_declared(), self._run_named()
        return RunResult(declared.done + named.done, min(declared.again_in, named.again_in))

    def _run_named(self) -> RunResult:
        if (rest := self._named_at - time.monotonic()) > 0:
            return RunResult(0, rest)
        done = handled = 0
        if (rest := schedules.seconds_until_due()) <= 0:
            done, handled = _tick_named()
            # If others have locked all the rows, there is no point in trying again at once.
            rest = 0.0 if handled else _SOON
        self._named_at = time.monotonic() + rest
        return RunResult(done, rest)

    def _run_declared(self) -> RunResult:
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
        now, rows = db.now(), schedules.declared()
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
                _raise_if_disconnected(error)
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
            ticks.run_due(task, [ticks.prepare(row, periodic.timetable, define(task))], now)
        row.save()
        return is_due


def _tick_named() -> tuple[int, int]:
    """Deal with a batch of due named schedules. Return how many ticked, and how many were tried."""
    due = schedules.due(db.now())
    # An import may be slow, so it comes before any lock.
    for name in set(due.values()):
        with suppress(UnknownTask):
            load_definition(name)
    with db.transaction():
        now = db.now()
        if not (rows := schedules.lock_due(due, now)):
            return 0, 0
        alike = defaultdict(list)
        for row in rows:
            alike[row.task, str(row.using)].append(row)
        for group in alike.values():
            _tick_alike(group, now)
        schedules.save_progress(rows)
    return sum(not row.problem for row in rows), len(rows)


def _tick_alike(rows: list[Schedule], now: float) -> None:
    """Tick named schedules that share a task. One that fails stays due, and the others go on."""
    failed: dict[Schedule, Exception] = {}
    try:
        task, ready = ticks.task_of(rows[0]), []
        with db.transaction():
            for row in rows:
                try:
                    ready.append(ticks.prepare(row, row.timetable, define(task)))
                except Exception as error:
                    failed[row] = error
            ticks.run_due(task, ready, now)
    except Exception as error:
        _raise_if_disconnected(error)
        failed = dict.fromkeys(rows, error) | failed
    definition, news = find_definition(rows[0].task), []
    for row in rows:
        if row not in failed:
            schedules.note_success(row)
            continue
        if not row.problem:
            news.append(row)
        redactor = definition.redactor(Arguments.load_what_can_be(row.payload, row.secrets))
        schedules.note_problem(row, redactor.brief(failed[row]), now)
    if news:
        more = f" (and of {len(news) - 1} more)" if news[1:] else ""
        text = "The tick of the schedule %r%s could not be enqueued: %s"
        logger.error(text, news[0].name, more, news[0].problem)


def _raise_if_disconnected(error: Exception) -> None:
    if db.is_outage(error) and not db.connection().is_usable():
        raise error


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
