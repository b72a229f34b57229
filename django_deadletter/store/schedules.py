"""
Schedules' rows. A tick is enqueued under its row's lock, in the transaction that moves the row on.

In a rolling deploy the declaration that came last is in force. One that it replaced comes back only
when no worker has had the newer one for a lease, so the two never take turns.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any
from uuid import uuid4

from django.db.models.functions import Length

from ..core.timings import timings
from ..models import Job, Schedule
from ..policy import keys
from ..policy.definitions import Definition
from ..policy.schedules import Timetable
from . import counters, db, transitions

_TABLE = Schedule._meta.db_table
_FORGOTTEN_AFTER = 24 * 3600.0
_VERSIONS_KEPT = 10
_BATCH = 500
_BATCH_BYTES = 16 * 1024 * 1024
# The columns that a tick changes.
_PROGRESS = {
    **dict.fromkeys(("next_at", "check_at", "last_at", "seen_at"), "float8"),
    **dict.fromkeys(("job_id", "skips", "runs_left"), "bigint"),
    "problem": "text",
}


def columns_of(timetable: Timetable) -> dict[str, Any]:
    return {"cron": timetable.cron, "zone": timetable.zone, "every": timetable.every}


# Declared schedules


class Periodic:
    """A task's schedule as this code declares it."""

    def __init__(self, definition: Definition, timetable: Timetable) -> None:
        self.names, self.timetable = definition.names, timetable
        self.owner = definition.policy.owner
        self.ticks = columns_of(timetable)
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
            return (rows[0].seen_at or 0.0) + timings().schedule_unseen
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
            self._take_over(row, max(since, row.seen_at or 0.0))
        row.seen_at = max(row.seen_at or 0.0, now)
        return row

    def _take_over(self, row: Schedule, since: float) -> None:
        """Replace the declaration in a row with this one."""
        if any(getattr(row, name) != value for name, value in self.ticks.items()):
            row.next_at = self.timetable.carry_on(row.next_at, since)
        earlier = [version for version in row.replaced if version != self.version]
        row.replaced = [*earlier, row.version][-_VERSIONS_KEPT:]
        for name, value in self._columns().items():
            setattr(row, name, value)

    def _columns(self) -> dict[str, Any]:
        task, *aliases = self.names
        names = {"task": task, "aliases": aliases, "owner": self.owner}
        return {**names, "version": self.version, **self.ticks}


def declared() -> list[Schedule]:
    return list(Schedule.objects.filter(name=None))


def mark_seen(rows: Collection[Schedule], now: float) -> None:
    """Record that running code still declares these schedules."""
    # Whichever worker comes first does it for all.
    if stale := [row for row in rows if now - (row.seen_at or 0.0) > timings().schedule_mark]:
        with db.transaction():
            same = Schedule.objects.filter(
                pk__in=[row.pk for row in stale], version__in=[row.version for row in stale]
            )
            free = list(same.select_for_update(skip_locked=True).values_list("pk", flat=True))
            Schedule.objects.filter(pk__in=free, seen_at__lt=now).update(seen_at=now)


def forget(rows: Collection[Schedule], now: float) -> None:
    """Delete those of these undeclared schedules that no worker has marked as seen for a day."""
    long_ago = now - _FORGOTTEN_AFTER
    if gone := [row.pk for row in rows if (row.seen_at or 0.0) < long_ago]:
        Schedule.objects.filter(pk__in=gone, seen_at__lt=long_ago).delete()


# Named schedules


def put(name: str, timetable: Timetable, call: Mapping[str, Any]) -> None:
    """Add or change a named schedule. `call` has the columns that say what it runs."""
    with db.transaction():
        # Another transaction may add or remove it at any moment.
        while (row := lock_named(name)) is None:
            if add(name, timetable, call):
                return
        change(row, timetable, call)


def add(
    name: str, timetable: Timetable, call: Mapping[str, Any], first: float | None = None
) -> Schedule | None:
    """Add and return a named schedule, or return None if its name is taken."""
    first = timetable.after(db.now()) if first is None else first
    columns = {**call, **columns_of(timetable), "anchor": timetable.anchor, "version": uuid4().hex}
    row = Schedule(name=name, next_at=first, check_at=first, **columns)
    Schedule.objects.bulk_create([row], ignore_conflicts=True)
    return Schedule.objects.filter(name=name, version=row.version).first()


def change(row: Schedule, timetable: Timetable, call: Mapping[str, Any]) -> None:
    """Change a locked, named schedule. Its next tick moves only with its timetable."""
    if not has_timetable(row, timetable):
        row.next_at = timetable.carry_on(row.next_at, db.now())
    for column, value in {**call, **columns_of(timetable), "anchor": timetable.anchor}.items():
        setattr(row, column, value)
    save_changed(row)


def has_timetable(row: Schedule, timetable: Timetable) -> bool:
    return row.timetable == replace(timetable, timezone=timetable.zone)


def lock_named(name: str) -> Schedule | None:
    return Schedule.objects.filter(name=name).select_for_update().first()


def save_changed(row: Schedule) -> None:
    """Save a locked, named schedule that code or a person has changed. It gets a fresh start."""
    row.version = uuid4().hex
    note_success(row)
    row.save()


def note_success(row: Schedule) -> None:
    row.problem, row.seen_at = "", None
    row.check_at = row.next_at if row.is_running else None


def note_problem(row: Schedule, problem: str, now: float) -> None:
    """Leave a named schedule's tick due, and put the next try off, so that it holds up no other."""
    row.problem, row.seen_at = problem, now
    late_by = now - row.next_at
    row.check_at = now + min(max(late_by, timings().schedule_check), timings().schedule_retry)


def next_due_sql() -> str:
    """Return a query for the seconds until a named schedule is due, or null."""
    sql = db.dialect()
    return f"""SELECT check_at - {sql.epoch(sql.now)} FROM {_TABLE}
        WHERE check_at IS NOT NULL ORDER BY check_at LIMIT 1"""


def seconds_until_due() -> float:
    found = db.query(next_due_sql())
    return float(found[0][0]) if found else math.inf


def due(now: float) -> dict[int, str]:
    """Return the tasks, by their rows' ids, of one batch of the named schedules that are due."""
    rows = Schedule.objects.filter(check_at__lte=now).order_by("check_at")
    batch, size = {}, 0
    sized = rows.values_list("pk", "task", Length("payload") + Length("secrets"))
    for pk, task, length in sized[:_BATCH]:
        batch[pk] = task
        if (size := size + length) > _BATCH_BYTES:
            break
    return batch


def lock_due(ids: Collection[int], now: float) -> list[Schedule]:
    """Lock and return those of these rows that are still due, and that nobody else has locked."""
    rows = Schedule.objects.filter(pk__in=ids).select_for_update(skip_locked=True).order_by("pk")
    # In the query, this condition would invite the planner to read everything that is due.
    return [row for row in rows if row.check_at is not None and row.check_at <= now]


# Ticks


def save_progress(rows: Iterable[Schedule]) -> None:
    """Write what their ticks have changed in these locked rows, in one statement."""
    changes = ", ".join(f"{name} = v.{name}" for name in _PROGRESS)
    db.query(
        f"""UPDATE {_TABLE} SET {changes} FROM {db.dialect().rows(id="bigint", **_PROGRESS)}
            WHERE {db.by_id(_TABLE)}""",
        rows=[{name: getattr(row, name) for name in ("id", *_PROGRESS)} for row in rows],
    )


def unfinished_jobs(rows: Iterable[Schedule]) -> set[int]:
    """Return the ids of those of these schedules' last jobs that have not finished."""
    last = Job.objects.filter(pk__in=[row.job_id for row in rows if row.job_id])
    return {pk for pk, finished_at in last.values_list("pk", "finished_at") if not finished_at}


def record_skips(reasons: Mapping[int, str]) -> None:
    """Skip jobs that this transaction has just stored, so that no worker claims them."""
    counts = counters.Counts()
    changes = [{"id": pk, "reason": reason} for pk, reason in reasons.items()]
    for moved in transitions.apply(transitions.SKIP_TICK, changes):
        counts["finished", moved.queue, "skipped"] += 1
        counts["skipped", moved.task, counters.reason_label(reasons[moved.id])] += 1
    counters.add(counts)
