"""The step of maintenance that enqueues the ticks of periodic tasks."""

import time
from datetime import UTC, datetime
from typing import Any

from ..backend import DeadLetterBackend
from ..core.compat import Task
from ..core.timings import timings
from ..execution.logs import log_error
from ..models import Schedule
from ..policy.definitions import define
from ..store import db, schedules
from ..store.schedules import Periodic
from .loading import Loader

# Without schedules, all there is to do is to forget those that are gone.
_SELDOM = 3600.0
# After a change, or while another worker has the row.
_SOON = 0.1


class Ticker:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._loader = Loader()
        self._missing: set[str] | None = None
        self._periodic: list[tuple[Task[Any, Any], Periodic]] = []
        self._failing: set[str] = set()
        self._rest_until = 0.0

    def run(self) -> tuple[int, float]:
        """Returns how many ticks it dealt with, and the seconds until it has more to do."""
        if not self._loader.proceed():
            return 0, 0.0
        # A slow module may arrive at any time.
        if (missing := self._loader.missing.copy()) != self._missing:
            self._periodic = [
                (task, Periodic(define(task), timetable))
                for task in self._loader.tasks().values()
                if (timetable := define(task).policy.schedule)
                and isinstance(task.get_backend(), DeadLetterBackend)
            ]
            self._missing, self._rest_until = missing, 0.0
        if (rest := self._rest_until - time.monotonic()) > 0:
            return 0, rest
        began = time.monotonic()
        count, rest = self._look(missing)
        self._rest_until = began + rest
        return count, rest

    def _look(self, missing: set[str]) -> tuple[int, float]:
        now, rows = db.now(), list(Schedule.objects.all())
        since = now - (time.monotonic() - self._started)
        count, rest = 0, timings().schedule_check if self._periodic else _SELDOM
        in_force, unknown = [], set(rows)
        for task, periodic in self._periodic:
            own = periodic.among(rows)
            unknown -= set(own)
            in_force += [row for row in own if row.version == periodic.version]
            if (wait := periodic.wants_at(own) - now) > 0:
                rest = min(rest, wait)
                continue
            try:
                count += _tend(task, periodic, own, since)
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
        # Those in a broken module are not gone. They become overdue, which raises an alert.
        homes = tuple(f"{name}." for name in missing)
        if broken := {row for row in unknown if f"{row.task}.".startswith(homes)}:
            rest = min(rest, timings().schedule_check)
        schedules.mark_seen([*in_force, *broken], now)
        schedules.forget(unknown - broken, now)
        return count, rest


def _tend(task: "Task[Any, Any]", periodic: Periodic, known: list[Schedule], since: float) -> bool:
    """Whether it dealt with a tick."""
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
