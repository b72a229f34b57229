"""The difference between two sets of arguments, as the audit log keeps it: small and redacted."""

import json
from collections.abc import Iterator
from typing import Any

from ...core.text import one_line
from ...payloads.encoding import to_json
from ...payloads.redaction import MASK, Redactor
from .masks import is_same

# An argument that is not passed, or a key that is not there.
ABSENT: Any = type("Absent", (), {})()

# How many characters of each old and new value are kept.
_KEPT = 1000
# A value with more changes than this is shown as one.
_MOST = 50

Change = dict[str, Any]


def between(old: dict[str, Any], new: dict[str, Any], redactor: Redactor) -> list[Change]:
    """
    Return the redacted changes from `old` to `new`.

    Each has "field", "old" and "new", and "kind" marks one that was "added" or "removed".
    """
    changes = []
    for name in old | new:
        values = old.get(name, ABSENT), new.get(name, ABSENT)
        for field, hidden, before, after in _of_key(name, name, *values, redactor):
            change: Change = {"field": one_line(_shown(field, redactor))}
            for side, value, kind in ("old", before, "added"), ("new", after, "removed"):
                if value is ABSENT:
                    change |= {side: None, "kind": kind}
                else:
                    change[side] = MASK if hidden else _storable(_shown(value, redactor))
            changes.append(change)
    return changes


_Found = tuple[str, bool, Any, Any]


def _of_key(key: str, path: str, old: Any, new: Any, redactor: Redactor) -> Iterator[_Found]:
    if old is not ABSENT and new is not ABSENT and is_same(old, new):
        return
    hidden = redactor.hides(key)
    parts = [] if hidden else list(_parts(path, old, new, redactor))
    yield from parts if 0 < len(parts) <= _MOST else [(path, hidden, old, new)]


def _parts(path: str, old: Any, new: Any, redactor: Redactor) -> Iterator[_Found]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            values = old.get(key, ABSENT), new.get(key, ABSENT)
            yield from _of_key(key, f"{path}.{key}", *values, redactor)
    elif isinstance(old, list) and isinstance(new, list):
        # The redactor knows a secret in a [name, value] pair only while the two are together.
        if any(len(pair) == 2 and isinstance(pair[0], str) for pair in (old, new)):
            return
        if len(old) == len(new):
            for index, values in enumerate(zip(old, new, strict=True)):
                yield from _of_key("", f"{path}[{index}]", *values, redactor)
        else:
            start = _common(old, new)
            end = _common(old[start:][::-1], new[start:][::-1])
            stop = len(old) - end
            yield f"{path}[{start}:{stop}]", False, old[start:stop], new[start : len(new) - end]


def _common(old: list[Any], new: list[Any]) -> int:
    """Return how many items at the start of both lists are the same."""
    differing = (i for i, pair in enumerate(zip(old, new, strict=False)) if not is_same(*pair))
    return next(differing, min(len(old), len(new)))


def _shown(value: Any, redactor: Redactor) -> Any:
    # The value goes into a list, where the redactor recognises a [name, value] pair.
    return redactor.value([value], _KEPT)[0]


def _storable(value: Any) -> Any:
    """
    Return a value that a JSON column takes.

    Such a column refuses NUL, half a surrogate pair and NaN, but not the text of their JSON.
    """
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return to_json(value)
    return to_json(value) if "\\u0000" in to_json(value) else value
