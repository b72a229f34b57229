"""Finding the task for a stored name, also after a rename, and checking that a name finds it."""

import inspect
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from django.apps import apps
from django.utils.module_loading import module_has_submodule

from ..core.compat import InvalidTask, Task
from ..core.conf import cached_until_settings_change, config
from ..errors import UnknownTask

# Each old name and its new one, filled in as tasks are declared.
renamed: dict[str, str] = {}
# This attribute holds the function with its options, as `wraps` copies attributes to a wrapper.
_DECLARED_ATTRIBUTE = "_deadletter_declared"


@cached_until_settings_change
def find_task(name: str) -> "Task[Any, Any]":
    """Import a task by its name or an alias. Any failure is raised as an `UnknownTask`."""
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
    """Import every app's `tasks` and TASK_MODULES, and return each one's error or None."""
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
    """Return the tasks by name in these modules, their loaded submodules and their classes."""
    prefixes = tuple(f"{module}." for module in loaded)
    modules = [m for name, m in sys.modules.copy().items() if m and f"{name}.".startswith(prefixes)]
    found = [pair for module in modules for pair in vars(module).items()]
    found += [pair for _, c in found if issubclass(type(c), type) for pair in vars(c).items()]
    tasks = [(name, item) for name, item in found if _is_task(item)]
    # Where two share a name, the one that is held under it comes last and wins, as in a worker.
    tasks.sort(key=lambda pair: pair[0] == pair[1].name)
    return {task.module_path: task for _, task in tasks}


def declare_once(function: Callable[..., Any], options: dict[str, Any]) -> None:
    """Refuse a second policy for a function, because a stored job names only the function."""
    if _options_of(function) not in (None, options):
        raise ValueError(
            "this function is already a task with other options, and a worker could not tell the "
            "two apart. Give each task a function of its own, which may call this one."
        )
    setattr(function, _DECLARED_ATTRIBUTE, (function, options))


def _options_of(function: Callable[..., Any]) -> dict[str, Any] | None:
    owner, options = getattr(function, _DECLARED_ATTRIBUTE, (None, None))
    return options if owner is function else None


def check_runs_as_declared(task: "Task[Any, Any]") -> None:
    """Raise `InvalidTask` unless a worker that loads this task's name would run this task."""
    _check_name(task.func, task.takes_context, type(task) is Task)


@cached_until_settings_change
def _check_name(function: Callable[..., Any], takes_context: bool, is_plain: bool) -> None:
    name = f"{function.__module__}.{function.__qualname__}"
    try:
        found = _import_task(name)
    except Exception as error:
        problem = f"no worker can load it by that name ({type(error).__name__}: {error})"
    else:
        is_same = found.func is function or _is_reloaded(function, found.func)
        has_other_policy = is_plain and _options_of(function)
        if is_same and found.takes_context == takes_context and not has_other_policy:
            return
        problem = "a worker would run another task, which has the same name"
    raise InvalidTask(
        f"{name} cannot be enqueued, because {problem}. A job stores only the name of its "
        "task's function, so put @task on a function of its own, at the top of a module."
    )


def _is_reloaded(old: Callable[..., Any], new: Callable[..., Any]) -> bool:
    """Whether reloading a module has put a new copy of a function in the place of the old one."""
    before, after = inspect.unwrap(old), inspect.unwrap(new)
    names = {getattr(getattr(f, "__code__", None), "co_qualname", "") for f in (before, after)}
    is_held = any(task.func is old for task in _tasks_of(import_module(new.__module__)))
    return before is not after and len(names) == 1 and not is_held


def _tasks_of(holder: object) -> "list[Task[Any, Any]]":
    return [item for item in list(vars(holder).values()) if _is_task(item)]


def _is_task(item: object) -> bool:
    # isinstance() would evaluate a lazy object.
    return issubclass(type(item), Task)


def _import_task(name: str) -> "Task[Any, Any]":
    path, _, attribute = name.rpartition(".")
    holder = _import_holder(path)
    if _is_task(found := getattr(holder, attribute)):
        return found  # type: ignore[no-any-return]
    # `send_later = task(send)` leaves the plain function under the task's name, and so does
    # `send_later = task(wrapper(send))`.
    tasks = _tasks_of(holder)
    named = [task for task in tasks if task.func is found]
    named = named or [task for task in tasks if task.module_path == name]
    if len({task.func for task in named}) != 1:
        raise TypeError("several tasks have this name" if named else "it is not a task")
    return named[0]


def _import_holder(path: str) -> Any:
    """Import a module, or a class in a module."""
    try:
        return import_module(path)
    except ModuleNotFoundError as error:
        parent, _, attribute = path.rpartition(".")
        is_ours = parent and f"{path}.".startswith(f"{error.name}.")
        if is_ours and inspect.isclass(holder := getattr(_import_holder(parent), attribute, None)):
            return holder
        raise
