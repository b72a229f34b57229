"""Django's `task` decorator, plus a policy."""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, Unpack, overload

from ..core import compat, values
from ..core.compat import Task
from ..policy.annotations import signature_of
from ..policy.definitions import OPTIONS_ATTRIBUTE
from ..policy.keys import check_debounce, fields_of
from ..policy.names import declare_once, renamed
from ..policy.options import (
    ARGUMENT_NAMES,
    KEY,
    TEMPLATES,
    build_policy,
    check_options,
    options_marked,
)
from .hinted_task import as_hinted_task
from .task_options import TaskOptions

P = ParamSpec("P")
R = TypeVar("R")

_DJANGO_OPTIONS = ("priority", "queue_name", "backend", "takes_context")


class BadOption(TypeError):
    """An option of `@task` is wrong. The system checks tell this from other import errors."""


class _Decorator(Protocol):
    """What `task(...)` returns. An async task's result is what its coroutine returns."""

    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> "Task[P, R]": ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> "Task[P, R]": ...


class _DecoratorWithContext(Protocol):
    """The same, for a function whose first argument is not passed to `enqueue`."""

    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> "Task[P, R]": ...
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> "Task[P, R]": ...


@overload
def task(
    *, takes_context: Literal[True], **options: Unpack[TaskOptions]
) -> _DecoratorWithContext: ...
@overload
def task(
    *, takes_context: Literal[False] = False, **options: Unpack[TaskOptions]
) -> _Decorator: ...
@overload
def task(
    function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
    *,
    takes_context: Literal[True],
    **options: Unpack[TaskOptions],
) -> "Task[P, R]": ...
@overload
def task(
    function: Callable[Concatenate[Any, P], R],
    *,
    takes_context: Literal[True],
    **options: Unpack[TaskOptions],
) -> "Task[P, R]": ...
@overload
def task(
    function: Callable[P, Coroutine[Any, Any, R]],
    *,
    takes_context: Literal[False] = False,
    **options: Unpack[TaskOptions],
) -> "Task[P, R]": ...
@overload
def task(
    function: Callable[P, R],
    *,
    takes_context: Literal[False] = False,
    **options: Unpack[TaskOptions],
) -> "Task[P, R]": ...
def task(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Make a function a task. It takes Django's options and those of a policy."""
    for_django = {name: options.pop(name) for name in _DJANGO_OPTIONS if name in options}

    def decorate(function: Callable[..., Any]) -> Any:
        made = as_hinted_task(compat.task(function, **for_django))
        try:
            declared = check_options(options)
            check_against(function, declared)
            # The settings may give the key.
            policy = build_policy(made.module_path, declared) if "debounce" in declared else None
            if policy and policy.debounce:
                check_debounce(policy.unique_key, policy.ordering_key)
            declare_once(function, options)
        except ValueError as error:
            raise BadOption(f"@task on {made.module_path}: {error}") from None
        setattr(function, OPTIONS_ATTRIBUTE, declared)
        renamed.update(dict.fromkeys(declared.get("aliases", ()), made.module_path))
        return made

    return decorate if function is None else decorate(function)


def check_against(function: Callable[..., Any], options: dict[str, Any]) -> None:
    """Raise `ValueError` if the options do not fit the function or name unknown arguments."""
    if options.get("atomic") and inspect.iscoroutinefunction(function):
        raise ValueError("atomic: Django has no transactions in async code")
    parameters = signature_of(function).parameters
    rest = next((name for name, p in parameters.items() if p.kind is p.VAR_KEYWORD), None)
    for option, name in _arguments_named_by(options):
        if name == rest:
            raise ValueError(f"{option}: name the keywords themselves, not **{rest}")
        if name not in parameters and not rest:
            raise ValueError(f"{option}: {values.unknown('argument', name, parameters)}")


def _arguments_named_by(options: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield an option's name with the name of each argument that the option refers to."""
    rules = [(option, options.get(option)) for option in options_marked(KEY)]
    for option in options_marked(TEMPLATES):
        rules += [(option, rule) for rule in options.get(option, ())]
    for option, rule in rules:
        if isinstance(rule, str):
            yield from ((option, name) for name in fields_of(rule))
    for option in options_marked(ARGUMENT_NAMES):
        yield from ((option, name) for name in options.get(option) or ())
