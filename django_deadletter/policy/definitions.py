"""From a task's name to its function and policy, as the running code has them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ..compat import Task
from ..conf import cached_until_settings_change
from ..errors import UnknownTask
from ..redaction import Redactor
from .options import Policy, build_policy

# An attribute of the function survives `Task.using()` and works under every backend.
OPTIONS_ATTRIBUTE = "_deadletter_options"


@dataclass(frozen=True)
class Definition:
    name: str
    policy: Policy
    # Without the `context` parameter, which callers never pass.
    signature: inspect.Signature
    positional_names: tuple[str, ...]

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments under their parameters' names. It works for calls that do not fit too."""
        named = dict(zip(self.positional_names, args, strict=False))
        if rest := list(args[len(named) :]):
            parameters = self.signature.parameters.values()
            named[next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "*")] = rest
        return {**named, **kwargs}

    def with_defaults(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        parameters = self.signature.parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return defaults | self.by_name(args, kwargs)

    def redactor(self, arguments: Mapping[str, Any]) -> Redactor:
        """The redactor for one job, from its arguments by name."""
        return Redactor.for_arguments(arguments)


def define(task: "Task[Any, Any]") -> Definition:
    return _define(task.func, task.takes_context)


@cached_until_settings_change
def _define(function: Callable[..., Any], takes_context: bool) -> Definition:
    name = f"{function.__module__}.{function.__qualname__}"
    parameters = list(inspect.signature(function).parameters.values())[takes_context:]
    return Definition(
        name=name,
        policy=build_policy(name, getattr(function, OPTIONS_ATTRIBUTE, {})),
        signature=inspect.Signature(parameters),
        positional_names=tuple(p.name for p in parameters if p.kind < p.VAR_POSITIONAL),
    )


def define_missing(name: str) -> Definition:
    """What is known about a task that this code lacks: only what the settings say."""
    return Definition(name, build_policy(name, {}), inspect.Signature(), ())


@cached_until_settings_change
def find_task(name: str) -> "Task[Any, Any]":
    """Import a task. Whatever goes wrong is the cause of an `UnknownTask`."""
    try:
        return _import_task(name)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UnknownTask(f"{name} cannot be loaded: {cause}", reason=cause) from error


def find_definition(name: str) -> Definition:
    try:
        return define(find_task(name))
    except UnknownTask:
        return define_missing(name)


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
