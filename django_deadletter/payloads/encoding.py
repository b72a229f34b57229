"""Arguments, results and other JSON values, stored so that they come back exactly as they went."""

import dataclasses
import datetime
import json
from collections.abc import Iterable, Mapping, Sequence, Set
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from django.core.serializers.json import DjangoJSONEncoder
from django.db.models import Model, QuerySet
from django.utils.functional import Promise

from ..core.compat import TaskResult
from ..core.conf import config
from . import encryption

PLAIN = frozenset({str, int, float, bool, type(None)})
# What `dump` calls a result, which may hold typed values because a return hint brings them back.
RESULT = "The result"
# How the reason of a job that succeeded begins, if its result could not be stored.
NOT_KEPT = "result not kept"
_OR_HINT = "As an argument of django_deadletter's `task`, it only needs a type hint that names it."
_ADVICE: dict[Any, str] = {
    Model: "Pass its primary key, and load it in the task.",
    QuerySet: 'Pass list(queryset.values_list("pk", flat=True)).',
    Promise: "Pass str(value).",
    UUID | Decimal: f"Pass str(value) to get text. {_OR_HINT}",
    datetime.date | datetime.time: f"Pass value.isoformat() to get text. {_OR_HINT}",
    datetime.timedelta: f"Pass value.total_seconds() to get a number. {_OR_HINT}",
    Enum: f"Pass value.value. {_OR_HINT}",
    set | frozenset: f"Pass a list. {_OR_HINT}",
    object: "Only JSON can be stored.",
}

# This returns plain values as JSON in ASCII, so any database can hold NUL and lone surrogates.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_scan = json.JSONDecoder().raw_decode


def from_json(text: str) -> Any:
    """Parse text from `to_json`. This is faster than `json.loads`, which skips white space."""
    return _scan(text)[0]


class _Unstorable(Exception):
    """A value cannot be stored. Each enclosing list or dictionary adds its step to `path`."""

    def __init__(self, kind: type[Exception], problem: str) -> None:
        self.kind, self.problem, self.path = kind, problem, ""


def normalize(value: Any, name: str, *, typed: bool = False) -> Any:
    """
    Return the value as plain JSON values, or raise an error that names it.

    `typed` also allows the values that a type hint can bring back, such as a UUID or a dataclass.
    """
    if type(value) in PLAIN:
        return value
    try:
        return _normalize(value, config().MAX_PAYLOAD_DEPTH, typed)
    except _Unstorable as error:
        raise error.kind(f"{name}{error.path[:80]}: {error.problem}") from None


def _normalize(value: Any, depth: int, typed: bool) -> Any:
    if type(value) in PLAIN:
        return value
    if depth and type(value) is list and PLAIN.issuperset(map(type, value)):
        return list(value)
    if isinstance(value, str | int | float):  # A subclass, such as a member of TextChoices.
        return json.loads(to_json(value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            problem = f"Unsupported value: {type(value)}. Only UTF-8 bytes can be stored."
            raise _Unstorable(ValueError, problem) from None
    if typed and (simpler := _simplified(value)) is not value:
        return _normalize(simpler, depth, typed)
    if not isinstance(value, Mapping | Sequence):
        advice = next(text for kind, text in _ADVICE.items() if isinstance(value, kind))
        advice += f" {_OR_HINT}" if _is_dataclass_instance(value) else ""
        raise _Unstorable(TypeError, f"Unsupported type: {type(value)}. {advice}")
    if not depth:
        limit = config().MAX_PAYLOAD_DEPTH
        raise _Unstorable(ValueError, f"nested more than {limit} levels deep (MAX_PAYLOAD_DEPTH).")

    is_mapping = isinstance(value, Mapping)
    result = {}
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if is_mapping and not isinstance(key := _normalize(key, depth - 1, typed), str):
            if not (typed and type(key) in (int, float)):
                problem = f"has a key of {type(key)}, which JSON would turn into text."
                raise _Unstorable(TypeError, f"{problem} Use text keys.")
            key = str(key)
        if typed and key in result:
            raise _Unstorable(ValueError, "has two keys that are the same as text.")
        try:
            result[key] = _normalize(item, depth - 1, typed)
        except _Unstorable as error:
            error.path = f"[{key!r}]{error.path}"
            raise
    return result if is_mapping else list(result.values())


def _simplified(value: Any) -> Any:
    """Return a typed value one step nearer to JSON. Stored keys depend on these exact forms."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, UUID | Decimal):
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, Set):
        return in_order(value)
    if isinstance(value, TaskResult):  # What `step(name, lambda: task.enqueue())` returns.
        return value.id
    if _is_dataclass_instance(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def in_order(items: Iterable[Any]) -> list[Any]:
    """Sort a set's items by their JSON, so that every process makes the same key from them."""

    def position(item: Any) -> tuple[float, str]:
        stored = _normalize(item, config().MAX_PAYLOAD_DEPTH, typed=True)
        return stored if type(stored) in (int, float) else 0, str(stored)

    return sorted(items, key=position)


def is_json(value: Any) -> bool:
    """Whether a value is made only of the types that loading JSON gives."""
    if type(value) is dict:
        return all(type(key) is str and is_json(item) for key, item in value.items())
    return all(map(is_json, value)) if type(value) is list else type(value) in PLAIN


def dump(value: Any, name: str) -> str:
    """
    Return one value as stored text. `name` is what an error calls the value.

    Only a `RESULT` may hold typed values. A checkpoint and metadata have no hints, so a Decimal in
    one of those would silently come back as text.
    """
    value = normalize(value, name, typed=name == RESULT)
    try:
        text = to_json(value)
    except ValueError as error:  # An integer with thousands of digits.
        raise ValueError(f"{name}: {error}") from None
    check_size(len(text), name)
    return text


def dump_effect_result(value: Any) -> tuple[str, str]:
    """
    Return an effect's result as stored text and "", or else "" and why it is not kept.

    It never raises, because the effect has already happened.
    """
    try:
        return dump(json.loads(json.dumps(value, default=_from_sdk)), RESULT), ""
    except Exception as error:
        return "", f"{NOT_KEPT}: {error}"


def _from_sdk(value: Any) -> Any:
    for method in "to_dict", "model_dump":
        if callable(convert := getattr(value, method, None)):
            return convert()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | Mapping | Sequence):
        return normalize(value, RESULT)
    return DjangoJSONEncoder().default(value)


def load(text: str) -> Any:
    """Return the value of a stored text, which may be encrypted or empty."""
    if not text:
        return None
    return json.loads(encryption.decrypt(text) if encryption.is_encrypted(text) else text)


def check_size(size: int, name: str) -> None:
    if size > (limit := config().MAX_PAYLOAD_BYTES):
        raise ValueError(
            f"{name}: too large. The JSON takes {size:,} bytes, and the limit is {limit:,} "
            f"({limit / 2**20:g} MiB, MAX_PAYLOAD_BYTES). Store the data and pass a reference."
        )
