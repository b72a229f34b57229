"""Django's `task` decorator, plus a policy."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from ..core import compat, values
from ..core.compat import Task, TaskContext
from ..policy import portable
from ..policy.annotations import signature_of
from ..policy.definitions import OPTIONS_ATTRIBUTE
from ..policy.keys import OPTIONS, fields_of
from ..policy.names import declare_once, renamed
from ..policy.options import check_options

P = ParamSpec("P")
R = TypeVar("R")

_DJANGO_OPTIONS = ("priority", "queue_name", "backend", "takes_context")


class BadOption(TypeError):
    """The system checks tell it from whatever else a module raises as it is imported."""


@overload
def task(function: Callable[P, R], **options: Any) -> "Task[P, R]": ...
@overload
def task(
    *, takes_context: Literal[True], **options: Any
) -> Callable[[Callable[Concatenate["TaskContext[Any, Any]", P], R]], "Task[P, R]"]: ...
@overload
def task(**options: Any) -> Callable[[Callable[P, R]], "Task[P, R]"]: ...
def task(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Make a function a task. It takes Django's options and those of a policy."""
    for_django = {name: options.pop(name) for name in _DJANGO_OPTIONS if name in options}

    def decorate(function: Callable[..., Any]) -> Any:
        made = portable.of(compat.task(function, **for_django))
        try:
            declared = check_options(options)
            check_against(function, declared)
            declare_once(function, options)
        except ValueError as error:
            raise BadOption(f"@task on {made.module_path}: {error}") from None
        setattr(function, OPTIONS_ATTRIBUTE, declared)
        renamed.update(dict.fromkeys(declared.get("aliases", ()), made.module_path))
        return made

    return decorate if function is None else decorate(function)


def check_against(function: Callable[..., Any], options: dict[str, Any]) -> None:
    if options.get("atomic") and inspect.iscoroutinefunction(function):
        raise ValueError("atomic: Django has no transactions in async code")
    parameters = signature_of(function).parameters
    rest = next((name for name, p in parameters.items() if p.kind is p.VAR_KEYWORD), None)
    used = {
        **{
            name: fields_of(options[name]) for name in OPTIONS if isinstance(options.get(name), str)
        },
        "tags": [n for t in options.get("tags", ()) if isinstance(t, str) for n in fields_of(t)],
        "secret_args": options.get("secret_args", ()),
        "idempotency_ignores": options.get("idempotency_ignores", ()),
        "editable": options.get("editable") or (),
    }
    for option, names in used.items():
        for name in names:
            if name == rest:
                raise ValueError(f"{option}: name the keywords themselves, not **{rest}")
            if name not in parameters and not rest:
                raise ValueError(f"{option}: {values.unknown('argument', name, parameters)}")
