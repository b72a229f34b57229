"""Checking arguments against a function's type hints. Hints validate, and never convert."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from .annotations import resolve


@dataclass(frozen=True)
class Hint:
    type: Any
    # False where msgspec cannot tell what JSON stands for the type.
    is_checkable: bool
    has_validators: bool
    # `limit: int = None` is loose, but common.
    defaults_to_none: bool

    def check(self, value: Any) -> None:
        """Raises `TypeError` for the wrong shape, and `ValidationError` from a validator."""
        if value is None and self.defaults_to_none:
            return
        if self.is_checkable and (problem := _misfit(self.type, value)):
            raise TypeError(problem)
        if self.has_validators:
            for validator, part in _validators(self.type, value):
                validator(part)


def hints_of(function: Callable[..., Any], signature: inspect.Signature) -> dict[str, Hint]:
    """By parameter. For `*args` the hint is of the list, and for `**kwargs` of each value."""
    module = inspect.unwrap(function).__module__
    hints = {}
    for name, parameter in signature.parameters.items():
        if parameter.annotation is parameter.empty:
            continue
        hint = resolve(parameter.annotation, module)
        if parameter.kind is parameter.VAR_POSITIONAL:
            hint = list[hint]  # type: ignore[valid-type]
        hints[name] = Hint(
            hint, _is_checkable(hint), _has_validators(hint), parameter.default is None
        )
    return hints


def _is_checkable(hint: Any) -> bool:
    try:
        described = repr(msgspec.inspect.type_info(hint))
    except Exception:  # Such as `date | str`, whose members are both strings in JSON.
        return False
    # msgspec would expect bytes as base64, but Django delivers them as text.
    return not any(f"{kind}Type(" in described for kind in ("Custom", "Bytes", "ByteArray"))


def _misfit(hint: Any, value: Any) -> str | None:
    try:
        msgspec.convert(value, hint, strict=True)
    except msgspec.ValidationError as error:
        return str(error)
    except UnicodeError:  # A lone surrogate, where msgspec has to read the text.
        return "it is not valid Unicode"
    return None


def _own_validators(hint: Any) -> list[Callable[[Any], Any]]:
    extras = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    return [extra for extra in extras if callable(extra) and not inspect.isclass(extra)]


def _has_validators(hint: Any) -> bool:
    return bool(_own_validators(hint)) or any(map(_has_validators, get_args(hint)))


def _validators(hint: Any, value: Any) -> Iterator[tuple[Callable[[Any], Any], Any]]:
    """Each validator in a hint, with the part of the value that it is about."""
    origin, members = get_origin(hint), get_args(hint)
    if value is None or not members:
        return
    if origin is Annotated:
        yield from ((validator, value) for validator in _own_validators(hint))
        yield from _validators(members[0], value)
    elif origin in (Union, UnionType):
        fitting = (m for m in members if m is not NoneType)
        yield from _validators(
            next((m for m in fitting if not (_is_checkable(m) and _misfit(m, value))), None), value
        )
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _validators(members[-1], item)
    elif isinstance(value, list):
        fixed = origin is tuple and members[-1] is not Ellipsis
        for member, item in zip(
            members if fixed else members[:1] * len(value), value, strict=False
        ):
            yield from _validators(member, item)
