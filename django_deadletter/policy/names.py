"""From a stored name to its task, also after a rename."""

import inspect
from contextlib import suppress
from importlib import import_module
from typing import Any

from django.apps import apps

from ..compat import Task
from ..conf import cached_until_settings_change, config
from ..errors import UnknownTask

# Each old name and its new one, filled in as tasks are declared.
renamed: dict[str, str] = {}


@cached_until_settings_change
def find_task(name: str) -> "Task[Any, Any]":
    """Import a task. Whatever goes wrong is the cause of an `UnknownTask`."""
    try:
        try:
            return _import_task(name)
        except (Exception, SystemExit):
            if (new_name := _new_name(name)) is None:
                raise
            return _import_task(new_name)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UnknownTask(f"{name} cannot be loaded: {cause}", reason=cause) from error


def _new_name(name: str) -> str | None:
    for new_name, options in config().OVERRIDES.items():
        if name in options.get("aliases", ()):
            return new_name
    if name not in renamed:
        import_task_modules()
    return renamed.get(name)


@cached_until_settings_change
def import_task_modules() -> None:
    """Every app's `tasks` module, and those in TASK_MODULES. A broken one stops no other."""
    for module in *(f"{app.name}.tasks" for app in apps.get_app_configs()), *config().TASK_MODULES:
        with suppress(Exception, SystemExit):
            import_module(module)


def _import_task(name: str) -> "Task[Any, Any]":
    home, _, attribute = name.rpartition(".")
    holder = _import_holder(home)
    found = getattr(holder, attribute)
    # `send_later = task(send)` leaves the plain function under the task's name.
    for candidate in [found, *vars(holder).values()]:
        # Not isinstance(), which would wake a lazy object.
        if issubclass(type(candidate), Task) and (candidate is found or candidate.func is found):
            return candidate  # type: ignore[no-any-return]
    raise TypeError("it is not a task")


def _import_holder(path: str) -> Any:
    """A module, or a class in one."""
    try:
        return import_module(path)
    except ModuleNotFoundError as error:
        parent, _, attribute = path.rpartition(".")
        is_ours = parent and f"{path}.".startswith(f"{error.name}.")
        if is_ours and inspect.isclass(holder := getattr(_import_holder(parent), attribute, None)):
            return holder
        raise
