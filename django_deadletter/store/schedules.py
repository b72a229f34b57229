"""
Schedules' rows. A tick is enqueued under its row's lock, in the transaction that moves the row on.

In a rolling deploy the declaration that came last is in force. One that it replaced comes back only
when no worker has had the newer one for a lease, so the two never take turns.
"""

from collections.abc import Collection, Iterable
from typing import Any

from ..core.compat import Task
from ..core.timings import timings
from ..models import Job, Schedule
from ..policy import keys
from ..policy.definitions import Definition, define
from ..policy.schedules import Timetable
from . import counters, db, jobs, transitions

OVERLAP = "previous tick has not finished"
MISSED = "missed tick"

# With `catch_up` off, a tick may still be this late: a restart is not downtime.
_ON_TIME = 60.0
_FORGOTTEN_AFTER = 24 * 3600.0
_VERSIONS_KEPT = 10


class Periodic:
    """A task's schedule as this code declares it."""

    def __init__(self, definition: Definition, timetable: Timetable) -> None:
        self.names, self.timetable = definition.names, timetable
        self.owner = definition.policy.owner
        self.ticks = {"cron": timetable.cron, "zone": timetable.zone, "every": timetable.every}
        declared = [self.names, self.owner, self.ticks, timetable.catch_up, timetable.overlap]
        self.version = keys.digest(repr(declared))

    def among(self, rows: Iterable[Schedule]) -> list[Schedule]:
        """Return the rows that have one of this task's names."""
        return [row for row in rows if not {row.task, *row.aliases}.isdisjoint(self.names)]

    def wants_at(self, rows: list[Schedule]) -> float:
        """Return when this schedule next has something to do with its rows."""
        if len(rows) == 1 and rows[0].version == self.version:
            return rows[0].next_at
        if len(rows) == 1 and self.version in rows[0].replaced:
            return rows[0].seen_at + timings().schedule_unseen
        return 0.0

    def lock(self, known: list[Schedule], since: float, now: float) -> Schedule | None:
        """
        Lock and return this schedule's row, updated to this code, which began to run at `since`.

        The caller saves the row. Return None if it has only just been made, or is another worker's
        to deal with.
        """
        if not known:
            row = Schedule(next_at=self.timetable.after(since), seen_at=now, **self._columns())
            Schedule.objects.bulk_create([row], ignore_conflicts=True)
            return None
        found = Schedule.objects.filter(pk__in=[row.pk for row in known])
        rows = list(found.select_for_update(skip_locked=True).order_by("-next_at"))
        if len(rows) < len(known) or self.wants_at(rows) > now:
            return None
        # There are several only if both sides of a rename made theirs at the same moment.
        row, *others = rows
        for other in others:
            other.delete()
        if row.version != self.version:
            self._take_over(row, max(since, row.seen_at))
        row.seen_at = max(row.seen_at, now)
        return row

    def _take_over(self, row: Schedule, since: float) -> None:
        """Replace the declaration in a row with this one."""
        if any(getattr(row, name) != value for name, value in self.ticks.items()):
            # A tick that is due, and that both declarations have, is not lost between them.
            shared = self.timetable.after(row.next_at - 0.001) == row.next_at
            if not (shared and row.next_at <= since):
                row.next_at = self.timetable.after(since)
        earlier = [version for version in row.replaced if version != self.version]
        row.replaced = [*earlier, row.version][-_VERSIONS_KEPT:]
        for name, value in self._columns().items():
            setattr(row, name, value)

    def _columns(self) -> dict[str, Any]:
        task, *aliases = self.names
        names = {"task": task, "aliases": aliases, "owner": self.owner}
        return {**names, "version": self.version, **self.ticks}

    def why_skip(self, row: Schedule, late_by: float) -> str:
        """Return the reason to skip a tick, or "" if it should run."""
        if late_by > _ON_TIME and not self.timetable.catch_up:
            return f"{MISSED} (no worker ran at its time)"
        unfinished = Job.objects.filter(pk=row.job_id or 0, finished_at=None)
        if not self.timetable.overlap and unfinished.exists():
            return f"{OVERLAP} (job {row.job_id})"
        return ""


def record_skip(task: "Task[Any, Any]", tick: float, reason: str) -> None:
    """Store a tick as a skipped job, in the caller's transaction, so that no worker claims it."""
    definition = define(task)
    # The job has no keys, because under a `unique_key` it would merge into the unfinished one.
    job = jobs.NewJob(*definition.arguments((), {}).dump(()))
    (stored,) = jobs.insert([job], task, definition, task.backend, tick)
    for moved in transitions.apply(transitions.SKIP_TICK, [{"id": stored.id, "reason": reason}]):
        label = counters.reason_label(reason)
        counters.add({("finished", moved.queue, "skipped"): 1, ("skipped", moved.task, label): 1})


def mark_seen(rows: Collection[Schedule], now: float) -> None:
    """Record that running code still declares these schedules."""
    # Whichever worker comes first does it for all.
    if stale := [row for row in rows if now - row.seen_at > timings().schedule_mark]:
        with db.transaction():
            same = Schedule.objects.filter(
                pk__in=[row.pk for row in stale], version__in=[row.version for row in stale]
            )
            free = list(same.select_for_update(skip_locked=True).values_list("pk", flat=True))
            Schedule.objects.filter(pk__in=free, seen_at__lt=now).update(seen_at=now)


def forget(rows: Collection[Schedule], now: float) -> None:
    """Delete those of these undeclared schedules that no worker has marked as seen for a day."""
    long_ago = now - _FORGOTTEN_AFTER
    if gone := [row.pk for row in rows if row.seen_at < long_ago]:
        Schedule.objects.filter(pk__in=gone, seen_at__lt=long_ago).delete()
