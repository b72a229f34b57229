"""A task's function and policy, as the running code has them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured, ValidationError

from ..core.compat import Task
from ..core.conf import cached_until_settings_change
from ..errors import InvalidInput, UnknownTask
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..payloads.envelopes import likeness
from ..payloads.redaction import Redactor
from . import decoding, sources
from .annotations import signature_of
from .hints import Hint, Misfit
from .names import find_task, new_name_of
from .options import Policy, build_policy
from .validation import OTHER_KEYWORDS, hints_of, losses, return_hint_of

# An attribute of the function survives `Task.using()` and works under every backend.
OPTIONS_ATTRIBUTE = "_deadletter_options"
# A function with `**kwargs` can be called in endless ways.
_MOST_SHAPES = 100


class _Converted(Arguments):
    """Arguments as their hints say. They are for the task's own code, and are never stored."""


@dataclass(frozen=True)
class Definition:
    name: str
    policy: Policy
    # Without the `context` parameter, which callers never pass.
    signature: inspect.Signature = field(default_factory=inspect.Signature)
    positional_names: tuple[str, ...] = ("*args",)
    hints: Mapping[str, Hint] = field(default_factory=dict)
    return_hint: Hint = field(default_factory=lambda: Hint(Any))
    # Another decorator may add or consume arguments, and still show the inner signature.
    is_wrapped: bool = False
    is_async: bool = False
    function: Callable[..., Any] | None = None
    # The shapes of call that are known to fit the signature. Binding is slow.
    _fitting: set[tuple[Any, ...]] = field(default_factory=set, compare=False, init=False)

    @property
    def names(self) -> tuple[str, ...]:
        """Keys and effects belong to all of them."""
        return (self.name, *self.policy.aliases)

    @cached_property
    def converts(self) -> bool:
        """Whether any argument can arrive as something other than its JSON."""
        return any(hint.converts for hint in self.hints.values())

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Return a new call's arguments as JSON. Raises `TypeError` for what would not arrive."""
        if self.converts:
            args, kwargs = self.as_json(args, kwargs)
        return Arguments.of_call(args, kwargs, self.positional_names)

    def as_json(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, verify: bool = True
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return a call with JSON for each argument whose hint converts, and the rest untouched."""
        call, stored = self._call(args, kwargs), {}
        for name, value, hint in self._converting(call):
            stored[name] = encoding.normalize(value, f"Argument {name!r}", typed=True)
            try:
                problem = verify and next(losses(value, hint.read(stored[name])), "")
            except (Misfit, ValidationError) as error:
                problem = f": {words_of(error)}"
            if problem:
                # With all the arguments, because a message may quote any of their secrets.
                shown = likeness(args, kwargs, self.positional_names)[0].with_values(stored)
                raise TypeError(f"Argument {name!r}{self.redactor(shown).text(problem, 1000)}")
        call = call.with_values(stored)
        return call.args, call.kwargs

    def as_hinted(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return a call whose JSON is converted where it fits its hint, and the rest untouched."""
        call, converted = self._call(args, kwargs), {}
        for name, value, hint in self._converting(call):
            with suppress(Misfit):
                converted[name] = hint.read(value) if encoding.is_json(value) else value
        call = call.with_values(converted)
        return call.args, call.kwargs

    def result(self, stored: Any) -> Any:
        """Return a stored result as the return hint says, or as JSON if it does not fit."""
        if self.return_hint.converts:
            with suppress(Exception):  # A dataclass runs the project's code as it is built.
                return self.return_hint.read(stored)
        return stored

    def with_defaults(self, arguments: Arguments) -> dict[str, Any]:
        """Return all arguments by name. Defaults are JSON too, unless `prepare` gave the rest."""
        is_converted = isinstance(arguments, _Converted)
        return (self._defaults if is_converted else self._json_defaults) | arguments.by_name()

    def with_raw_defaults(self, arguments: Arguments) -> dict[str, Any] | None:
        """`with_defaults` as release 0.1.0 made keys from it, or None if that is the same."""
        raw, named = self._defaults | arguments.by_name(), self.with_defaults(arguments)
        return None if all(raw[name] is named[name] for name in raw) else raw

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        parameters = self.signature.parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    @cached_property
    def _json_defaults(self) -> dict[str, Any]:
        """So that a key is the same whether a value is passed or left to its default."""
        defaults = dict(self._defaults)
        for name, value in defaults.items():
            with suppress(TypeError, ValueError):  # Such as a sentinel.
                defaults[name] = encoding.normalize(value, name, typed=True)
        return defaults

    def redactor(self, arguments: Arguments) -> Redactor:
        redactor = arguments.redactor(self.policy.secret_args)
        words = decoding.words_in(arguments)
        return Redactor.joined([redactor, Redactor(words)]) if words else redactor

    def check(self, arguments: Arguments) -> dict[str, Any]:
        """
        Check JSON arguments, and return by name those that their hints convert.

        Raises `TypeError`, or a validator's `ValidationError`, with no secret in it.
        """
        if self.policy.atomic and self.is_async:
            raise ImproperlyConfigured(f"{self.name} is async, so it cannot be atomic.")
        shape = (len(arguments.args), *arguments.kwargs)
        try:
            if shape not in self._fitting:
                self.signature.bind(*arguments.args, **arguments.kwargs)
                if len(self._fitting) < _MOST_SHAPES:
                    self._fitting.add(shape)
        except TypeError as error:
            if not self.is_wrapped:
                raise TypeError(f"{self.name}(): {error}") from None
            needs_names = self.policy.secret_args or self.policy.idempotency_key or self.converts
            if arguments.args and needs_names:
                problem = "a decorator changes its parameters, so pass its arguments by keyword"
                raise TypeError(f"{self.name}(): {problem}") from None
            if arguments.args:
                return {}  # Nobody can tell which hint is about which argument.
        converted = {}
        for name, value in arguments.by_name().items() if self.hints else ():
            try:
                hint = self._hint_for(name, value)
                if hint and (new := hint.check(value)) is not value:
                    converted[name] = new
            except (TypeError, ValidationError) as error:
                problem = self.redactor(arguments).text(words_of(error), 1000)
                kind = TypeError if isinstance(error, TypeError) else ValidationError
                raise kind(f"Argument {name!r}: {problem}") from None
        return converted

    def prepare(self, stored: Arguments, version: int) -> Arguments:
        """Return what today's function is called with: upgraded, checked and converted."""
        arguments = stored if version == self.policy.version else self.upgraded(stored, version)
        try:
            converted = self.check(arguments)
        except (TypeError, ValidationError) as error:
            raise InvalidInput(words_of(error), reason="arguments_do_not_fit") from None
        if converted or self.policy.precheck:
            return _Converted(**vars(arguments.with_values(converted)))
        return arguments

    def upgraded(self, stored: Arguments, version: int) -> Arguments:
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
        named = self.as_json((), decoding.decode(self.policy, body), verify=False)[1]
        return Arguments([], encoding.normalize(named, "The message"))

    def from_names(self, named: Any) -> Arguments:
        if not isinstance(named, Mapping):
            raise TypeError(f"`upgrade` must return a dictionary of arguments, not {type(named)}")
        kwargs, parameters = dict(named), self.signature.parameters.values()
        has_rest = any(p.kind is p.VAR_POSITIONAL and p.name in kwargs for p in parameters)
        args: list[Any] = []
        for p in parameters:
            if p.name in kwargs and p.kind is p.VAR_POSITIONAL:
                args += kwargs.pop(p.name)
            elif p.name in kwargs and p.kind <= (p.POSITIONAL_OR_KEYWORD if has_rest else 0):
                args.append(kwargs.pop(p.name))
        # Stored jobs are not new calls: `check` says later whether their arguments fit.
        return Arguments.of_call(*self.as_json(args, kwargs, verify=False), self.positional_names)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return Arguments(list(args), dict(kwargs), list(self.positional_names[: len(args)]))

    def _hint_for(self, name: str, value: Any) -> Hint | None:
        # `limit: int = None` is loose, but common.
        if value is None and self._defaults.get(name, ...) is None:
            return None
        if hint := self.hints.get(name):
            return hint
        return None if name in self.signature.parameters else self.hints.get(OTHER_KEYWORDS)

    def _converting(self, call: Arguments) -> list[tuple[str, Any, Hint]]:
        """Return each argument whose hint converts, with its name and that hint."""
        named = call.by_name()
        hinted = ((name, value, self._hint_for(name, value)) for name, value in named.items())
        return [(name, value, hint) for name, value, hint in hinted if hint and hint.converts]


def words_of(error: Exception) -> str:
    return " ".join(error.messages) if isinstance(error, ValidationError) else str(error)


def define(task: "Task[Any, Any]") -> Definition:
    return _define(task.func, task.takes_context)


def define_bridged(name: str, function: Callable[..., Any]) -> Definition:
    """For another system's task, whose policy is in the settings."""
    return _define(function, False, name)


@cached_until_settings_change
def _define(function: Callable[..., Any], takes_context: bool, name: str = "") -> Definition:
    name = name or f"{function.__module__}.{function.__qualname__}"
    declared = getattr(function, OPTIONS_ATTRIBUTE, None)
    whole = signature_of(function)
    parameters = list(whole.parameters.values())[takes_context:]
    signature = inspect.Signature(parameters)
    by_kind = {p.kind: p.name for p in parameters}
    return Definition(
        name=name,
        policy=build_policy(name, declared or {}),
        signature=signature,
        positional_names=(
            *(p.name for p in parameters if p.kind < p.VAR_POSITIONAL),
            "*" + by_kind.get(inspect.Parameter.VAR_POSITIONAL, "args"),
        ),
        # Django promises nothing about hints, so a plain task's are left alone.
        hints={} if declared is None else hints_of(function, signature),
        return_hint=Hint(Any) if declared is None else return_hint_of(function, whole),
        is_wrapped=hasattr(function, "__wrapped__"),
        is_async=iscoroutinefunction(function),
        function=function,
    )


def import_definition(name: str) -> Definition:
    try:
        return define(find_task(name))
    except UnknownTask:
        if function := sources.find(name):
            return define_bridged(name, function)
        if (new_name := new_name_of(name)) and (function := sources.find(new_name)):
            return define_bridged(new_name, function)
        raise


# Maintenance puts one in its place that an import cannot hold up for ever.
loader: Callable[[str], Definition] = import_definition


def load_definition(name: str) -> Definition:
    """Of a task of ours, or else of a bridge's. Raises `UnknownTask`."""
    return loader(name)


def find_definition(name: str) -> Definition:
    """For a task that this code lacks, it has only what the settings say."""
    try:
        return load_definition(name)
    except UnknownTask:
        return from_settings_alone(name)


def from_settings_alone(name: str) -> Definition:
    return Definition(name, build_policy(name, {}))
