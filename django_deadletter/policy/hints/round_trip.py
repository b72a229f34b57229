"""The check at enqueue that a handler will receive an argument as it was passed."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence, Set
from decimal import Decimal
from typing import Any

from ...payloads import encoding


def losses(given: Any, arrived: Any, path: str = "") -> Iterator[str]:
    """Describe each part of a value that changed in its round trip through JSON and its hint."""
    if isinstance(given, float) and isinstance(arrived, Decimal):
        yield f"{path}: a float is not exact. Pass a Decimal, or its text."
    elif isinstance(given, str | int | float | bytes | None):
        return  # Django lets these arrive as JSON, and also their subclasses such as TextChoices.
    elif isinstance(given, Mapping):
        yield from _losses_of_mapping(given, arrived, path)
    elif isinstance(given, Set) and not isinstance(arrived, Set):
        yield f"{path}: its type hint would not bring back a set. Pass a list."
    elif isinstance(given, Sequence | Set):
        if isinstance(arrived, Set):
            given, arrived = encoding.in_order(given), encoding.in_order(arrived)
        if isinstance(arrived, Sequence):  # Otherwise it is the value of an enum's member.
            for index, pair in enumerate(zip(given, arrived, strict=False)):
                yield from losses(*pair, f"{path}[{index}]")
    elif not dataclasses.is_dataclass(arrived):
        if not isinstance(given, type(arrived)):
            yield _wrong_type(given, arrived, path)
    elif type(given) is not type(arrived):
        yield _wrong_type(given, arrived, path)
    else:
        for field in dataclasses.fields(arrived):
            before, after = getattr(given, field.name), getattr(arrived, field.name)
            yield from losses(before, after, f"{path}.{field.name}")
            is_scalar = isinstance(before, str | int | float | Decimal)
            if is_scalar and type(before) is type(after) and str(before) != str(after):
                yield f"{path}.{field.name}: its class changes it each time that it is built."


def _losses_of_mapping(given: Mapping[Any, Any], arrived: Any, path: str) -> Iterator[str]:
    if dataclasses.is_dataclass(arrived):
        names = {field.name for field in dataclasses.fields(arrived)}
        for name, value in given.items():
            if name in names:
                yield from losses(value, getattr(arrived, name), f"{path}[{name!r}]")
            else:
                yield f"{path}: {type(arrived).__qualname__} has no field {name!r}."
    elif isinstance(arrived, Mapping):
        if len(given) != len(arrived):
            yield f"{path}: two of its keys would arrive as one."
        for (key, value), (new_key, new_value) in zip(given.items(), arrived.items(), strict=False):
            if isinstance(new_key, str) and not isinstance(key, str | bytes):
                yield _wrong_type(key, new_key, f"{path} (a key)")
            yield from losses(key, new_key, f"{path} (a key)")
            yield from losses(value, new_value, f"{path}[{key!r}]")


def _wrong_type(given: Any, arrived: Any, path: str) -> str:
    passed, other = type(given).__qualname__, type(arrived).__qualname__
    return (
        f"{path}: this {passed} would arrive as {other}. Its type hint has to name {passed}, and "
        "not in a union with a type that has the same JSON, such as str."
    )
