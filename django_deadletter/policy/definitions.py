"""A task as the running code defines it: its function and policy, and the checks of its calls."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured, ValidationError

from ..core.compat import Task
from ..core.conf import cached_until_settings_change
from ..errors import InvalidInput, UnknownTask
from ..payloads import encoding
from ..payloads.arguments import Arguments, label
from ..payloads.envelopes import likeness
from ..payloads.redaction import Redactor
from . import decoding, sources
from .annotations import signature_of
from .hints.hint import Hint
from .hints.reading import HintMismatch, read, read_and_validate
from .hints.round_trip import losses
from .hints.signatures import TypedSignature, parameter_hints, return_hint
from .names import find_task, new_name_of
from .options import Policy, build_policy

# The function's attribute that holds its checked options. An attribute of the function survives
# `Task.using()` and works under every backend.
OPTIONS_ATTRIBUTE = "_deadletter_options"
# A function with `**kwargs` can be called in endless ways.
_MOST_SHAPES = 500


class _Converted(Arguments):
    """Arguments that their hints have converted for the task's own code. They are never stored."""


@dataclass(frozen=True)
class Definition(TypedSignature):
    """A task's name, policy and function."""

    name: str
    policy: Policy
    # It is None if this code lacks the task.
    function: Callable[..., Any] | None = None
    is_async: bool = False
    # What `_check_shape` returned for each set of argument names and types. Binding is slow.
    _hints_by_shape: dict[tuple[Any, ...], dict[str, Hint]] = field(
        default_factory=dict, compare=False, init=False
    )

    @property
    def names(self) -> tuple[str, ...]:
        """The current name and then the old ones. Keys and effects belong to all of them."""
        return (self.name, *self.policy.aliases)

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Return a new call's arguments as JSON. Raises `TypeError` for what would not arrive."""
        if self.converts:
            args, kwargs = self.as_json(args, kwargs)
        return Arguments.of_call(args, kwargs, self.positional_names)

    def as_json(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return a new call with JSON for each argument whose hint brings the value back."""
        stored: dict[str, Any] = {}

        def convert(name: str, value: Any, hint: Hint) -> Any:
            stored[name] = encoding.normalize(value, label(name), typed=True)
            try:
                problem = next(losses(value, read(hint, stored[name])), "")
            except (HintMismatch, ValidationError) as error:
                problem = f": {words_of(error)}"
            if problem:
                # The redactor gets all the arguments, because a message may quote any secret.
                shown = likeness(args, kwargs, self.positional_names)[0].with_values(stored)
                raise TypeError(label(name) + self.redactor(shown).text(problem, 1000))
            return stored[name]

        return self._map_converting(args, kwargs, convert)

    def with_defaults(self, arguments: Arguments) -> dict[str, Any]:
        """Return all arguments by name. Defaults are JSON too, unless `prepare` gave the rest."""
        is_converted = isinstance(arguments, _Converted)
        return (self.defaults if is_converted else self.json_defaults) | arguments.by_name()

    def redactor(self, arguments: Arguments) -> Redactor:
        redactor = arguments.redactor(self.policy.secret_args)
        words = decoding.words_in(arguments)
        return Redactor.joined([redactor, Redactor(words)]) if words else redactor

    def check(self, arguments: Arguments) -> dict[str, Any]:
        """
        Check JSON arguments, and return by name those that their hints convert.

        Raises `TypeError`, or a validator's `ValidationError`, with no secret in it.
        """
        args, kwargs = arguments.args, arguments.kwargs
        types = map(type, (*args, *kwargs.values()))
        shape = (len(args), len(kwargs), *arguments.names, *kwargs, *types)
        if (hints := self._hints_by_shape.get(shape)) is None:
            hints = self._check_shape(arguments)
            if len(self._hints_by_shape) < _MOST_SHAPES:
                self._hints_by_shape[shape] = hints
        converted = {}
        named = arguments.by_name() if hints else {}
        for name, hint in hints.items():
            try:
                if (new := read_and_validate(hint, named[name])) is not named[name]:
                    converted[name] = new
            except (TypeError, ValidationError) as error:
                problem = self.redactor(arguments).text(words_of(error), 1000)
                kind = TypeError if isinstance(error, TypeError) else ValidationError
                raise kind(f"{label(name)}: {problem}") from None
        return converted

    def _check_shape(self, arguments: Arguments) -> dict[str, Hint]:
        """Check a call by its names and types alone, and return the hints that need its values."""
        if self.policy.atomic and self.is_async:
            raise ImproperlyConfigured(f"{self.name} is async, so it cannot be atomic.")
        try:
            self.signature.bind(*arguments.args, **arguments.kwargs)
        except TypeError as error:
            # Another decorator may add or consume arguments, and still show the inner signature.
            if not hasattr(self.function, "__wrapped__"):
                raise TypeError(f"{self.name}(): {error}") from None
            needs_names = self.policy.secret_args or self.policy.idempotency_key or self.converts
            if arguments.args and needs_names:
                problem = "a decorator changes its parameters, so pass its arguments by keyword"
                raise TypeError(f"{self.name}(): {problem}") from None
            if arguments.args:
                return {}  # Nobody can tell which hint is about which argument.
        return {
            name: hint
            for name, value in arguments.by_name().items()
            if (hint := self.hint_for(name, value))
            and not (hint.type is type(value) and hint.type in encoding.PLAIN)
        }

    def prepare(self, stored: Arguments, version: int) -> Arguments:
        """Return the arguments to call the function with: upgraded, checked and converted."""
        arguments = stored if version == self.policy.version else self.upgraded(stored, version)
        try:
            converted = self.check(arguments)
        except (TypeError, ValidationError) as error:
            raise InvalidInput(words_of(error), reason="arguments_do_not_fit") from None
        if converted or self.policy.precheck:
            return _Converted(**vars(arguments.with_values(converted)))
        return arguments

    def upgraded(self, stored: Arguments, version: int) -> Arguments:
        """Return a stored job's JSON arguments as the task's current version takes them."""
        if version == decoding.UNDECODED:
            body = decoding.kept_in(stored)
            with decoding.refusals(self.policy):
                return self.decode(body)
        if version > self.policy.version:
            raise UnknownTask(
                f"The job has version {version} of {self.name}, and this code only knows "
                f"version {self.policy.version}.",
                reason="payload_too_new",
            )
        if version < self.policy.version and self.policy.upgrade:
            stored = replace(
                self.from_names(self.policy.upgrade(stored.by_name(), version)),
                secret=stored.secret,
                inherited=stored.inherited,
            )
        return stored

    def decode(self, body: decoding.Body) -> Arguments:
        """Return the JSON arguments of a stream's message, whose decoder may give typed values."""
        named = self._unchecked_json((), decoding.decode(self.policy, body))[1]
        return Arguments([], encoding.normalize(named, "The message"))


def words_of(error: Exception) -> str:
    return " ".join(error.messages) if isinstance(error, ValidationError) else str(error)


def define(task: "Task[Any, Any]") -> Definition:
    return _define(task.func, task.takes_context)


def define_bridged(name: str, function: Callable[..., Any]) -> Definition:
    """Return the definition of another system's task, whose policy is in the settings."""
    return _define(function, False, name)


@cached_until_settings_change
def _define(function: Callable[..., Any], takes_context: bool, name: str = "") -> Definition:
    name = name or f"{function.__module__}.{function.__qualname__}"
    declared = getattr(function, OPTIONS_ATTRIBUTE, None)
    whole = signature_of(function)
    signature = inspect.Signature(list(whole.parameters.values())[takes_context:])
    return Definition(
        name,
        build_policy(name, declared or {}),
        function,
        is_async=iscoroutinefunction(function),
        signature=signature,
        # Django promises nothing about hints, so those of a plain Django task are ignored.
        hints={} if declared is None else parameter_hints(function, signature),
        return_hint=Hint(Any) if declared is None else return_hint(function, whole),
    )


def import_definition(name: str) -> Definition:
    """Import the task with this name or alias: one of ours, or else a bridge's."""
    try:
        return define(find_task(name))
    except UnknownTask:
        if function := sources.find(name):
            return define_bridged(name, function)
        if (new_name := new_name_of(name)) and (function := sources.find(new_name)):
            return define_bridged(new_name, function)
        raise


# Maintenance replaces this loader with one that gives up on an import that hangs.
loader: Callable[[str], Definition] = import_definition


def load_definition(name: str) -> Definition:
    """Return the definition for a stored task name, or raise `UnknownTask`."""
    return loader(name)


def find_definition(name: str) -> Definition:
    """Return the definition for a stored task name, from the settings if the task is unknown."""
    try:
        return load_definition(name)
    except UnknownTask:
        return from_settings_alone(name)


def from_settings_alone(name: str) -> Definition:
    return Definition(name, build_policy(name, {}))
