"""Arguments, results and other JSON values, stored so that they come back exactly as they went."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .conf import config

_PLAIN = frozenset({str, int, float, bool, type(None)})

# ASCII only, so NUL and lone surrogates travel as escapes that any database can hold.
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Refusal(Exception):
    """Collects the path to a bad value on its way up."""

    def __init__(self, kind: type[Exception], problem: str) -> None:
        self.kind, self.problem, self.path = kind, problem, ""


def normalize(value: Any, name: str) -> Any:
    """`value` as Django's own backends would deliver it, or an error that names it."""
    try:
        return _normalize(value, config().MAX_PAYLOAD_DEPTH)
    except _Refusal as refusal:
        raise refusal.kind(f"{name}{refusal.path[:80]}: {refusal.problem}") from None


def _normalize(value: Any, depth: int) -> Any:
    if type(value) in _PLAIN or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            problem = f"Unsupported value: {type(value)}. Only UTF-8 bytes can be stored."
            raise _Refusal(ValueError, problem) from None
    if not isinstance(value, Mapping | Sequence):
        raise _Refusal(TypeError, f"Unsupported type: {type(value)}. Only JSON can be stored.")
    if not depth:
        limit = config().MAX_PAYLOAD_DEPTH
        raise _Refusal(ValueError, f"nested more than {limit} levels deep (MAX_PAYLOAD_DEPTH).")

    is_mapping = isinstance(value, Mapping)
    result = {}
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if is_mapping and not isinstance(key := _normalize(key, depth - 1), str):
            problem = f"has a key of {type(key)}, which JSON would turn into text. Use text keys."
            raise _Refusal(TypeError, problem)
        try:
            result[key] = _normalize(item, depth - 1)
        except _Refusal as refusal:
            refusal.path = f"[{key!r}]{refusal.path}"
            raise
    return result if is_mapping else list(result.values())


def dump(value: Any, name: str) -> str:
    """One value as stored text."""
    return _within_limit(_encode(normalize(value, name), name), name)


def load(text: str) -> Any:
    return json.loads(text) if text else None


def dump_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], positional_names: Sequence[str] = ()
) -> str:
    """A call's arguments as stored text. Errors name a positional argument by its parameter."""
    labels = [*map(repr, positional_names), *map(str, range(len(positional_names), len(args)))]
    names = [f"Argument {label}" for label in [*labels[: len(args)], *map(repr, kwargs)]]
    parts = [
        _encode(normalize(value, name), name)
        for name, value in zip(names, [*args, *kwargs.values()], strict=True)
    ]
    if sum(map(len, parts)) > config().MAX_PAYLOAD_BYTES:
        largest = names[parts.index(max(parts, key=len))]
        _within_limit("".join(parts), largest)
    named = (f"{_to_json(k)}:{part}" for k, part in zip(kwargs, parts[len(args) :], strict=True))
    return f'{{"args":[{",".join(parts[: len(args)])}],"kwargs":{{{",".join(named)}}}}}'


def load_arguments(payload: str) -> tuple[list[Any], dict[str, Any]]:
    loaded = json.loads(payload)
    return loaded["args"], loaded["kwargs"]


def _encode(value: Any, name: str) -> str:
    try:
        return _to_json(value)
    except ValueError as error:  # An integer with thousands of digits.
        raise ValueError(f"{name}: {error}") from None


def _within_limit(text: str, name: str) -> str:
    if len(text) > (limit := config().MAX_PAYLOAD_BYTES):
        raise ValueError(
            f"{name}: too large. The JSON takes {len(text):,} bytes, and the limit is {limit:,} "
            f"({limit / 2**20:g} MiB, MAX_PAYLOAD_BYTES). Store the data and pass a reference."
        )
    return text
