"""What people do to named schedules: add, edit, switch off and on, run now and delete."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ..client import scheduling, ticks
from ..core.compat import InvalidTask, Task
from ..core.conf import config
from ..errors import JobError, UnknownTask
from ..models import AuditEvent, Schedule
from ..payloads.arguments import Arguments
from ..payloads.redaction import Redactor
from ..policy.definitions import define, find_definition, words_of
from ..policy.names import find_task
from ..policy.schedules import Timetable
from ..store import audit, db, schedules
from . import auditing, roles
from .edit import changes, masks
from .exceptions import Changed, Refused
from .redacted import SHOWN

Action = AuditEvent.Action

RUNS_SHOWN = 5


@dataclass(frozen=True)
class Draft:
    """A schedule as a person has typed it, checked and ready to store."""

    name: str
    timetable: Timetable
    columns: dict[str, Any]
    next_runs: list[float]


def is_schedulable(task: str) -> bool:
    """Return whether the project lets people change this task's schedules."""
    # Finding a definition imports its name, and `task` may be any text that a person has typed.
    allowed = config().SCHEDULABLE_TASKS
    return task in allowed or any(task in find_definition(name).names for name in allowed)


def may_schedule(user: Any, task: str) -> bool:
    covered = roles.whole_tasks(user, roles.SCHEDULE)
    is_covered = covered is None or task in covered
    return is_covered and roles.may(user, roles.SCHEDULE) and is_schedulable(task)


def tasks_for(user: Any) -> list[str]:
    """Return the tasks for which this user may add a schedule."""
    found = set()
    for name in config().SCHEDULABLE_TASKS:
        with suppress(UnknownTask):  # The doctor names it.
            found.add(find_task(name).module_path)
    return sorted(name for name in found if may_schedule(user, name))


def require(user: roles.User, task: str) -> None:
    def allows(other: Any) -> bool:
        return may_schedule(other, task)

    if not is_schedulable(task):
        text = _("Only code can schedule %(task)s, because it is not in SCHEDULABLE_TASKS.")
        raise Refused(text % {"task": task})
    if not allows(user):
        text = _("%(name)s may not schedule %(task)s.")
        raise roles.NotAllowed(
            text % {"name": user.get_username(), "task": task}, roles.SCHEDULE, allows
        )


def next_runs(row: Schedule) -> list[float]:
    """Return a schedule's next ticks. For one that is off, those it would have if switched on."""
    count = RUNS_SHOWN if row.runs_left is None else min(row.runs_left, RUNS_SHOWN)
    now, timetable = db.now(), row.timetable
    if row.next_at > now:
        return timetable.upcoming(row.next_at, count)
    first = timetable.latest(row.next_at, now) if row.is_on else timetable.after(now)
    return timetable.upcoming(first, count)


def shown_arguments(row: Schedule) -> Any:
    """Return a schedule's redacted arguments by name."""
    arguments, redactor = _opened(row)
    return redactor.value(arguments.by_name(), SHOWN)


def draft_new(
    name: str, task: str, timetable: Timetable, typed: Mapping[str, Any], *, user: roles.User
) -> Draft:
    require(user, task)
    with _refusing(Redactor.for_arguments(dict(typed), find_definition(task).policy.secret_args)):
        name, found = scheduling.checked_name(name), find_task(task)
        arguments = _as_at_enqueue(found, masks.new(typed))
        columns = scheduling.columns_for(found, arguments)
    runs = timetable.upcoming(timetable.after(db.now()), RUNS_SHOWN)
    return Draft(name, timetable, columns, runs)


def draft_edit(
    row: Schedule, timetable: Timetable, typed: Mapping[str, Any], *, user: roles.User
) -> Draft:
    """Check an edit. `typed` is what the person made of `shown_arguments`, masks and all."""
    require(user, row.task)
    old, redactor = _opened(row)
    secret_args = find_definition(row.task).policy.secret_args
    with _refusing(Redactor.joined([redactor, Redactor.for_arguments(dict(typed), secret_args)])):
        task = ticks.task_of(row)
        # Without their key the secrets are masks, which must be typed over.
        named = (
            masks.restore(old.by_name(), shown_arguments(row), typed, redactor)
            if old.is_complete
            else masks.new(typed)
        )
        secret = {name: named[name] for name in old.secret if name in named}
        arguments = replace(_as_at_enqueue(task, named), secret=secret, inherited=old.inherited)
        columns = scheduling.columns_for(task, arguments)
    if timetable.every and timetable.every == row.every:
        timetable = row.timetable
    edited = row
    if not schedules.has_timetable(row, timetable):
        first = timetable.carry_on(row.next_at, db.now())
        edited = Schedule(**schedules.columns_of(timetable), next_at=first, runs_left=row.runs_left)
    return Draft(str(row.name), timetable, columns, next_runs(edited))


def add(draft: Draft, *, user: roles.User, reason: str) -> Schedule:
    require(user, draft.columns["task"])
    with db.transaction():
        if (row := schedules.add(draft.name, draft.timetable, draft.columns)) is None:
            raise Refused(_("A schedule with that name exists already."))
        _record(Action.ADD_SCHEDULE, row, user, reason, before={}, after=_described(row))
    return row


def edit(seen: Schedule, draft: Draft, *, user: roles.User, reason: str) -> None:
    with _changing(seen, user) as row:
        before, redactor = _described(row), _opened(row)[1]
        schedules.change(row, draft.timetable, draft.columns)
        _record(Action.EDIT_SCHEDULE, row, user, reason, before, _described(row), redactor)


def switch(seen: Schedule, on: bool, *, user: roles.User, reason: str) -> None:
    """Switch a schedule off or on. The ticks in between are not made up for."""
    with _changing(seen, user) as row:
        if row.is_on == on:
            raise Changed(_("It is on already.") if on else _("It is off already."))
        if on and row.next_at <= (now := db.now()):
            row.next_at = row.timetable.after(now)
        row.is_on = on
        schedules.save_changed(row)
        _record(Action.START_SCHEDULE if on else Action.STOP_SCHEDULE, row, user, reason, {}, {})


def run_now(seen: Schedule, *, user: roles.User, reason: str) -> int:
    """Enqueue one more job, and return its id. The next tick stays where it is."""
    with _changing(seen, user) as row:
        if schedules.unfinished_jobs([row]):
            text = _("Its last run, job %(id)s, has not finished.")
            raise Refused(text % {"id": row.job_id})
        with _refusing(_opened(row)[1]):
            task = ticks.task_of(row)
            tick = ticks.prepare(row, row.timetable, define(task))
        row.last_at, row.skips = db.now(), 0
        [job_id] = ticks.enqueue(task, [tick], row.last_at)
        row.job_id = job_id
        schedules.save_progress([row])
        _record(Action.RUN_SCHEDULE, row, user, reason, {}, {}, job=job_id)
    return job_id


def delete(seen: Schedule, *, user: roles.User, reason: str) -> None:
    with _changing(seen, user) as row:
        _record(Action.DELETE_SCHEDULE, row, user, reason, before=_described(row), after={})
        row.delete()


@contextmanager
def _changing(seen: Schedule, user: roles.User) -> Iterator[Schedule]:
    """Lock a schedule that the user may change, and that is still as they saw it."""
    if not seen.name:
        raise Refused(_("This schedule is declared in the code, and can only be changed there."))
    require(user, seen.task)
    with db.transaction():
        row = schedules.lock_named(seen.name)
        if row is None or row.version != seen.version:
            raise Changed(_("This has changed since you opened the form, so nothing was done."))
        yield row


@contextmanager
def _refusing(redactor: Redactor) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, ValidationError, InvalidTask, JobError) as error:
        raise Refused(redactor.text(words_of(error), 1000)) from None


def _as_at_enqueue(task: "Task[Any, Any]", named: Mapping[str, Any]) -> Arguments:
    call = define(task).from_names(named)
    return define(task).arguments(call.args, call.kwargs)


def _opened(row: Schedule) -> tuple[Arguments, Redactor]:
    """Return as much of a schedule's arguments as can be read, and a redactor for them."""
    definition = find_definition(row.task)
    stored = arguments = Arguments.load_what_can_be(row.payload, row.secrets)
    with suppress(Exception):  # An upgrade is the project's code. If it fails, a person can edit.
        if stored.is_complete:
            arguments = ticks.arguments_of(row, definition)
    return arguments, Redactor.joined(map(definition.redactor, (stored, arguments)))


def _described(row: Schedule) -> dict[str, Any]:
    """Return what an audit entry compares. No parameter can have a name in brackets."""
    ticks = {"(cron)": row.cron, "(time zone)": row.zone, "(every, in seconds)": row.every}
    return {name: value for name, value in ticks.items() if value} | _opened(row)[0].by_name()


def _record(
    action: AuditEvent.Action,
    row: Schedule,
    user: roles.User,
    reason: str,
    before: dict[str, Any],
    after: dict[str, Any],
    earlier: Redactor | None = None,
    job: int | None = None,
) -> None:
    redactor = Redactor.joined([_opened(row)[1], earlier or Redactor()])
    details: dict[str, Any] = {"task": row.task, "schedule": row.name}
    if found := changes.between(before, after, redactor):
        details["changes"] = found
    if job:
        details["job"] = job
    reason = redactor.text(auditing.checked_reason(reason))
    actor = audit.Actor.of(user)
    audit.record_one(action, task=row.task, job_id=job, actor=actor, reason=reason, details=details)
