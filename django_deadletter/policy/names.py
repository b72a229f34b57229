"""From a stored name to its task, also after a rename."""

import inspect
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from django.apps import apps
from django.utils.module_loading import module_has_submodule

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
            if (new_name := new_name_of(name)) is None:
                raise
            return _import_task(new_name)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UnknownTask(f"{name} cannot be loaded: {cause}", reason=cause) from error


def new_name_of(name: str) -> str | None:
    for new_name, options in config().OVERRIDES.items():
        if name in options.get("aliases", ()):
            return new_name
    if name not in renamed:
        import_task_modules()
    return renamed.get(name)


def task_modules() -> list[str]:
    with_tasks = (a for a in apps.get_app_configs() if module_has_submodule(a.module, "tasks"))
    return [*(f"{app.name}.tasks" for app in with_tasks), *config().TASK_MODULES]


def scheduled_in_settings() -> list[str]:
    return [name for name, options in config().OVERRIDES.items() if options.get("schedule")]


@cached_until_settings_change
def import_task_modules() -> dict[str, BaseException | None]:
    """Every app's `tasks` and TASK_MODULES, each with its error. A broken one stops no other."""
    modules: dict[str, BaseException | None] = {}
    for module in task_modules():
        try:
            import_module(module)
            modules[module] = None
        except (Exception, SystemExit) as error:
            modules[module] = error
    return modules


def declared_tasks() -> "dict[str, Task[Any, Any]]":
    return tasks_in(import_task_modules())


def tasks_in(loaded: Iterable[str]) -> "dict[str, Task[Any, Any]]":
    """By name: those in these modules, in what they load of their packages, and in classes."""
    homes = tuple(f"{module}." for module in loaded)
    modules = [m for name, m in sys.modules.copy().items() if m and f"{name}.".startswith(homes)]
    found = [item for module in modules for item in vars(module).values()]
    found += [item for c in found if issubclass(type(c), type) for item in vars(c).values()]
    return {item.module_path: item for item in found if issubclass(type(item), Task)}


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
