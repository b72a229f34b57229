"""Put back the masked parts of a value, after a person has edited its redacted copy."""

import re
from collections import Counter
from typing import Any

from django.utils.translation import gettext as _

from ...payloads.encoding import to_json
from ...payloads.redaction import MASK, Redactor
from ...payloads.redaction.spans import CUT

_CUT = CUT.strip()
# A mailbox keeps its first letter, which tells one masked address from another.
_MARKER = re.compile(rf"{re.escape(MASK)}|{re.escape(_CUT)}|.\*\*\*(?=@|%40|%2540)")


class TouchedMask(ValueError):
    """A masked part was edited, so saving would store the mask as if it were the value."""

    def __init__(self) -> None:
        super().__init__(
            _("A masked or cut part was changed or moved. Leave it as it is, or type it in full.")
        )


def is_same(one: Any, other: Any) -> bool:
    # To Python, 1 is True and 1.0, and NaN is not itself.
    return one is other or to_json(one) == to_json(other)


def has_marker(value: Any) -> bool:
    return bool(_MARKER.search(to_json(value)))


def restore(stored: Any, shown: Any, typed: Any, redactor: Redactor) -> Any:
    """
    Return `typed` with its masks replaced by what they hide.

    `typed` is what a person made of `shown`, which is the redacted copy of `stored`.
    """
    if is_same(typed, shown):
        return stored
    if type(stored) is type(shown) is type(typed):
        if isinstance(typed, dict):
            return _mapping(stored, shown, typed, redactor)
        if isinstance(typed, list):
            return _list(stored, shown, typed, redactor)
        if isinstance(typed, str):
            return _text(stored, shown, typed, redactor)
    return new(typed)


def new(typed: Any) -> Any:
    """Return a newly typed value. A mask in it stands for nothing, so that raises `TouchedMask`."""
    if has_marker(typed):
        raise TouchedMask
    return typed


def _text(stored: str, shown: str, typed: str, redactor: Redactor) -> Any:
    if stored == shown and has_marker(stored):
        return typed  # It only looks like a mask.
    markers = _MARKER.findall(shown)
    # With several masks in one text, nothing tells which is which after an edit.
    if len(markers) != 1 or markers[0] in (_CUT, shown) or typed.count(markers[0]) != 1:
        return new(typed)
    head, tail = shown.split(markers[0], 1)
    before, after = map(new, typed.split(markers[0]))
    restored = before + stored[len(head) : len(stored) - len(tail)] + after
    fits = stored.startswith(head) and stored.endswith(tail)
    # What made the redactor recognise it must still be there, or an edit would be a reveal.
    if not fits or redactor.text(restored) != redactor.text(typed):
        raise TouchedMask
    return restored


def _mapping(
    stored: dict[str, Any], shown: dict[str, Any], typed: dict[str, Any], redactor: Redactor
) -> dict[str, Any]:
    # Keys are redacted too, but keep their order. A last one may stand for all the rest.
    is_cut = _CUT in shown and _CUT not in stored
    keys = dict(zip(list(shown)[: len(shown) - is_cut], stored, strict=False))
    restored = {}
    for key, item in typed.items():
        if key in keys:
            restored[keys[key]] = restore(stored[keys[key]], shown[key], item, redactor)
        elif is_cut and key == _CUT and item == shown[key]:
            rest = list(stored.items())[len(keys) :]
            restored |= {name: value for name, value in rest if name not in typed}
        else:
            restored[new(key)] = new(item)
    return restored


def _list(stored: list[Any], shown: list[Any], typed: list[Any], redactor: Redactor) -> list[Any]:
    is_cut = bool(shown) and bool(re.fullmatch(rf"{re.escape(_CUT)} \d+ more", str(shown[-1])))
    was, now = [to_json(item) for item in shown], [to_json(item) for item in typed]
    # Items may be added, removed or moved, so each is found by its JSON before its place.
    places: dict[str, list[int]] = {}
    for index, text in enumerate(was):
        places.setdefault(text, []).append(index)
    counts = Counter(now)
    for text in places.keys() & counts.keys():
        alike = places[text]
        differ = len(alike) > 1 and not all(is_same(stored[i], stored[alike[0]]) for i in alike)
        if differ and counts[text] != len(alike):
            # Which of those that look alike has gone? Only their places can tell.
            kept = [i for i, other in enumerate(now) if other == text]
            if len(now) != len(was) or not set(kept) <= set(alike):
                raise TouchedMask
            places[text] = kept
    sources: list[int | None] = []
    for text in now:
        alike = places.get(text, [])
        sources.append(None if not alike else alike.pop(0) if len(alike) > 1 else alike[0])
    # An edited item is known by its place alone, and so only while nothing has moved.
    in_place = len(now) == len(was) and all(
        source is None or was[index] == now[index] for index, source in enumerate(sources)
    )
    restored = []
    for index, (item, source) in enumerate(zip(typed, sources, strict=True)):
        if source is not None:
            is_rest = is_cut and source == len(shown) - 1
            restored += stored[source:] if is_rest else [stored[source]]
        elif in_place and not (is_cut and index == len(shown) - 1):
            restored.append(restore(stored[index], shown[index], item, redactor))
        else:
            restored.append(new(item))
    return restored
