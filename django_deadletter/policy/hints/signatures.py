"""A function's parameters and hints, applied to whole calls."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

from ...payloads import encoding
from ...payloads.arguments import Arguments, label
from ..annotations import fields_of, is_typed_dict, resolve, special_form
from .hint import Hint
from .reading import HintMismatch, read

# The key in `hints` for every keyword that `**kwargs` collects.
_OTHER_KEYWORDS = "**"


@dataclass(frozen=True, kw_only=True)
class TypedSignature:
    """The parameters of a task's function, with their hints."""

    # It leaves out the `context` parameter, which callers never pass.
    signature: inspect.Signature = field(default_factory=inspect.Signature)
    hints: Mapping[str, Hint] = field(default_factory=dict)
    return_hint: Hint = field(default_factory=lambda: Hint(Any))

    @cached_property
    def positional_names(self) -> tuple[str, ...]:
        """The positional parameters, and then a name such as "*args" for any further values."""
        parameters = self.signature.parameters.values()
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        return (*(p.name for p in parameters if p.kind < p.VAR_POSITIONAL), f"*{rest}")

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = self.signature.parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    @cached_property
    def converts(self) -> bool:
        """Whether any argument can arrive as something other than its JSON."""
        return any(hint.converts for hint in self.hints.values())

    @cached_property
    def json_defaults(self) -> dict[str, Any]:
        """The defaults as JSON, so that a key is the same whether or not a default is passed."""
        defaults = dict(self.defaults)
        for name, value in defaults.items():
            with suppress(TypeError, ValueError):  # Such as a sentinel.
                defaults[name] = encoding.normalize(value, name, typed=True)
        return defaults

    def hint_for(self, name: str, value: Any) -> Hint | None:
        # `limit: int = None` is loose, but common.
        if value is None and self.defaults.get(name, ...) is None:
            return None
        if hint := self.hints.get(name):
            return hint
        return None if name in self.signature.parameters else self.hints.get(_OTHER_KEYWORDS)

    def as_hinted(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return a call whose JSON is converted where it fits its hint, and the rest untouched."""

        def convert(name: str, value: Any, hint: Hint) -> Any:
            with suppress(HintMismatch):
                return read(hint, value) if encoding.is_json(value) else value
            return value

        return self._map_converting(args, kwargs, convert)

    def from_names(self, named: Any) -> Arguments:
        """Return the JSON arguments for values by name, as an upgrade or an edit gives them."""
        if not isinstance(named, Mapping):
            raise TypeError(f"`upgrade` must return a dictionary of arguments, not {type(named)}")
        kwargs, parameters = dict(named), self.signature.parameters.values()
        has_rest = any(p.kind is p.VAR_POSITIONAL and p.name in kwargs for p in parameters)
        args: list[Any] = []
        for p in parameters:
            by_position = p.kind is p.POSITIONAL_ONLY or (has_rest and p.kind < p.VAR_POSITIONAL)
            if p.name in kwargs and p.kind is p.VAR_POSITIONAL:
                args += kwargs.pop(p.name)
            elif p.name in kwargs and by_position:
                args.append(kwargs.pop(p.name))
        return Arguments.of_call(*self._unchecked_json(args, kwargs), self.positional_names)

    def result(self, stored: Any) -> Any:
        """Return a stored result as the return hint says, or as JSON if it does not fit."""
        if self.return_hint.converts:
            with suppress(Exception):  # A dataclass runs the project's code as it is built.
                return read(self.return_hint, stored)
        return stored

    def _unchecked_json(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return a stored job's call as JSON. Whether it fits the hints is checked later."""
        return self._map_converting(
            args, kwargs, lambda name, value, _: encoding.normalize(value, label(name), typed=True)
        )

    def _map_converting(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        convert: Callable[[str, Any, Hint], Any],
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return a call in which `convert` has replaced each argument whose hint converts."""
        call = Arguments(list(args), dict(kwargs), list(self.positional_names[: len(args)]))
        converted = {
            name: convert(name, value, hint)
            for name, value in call.by_name().items()
            if (hint := self.hint_for(name, value)) and hint.converts
        }
        call = call.with_values(converted)
        return call.args, call.kwargs


def parameter_hints(function: Callable[..., Any], signature: inspect.Signature) -> dict[str, Hint]:
    """Return the hints by parameter name. The hint for `*args` describes the list of them."""
    hints = {}
    for name, parameter in signature.parameters.items():
        if parameter.annotation is parameter.empty:
            continue
        hint = _resolve_in(function, parameter.annotation)
        unpacked = get_args(hint)[0] if special_form(hint) == "Unpack" else None
        if parameter.kind is parameter.VAR_POSITIONAL:
            hints[name] = Hint(Any if unpacked else list[hint])  # type: ignore[valid-type]
        elif parameter.kind is not parameter.VAR_KEYWORD:
            hints[name] = Hint(hint)
        elif is_typed_dict(unpacked):
            hints |= {keyword: Hint(item) for keyword, item in fields_of(unpacked).items()}
        else:
            hints[_OTHER_KEYWORDS] = Hint(hint)
    return hints


def return_hint(function: Callable[..., Any], signature: inspect.Signature) -> Hint:
    annotation = signature.return_annotation
    return Hint(Any if annotation is signature.empty else _resolve_in(function, annotation))


def _resolve_in(function: Callable[..., Any], annotation: Any) -> Any:
    return resolve(annotation, str(inspect.unwrap(function).__module__))
