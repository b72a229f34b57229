"""
Checking a JSON value against a hint, and converting it to the type that the hint names.

msgspec checks every part that stays JSON, and parses the scalars. It cannot read the whole value:
it has no validators, no durations in seconds and no unions such as `date | datetime`, it refuses a
hint with one unknown name in it, and it drops a TypedDict's other keys.
"""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time, timedelta
from functools import partial
from typing import Any, Literal, get_args

import msgspec

from ...payloads import encoding
from ..annotations import Unknown, is_typed_dict
from .hint import COLLECTIONS, Form, Hint

# The validators that are still to be called, each with the value to validate.
Pending = list[tuple[Callable[[Any], Any], Any]]


class HintMismatch(TypeError):
    """A JSON value does not fit its hint. Each enclosing reader adds its step to `path`."""

    path = ""

    def __str__(self) -> str:
        return super().__str__() + (f" - at `${self.path[:200]}`" if self.path else "")


def read(hint: Hint, value: Any) -> Any:
    """Return the value as the hint's type, or raise `HintMismatch`. The JSON is never changed."""
    return _read(hint, value, [])


def read_and_validate(hint: Hint, value: Any) -> Any:
    """Return what `read` does, after the hint's validators have accepted the value."""
    if hint.stays_json:
        return _checked(hint, value)
    pending: Pending = []
    value = _read(hint, value, pending)
    for validator, part in pending:
        validator(part)
    return value


def _checked(hint: Hint, value: Any) -> Any:
    if hint.is_checkable:
        _convert(value, hint.type)
    return value


def _read(hint: Hint, value: Any, pending: Pending) -> Any:
    return _checked(hint, value) if hint.stays_json else _READERS[hint.form](hint, value, pending)


def _read_at(hint: Hint, place: str | int, value: Any, pending: Pending) -> Any:
    try:
        return _read(hint, value, pending)
    except HintMismatch as error:
        error.path = (f"[{place}]" if isinstance(place, int) else f".{place}") + error.path
        raise


def _read_scalar(hint: Hint, value: Any, pending: Pending) -> Any:
    if hint.kind is timedelta and type(value) in (int, float):
        try:
            return timedelta(seconds=value)
        except (OverflowError, ValueError):
            raise HintMismatch("The duration is out of range") from None
    try:
        return _convert(value, hint.kind)
    except HintMismatch:
        # msgspec refuses an offset with seconds, which most zones had in the past.
        if hint.kind in (datetime, time):
            with suppress(TypeError, ValueError):
                if (parsed := hint.kind.fromisoformat(value)).isoformat() == value:
                    return parsed
        raise


def _read_choice(hint: Hint, value: Any, pending: Pending) -> Any:
    """Read a member of an enum, or one of a `Literal`'s values."""
    choices = get_args(hint.type) if hint.kind is Literal else hint.kind
    if hint.kind is not Literal and not isinstance(value, bool):
        with suppress(TypeError, ValueError):
            return hint.kind(value)  # It also knows combined flags, and calls `_missing_`.
    for choice in choices:
        with suppress(TypeError, ValueError):
            stored = encoding.normalize(choice, "", typed=True)
            if stored == value and type(stored) is type(value):
                return choice
    raise HintMismatch(f"Invalid enum value {value!r}")


def _read_annotated(hint: Hint, value: Any, pending: Pending) -> Any:
    inner = hint.members[0]
    arrived = _read(inner, value, pending)
    has_constraints = any(isinstance(extra, msgspec.Meta) for extra in get_args(hint.type))
    if has_constraints:
        _checked(hint, value if inner.stays_json else arrived)
    if arrived is not None:
        pending += [(validator, arrived) for validator in hint.validators]
    return arrived


def _read_union(hint: Hint, value: Any, pending: Pending) -> Any:
    mismatch = None
    for member in sorted(hint.members, key=lambda member: _rank(member, value)):
        if hint.allows_text and member.converts:
            return value
        own: Pending = []
        try:
            arrived = _read(member, value, own)
        except HintMismatch as error:
            mismatch = mismatch if member.kind is type(None) else error
        else:
            pending += own
            return arrived
    assert mismatch
    raise mismatch


def _rank(hint: Hint, value: Any) -> int:
    """Return a member's place in the order that a union tries. What fits as JSON stays JSON."""
    if not hint.converts:
        return 0 if hint.is_checkable and hint.kind not in (Any, Unknown) else 3
    is_record = hint.form == "record" and type(value) is dict
    return 2 if is_record and value.keys() - hint.fields.keys() else 1


def _read_collection(hint: Hint, value: Any, pending: Pending) -> Any:
    items = _convert(value, list)
    members = hint.members * len(items)
    if hint.kind is tuple and get_args(hint.type)[-1:] not in ((), (Ellipsis,)):
        members = hint.members
        if len(items) != len(members):
            raise HintMismatch(f"Expected `array` of length {len(members)}, got {len(items)}")
    converted = [_read_at(members[n], n, item, pending) for n, item in enumerate(items)]
    return _build(COLLECTIONS[hint.kind], converted)


def _read_mapping(hint: Hint, value: Any, pending: Pending) -> Any:
    keys, items = hint.members
    return {
        _read_key(keys, key, pending): _read_at(items, key, item, pending)
        for key, item in _convert(value, dict).items()
    }


def _read_key(hint: Hint, key: str, pending: Pending) -> Any:
    """Read a dictionary's key, which JSON stores as text even if it is a number."""
    try:
        return _read_at(hint, key, key, pending)
    except HintMismatch:
        with suppress(ValueError):
            if type(number := json.loads(key)) in (int, float):
                return _read_at(hint, key, number, pending)
        raise


def _read_record(hint: Hint, value: Any, pending: Pending) -> Any:
    if hint.is_a(tuple):
        if len(items := _convert(value, list)) > len(hint.fields):
            raise HintMismatch(f"Expected `array` of length {len(hint.fields)}, got {len(items)}")
        value = dict(zip(hint.fields, items, strict=False))
    given = _convert(value, dict)
    converted = {
        name: _read_at(member, name, given[name], pending)
        for name, member in zip(hint.fields, hint.members, strict=True)
        if name in given and not (given[name] is None and _defaults_to_none(hint, name))
    }
    if not is_typed_dict(hint.kind):
        fields = {name: converted.get(name) for name in hint.fields if name in given}
        return _build(partial(_instance, hint), fields)
    if missing := hint.required_keys - given.keys():
        raise HintMismatch(f"Object missing required field `{min(missing)}`")
    return given | converted


def _defaults_to_none(hint: Hint, name: str) -> bool:
    """Whether a field is like `limit: int = None`, which is loose but common."""
    declared = getattr(hint.kind, "__dataclass_fields__", {}).get(name)
    return declared is not None and declared.default is None


def _instance(hint: Hint, values: dict[str, Any]) -> Any:
    fields = () if hint.is_a(tuple) else dataclasses.fields(hint.kind)
    later = {f.name: values.pop(f.name) for f in fields if not f.init and f.name in values}
    instance = hint.kind(**values)
    for name, value in later.items():
        object.__setattr__(instance, name, value)
    return instance


def _convert(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=True)
    except msgspec.ValidationError as error:
        raise HintMismatch(str(error)) from None
    except UnicodeError:  # A lone surrogate, where msgspec has to read the text.
        raise HintMismatch("it is not valid Unicode") from None


def _build(make: Callable[[Any], Any], parts: Any) -> Any:
    """Call a class, and report a missing field or an error in `__post_init__` as a mismatch."""
    try:
        return make(parts)
    except (TypeError, ValueError) as error:
        raise HintMismatch(str(error)) from None


# The form "other" always stays JSON.
_READERS: dict[Form, Callable[[Hint, Any, Pending], Any]] = {
    "annotated": _read_annotated,
    "union": _read_union,
    "mapping": _read_mapping,
    "record": _read_record,
    "collection": _read_collection,
    "scalar": _read_scalar,
    "choice": _read_choice,
}
