"""Django's `task` decorator, plus a policy."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from . import compat, values
from .compat import Task, TaskContext
from .policy.definitions import OPTIONS_ATTRIBUTE
from .policy.keys import fields_of
from .policy.options import check_options

P = ParamSpec("P")
R = TypeVar("R")

_DJANGO_OPTIONS = ("priority", "queue_name", "backend", "takes_context")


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
        made = compat.task(function, **for_django)
        try:
            declared = check_options(options)
            _check_argument_names(function, declared)
        except ValueError as error:
            raise TypeError(f"@task on {made.module_path}: {error}") from None
        setattr(function, OPTIONS_ATTRIBUTE, declared)
        return made

    return decorate if function is None else decorate(function)


def _check_argument_names(function: Callable[..., Any], options: dict[str, Any]) -> None:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    key = options.get("idempotency_key")
    for name in fields_of(key) if isinstance(key, str) else ():
        if name not in parameters:
            raise ValueError(f"idempotency_key: {values.unknown('argument', name, parameters)}")
