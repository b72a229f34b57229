"""
Finding the parts of a JSON value that must not be stored in clear.

Every enqueue runs this, so the case of a value with no secrets has to be quick.
"""

import json
from collections.abc import Collection, Iterable
from typing import Any

from ...core.conf import cached_until_settings_change, config
from . import pairs, shapes
from .names import is_secret_name
from .redactor import Redactor, is_secret_pair, leaves, under_secret_names
from .spans import Span

# A shorter secret, such as the page token "2", equals other values by chance.
_SHORTEST_SEARCHED = 3
_MOST_NAMES, _LONGEST_NAME = 10_000, 100
_NUMBERS = frozenset({int, float, bool, type(None)})


class _StorageRedactor(Redactor):
    """A redactor that leaves email addresses alone. Pages mask them, but they are no secrets."""

    def _recognise(self, text: str) -> Iterable[Span]:
        return (*shapes.find(text), *pairs.find(text))


def searchable(secrets: Iterable[Any]) -> set[str]:
    """Return the texts in these secrets that are long enough to look for in other values."""
    return {text for text in leaves(secrets) if len(text) >= _SHORTEST_SEARCHED}


def named_secrets(values: dict[str, Any] | list[Any]) -> set[str]:
    """Return the texts to look for that stand under a secret-looking name, at any depth."""
    return searchable(under_secret_names(values))


def is_plain(names: Iterable[str], values: Iterable[Any]) -> bool:
    """Whether a call has only numbers and short words under harmless names, and needs no search."""
    for value in values:
        if type(value) not in _NUMBERS and not (type(value) is str and shapes.is_short_word(value)):
            return False
    return _harmless_names().issuperset(names)


def masked(value: Any, known: Collection[Any]) -> Any:
    """Return a copy without its own secrets and the `known` ones, or `value` if it has none."""
    if not (_holds_secret(value) or (known and Redactor(known).is_echoed_in(value))):
        return value
    # The value goes in a list, because only there is a [name, value] pair recognised.
    copy = _StorageRedactor([*known, *named_secrets([value])]).value([value])[0]
    return value if _is_same(copy, value) else copy


def masked_arguments(
    arguments: dict[str, Any], skipped: Collection[str], known: Collection[str]
) -> dict[str, Any]:
    """Return a masked copy of each argument that holds a secret, or repeats another's."""
    if not (known or _holds_secret(arguments)):
        return {}
    others = {name: value for name, value in arguments.items() if name not in skipped}
    redactor = _StorageRedactor([*known, *named_secrets(others)])
    copies = {}
    for name, value in others.items():
        if _holds_secret({name: value}) or redactor.is_echoed_in(value):
            (copy,) = redactor.value({name: value}).values()
            if not _is_same(copy, value):
                copies[name] = copy
    return copies


def _holds_secret(value: Any) -> bool:
    """Whether a name or a shape in a value looks secret. Flags and empty values never do."""
    texts, stack, harmless = [], [value], _harmless_names()
    while stack:
        value = stack.pop()
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict):
            if not harmless.issuperset(value):
                for name in value.keys() - harmless:
                    if is_secret_name(name):
                        if any(leaves([value[name]])):
                            return True
                    elif _is_in_text(name):
                        return True
                    elif len(harmless) < _MOST_NAMES and len(name) <= _LONGEST_NAME:
                        harmless.add(name)
            stack += value.values()
        elif isinstance(value, list):
            if is_secret_pair(value) and any(leaves(value[1:])):
                return True
            stack += value
    # A project's pattern may be anchored to the ends of one text, which joining them would hide.
    for pattern in config().SECRET_PATTERNS:
        if any(map(pattern.search, texts)):
            return True
    return bool(texts) and _is_in_text("\n".join(texts))


def _is_in_text(text: str) -> bool:
    return shapes.is_in(text) or pairs.is_in(text)


@cached_until_settings_change
def _harmless_names() -> set[str]:
    """Return the cache of dictionary keys that are neither a secret nor the name of one."""
    return set()


def _is_same(one: Any, other: Any) -> bool:
    # Compare as text, because NaN is not equal to itself.
    return json.dumps(one) == json.dumps(other)
