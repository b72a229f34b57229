"""Finding each task's `retention`, also in a worker that cannot import the task."""

import math
import sys
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ..core.conf import config
from ..errors import UnknownTask
from ..models.job import TaskRetention
from ..policy.definitions import from_settings_alone, load_definition
from . import db

_TABLE = TaskRetention._meta.db_table


class Period(NamedTuple):
    """What is known of a task's `retention`."""

    # None if it has none, and infinity for ever.
    seconds: float | None
    # If not, the task may have been changed since, and so nothing goes sooner than by default.
    is_current: bool = True


def remember(names: Collection[str], seconds: float) -> None:
    """Store a task's `retention` in the caller's transaction. This never waits for another."""
    db.query(
        f"""INSERT INTO {_TABLE} (task, seconds)
            SELECT v.name, CAST(%(seconds)s AS float8) FROM {db.dialect().rows(name="text")}
            WHERE NOT EXISTS (
                SELECT 1 FROM {_TABLE} WHERE task = v.name AND seconds = %(seconds)s
            )""",
        {"seconds": seconds},
        [{"name": name} for name in names],
    )


def look_up(tasks: Collection[str]) -> dict[str, Period]:
    """Return the period of each stored name, and store what the running code says of it."""
    if not tasks:
        return {}
    stored: dict[str, set[float]] = defaultdict(set)
    for task, seconds in TaskRetention.objects.values_list("task", "seconds"):
        stored[task].add(seconds)
    periods = {task: _period(task, stored[task]) for task in tasks}
    for task, (current, is_current) in periods.items():
        if is_current and stored[task] != {current} - {None}:
            with db.transaction():
                TaskRetention.objects.filter(task=task).delete()
                if current:
                    remember([task], current)
    return periods


def _period(task: str, stored: Collection[float]) -> Period:
    try:
        return Period(load_definition(task).policy.retention)
    except UnknownTask as error:
        from_settings = from_settings_alone(task).policy.retention
        if "retention" in config().OVERRIDES.get(task, {}):
            return Period(from_settings)
        if not _is_absent(task, error.__cause__):
            # The deploy that broke its import may have raised its period too.
            return Period(math.inf, is_current=False)
        return Period(max(filter(None, [*stored, from_settings]), default=None), is_current=False)


def _is_absent(task: str, cause: BaseException | None) -> bool:
    """Return whether this code has no such task, as opposed to one whose import fails or hangs."""
    module, _, name = task.rpartition(".")
    if isinstance(cause, ModuleNotFoundError):
        return f"{task}.".startswith(f"{cause.name}.")
    if isinstance(cause, AttributeError) and cause.name in (name, module.rpartition(".")[2]):
        return True
    # A module that has been imported holds something else under that name.
    return cause is not None and (not module or module in sys.modules)
