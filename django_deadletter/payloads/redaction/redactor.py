"""The redactor, which masks secrets in text and in JSON values, and cuts both to a length."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from ...core.text import one_line
from . import pairs, shapes
from .echoes import Echoes
from .names import is_secret_name
from .spans import CUT, MASK, Span, replace

# How far past a cut to look for a secret that crosses it: more than an 8,192-bit PEM key.
_MARGIN = 8192
_PASSES = 8
# This is deeper than payloads go, and well inside the recursion limit.
_DEEPEST = 200
# A string cut shorter than this tells nobody anything.
_SHORTEST = 60
# About what quotes, brackets and separators add to a value.
_PUNCTUATION = 3
_FIELD_NAME = re.compile(r"[A-Za-z_ -]*+\d?")


class Redactor:
    """Masks what looks secret, and every echo of the JSON values in `secrets`."""

    def __init__(self, secrets: Iterable[Any] = ()) -> None:
        self._secrets = set(leaves(secrets))
        self._secret_args: Collection[str] = ()
        # The name and the value of each argument that is secret as a whole.
        self.declared: list[tuple[str, Any]] = []

    @classmethod
    def for_arguments(
        cls, arguments: Mapping[str, Any], secret_args: Collection[str] = ()
    ) -> "Redactor":
        """Return the redactor for one job, given its arguments by parameter name."""
        redactor = cls([*map(arguments.get, secret_args), *under_secret_names(dict(arguments))])
        redactor.declared = [(name, arguments.get(name)) for name in secret_args]
        redactor._secret_args = frozenset(secret_args)
        return redactor

    @classmethod
    def joined(cls, redactors: Iterable["Redactor"]) -> "Redactor":
        """Return a redactor that masks whatever any of these does."""
        joined = cls()
        for redactor in redactors:
            joined._secrets |= redactor._secrets
            joined.declared += redactor.declared
            joined._secret_args = {*joined._secret_args, *redactor._secret_args}
        return joined

    @property
    def recognised(self) -> set[str]:
        """The secrets that did not come from a declared argument."""
        return self._secrets.difference(leaves(value for _, value in self.declared))

    def text(self, text: str, limit: int | None = None) -> str:
        """Return free text with its secrets masked. Past `limit` characters, only its ends stay."""
        # A mask or a cut makes new word boundaries, and so can uncover another secret.
        for _ in range(_PASSES):
            scrubbed = self._scrub(text, limit)
            if scrubbed == text:
                return text
            text = scrubbed
        # Only crafted text gets here, and following it further would not be linear.
        return MASK

    def brief(self, error: BaseException) -> str:
        """Return an error's type and first line. A database quotes rows in the later lines."""
        first_line = str(error).strip().partition("\n")[0]
        return one_line(self.text(f"{type(error).__name__}: {first_line}", 2000), 300)

    def value(self, value: Any, limit: int | None = None) -> Any:
        """Return a redacted copy of a JSON value, visibly cut to about `limit` characters."""
        if limit is not None and _size(value, limit) <= limit:
            limit = None
        return self._copy(value, limit, 0)[0]

    def hides(self, argument: str) -> bool:
        """Whether an argument of this name is masked whole."""
        return argument in self._secret_args or is_secret_name(argument)

    def is_echoed_in(self, value: Any) -> bool:
        """Whether text, or a JSON value, repeats one of the secrets."""
        texts = (value,) if isinstance(value, str) else leaves([value])
        return bool(self._secrets) and any(next(self._echoes.find(text), None) for text in texts)

    def echoes_in(self, value: Any) -> set[str]:
        """Return each stretch of a JSON value that repeats one of the secrets."""
        found = set()
        for text in leaves([value]) if self._secrets else ():
            start = end = 0
            for left, right, _ in sorted(self._echoes.find(text)):
                if left > end:
                    found.add(text[start:end])
                    start = left
                end = max(end, right)
            found.add(text[start:end])
        return found - {""}

    @cached_property
    def _echoes(self) -> Echoes:
        return Echoes(self._secrets)

    def _scrub(self, text: str, limit: int | None) -> str:
        spans: list[Span] = []
        if limit is not None and len(text) > max(limit, len(CUT)):
            keep = max(limit - len(CUT), 0) // 2
            text = _without_middle(text, keep + _MARGIN)
            # A secret that touches this span joins it, and so goes whole.
            spans.append((keep, len(text) - keep, CUT))
        spans += self._recognise(text)
        if self._secrets:
            spans += self._echoes.find(text)
        return replace(text, spans)

    def _recognise(self, text: str) -> Iterable[Span]:
        return (*shapes.find(text), *shapes.addresses(text), *pairs.find(text))

    def _copy(self, value: Any, room: int | None, depth: int) -> tuple[Any, int]:
        """Return a redacted copy that fits `room`, and about how many characters it takes."""
        if not isinstance(value, Mapping | list | tuple):
            return self._scalar(value, room)
        if depth > _DEEPEST:
            return CUT.strip(), len(CUT)
        named = isinstance(value, Mapping)
        copy: dict[Any, Any] = {}
        used = _PUNCTUATION
        for index, (name, item) in enumerate(_members(value)):
            share = None
            if room is not None:
                left, later = room - used, len(value) - index - 1
                if left <= 0:
                    copy[CUT.strip()] = f"{'' if named else CUT.lstrip()}{later + 1} more"
                    used += 2 * len(CUT)
                    break
                # Every field should show something; of a list, the first items say the most.
                share = max(left - 200 * later, left // min(later + 1, 50 if named else 2))
            key = name
            if named:
                key, size = self._scalar(name, share)
                used += size
                if key in copy:
                    key = f"{key} ({index + 1})"
                if is_secret_name(_as_text(name)) or (not depth and name in self._secret_args):
                    item = MASK
            elif is_secret_pair(item):
                item = [item[0], MASK]
            copy[key], size = self._copy(item, share, depth + 1)
            used += size
        return (copy if named else list(copy.values())), used

    def _scalar(self, value: Any, room: int | None) -> tuple[Any, int]:
        if value is None or isinstance(value, bool):
            return value, len("false") + _PUNCTUATION
        text = _as_text(value)
        scrubbed = self.text(text, None if room is None else max(room, _SHORTEST))
        size = len(scrubbed) + _PUNCTUATION
        if not isinstance(value, int | float):
            return scrubbed, size
        return (value if scrubbed == text else MASK if MASK in scrubbed else scrubbed), size


def _without_middle(text: str, keep: int) -> str:
    tail = len(text) - keep
    if tail <= 2 * keep:
        return text
    # The word that runs into the tail may be a very long secret: keep what introduces it.
    word = max(text.rfind(separator, 0, tail) for separator in " \n\"'&")
    return text[:keep] + text[max(word - 200, keep) : min(word + 200, tail)] + text[tail:]


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, Mapping) else enumerate(value)


def _as_text(value: Any) -> str:
    # str() refuses an integer of thousands of digits.
    return hex(value) if isinstance(value, int) and value.bit_length() > 2000 else str(value)


def is_secret_pair(item: Any) -> bool:
    """Whether an item is [name, value] with a secret-looking name, as in a list of headers."""
    if not isinstance(item, list | tuple) or len(item) != 2:
        return False
    return isinstance(item[0], str) and is_secret_name(item[0])


def under_secret_names(values: dict[str, Any] | list[Any]) -> Iterator[Any]:
    """Yield each value, at any depth, whose name looks secret."""
    # Concrete types are faster than ABCs, and this runs for every node of every payload.
    containers = (dict, list, tuple)
    stack: list[Any] = [values]
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            for name, item in value.items():
                if isinstance(name, str) and is_secret_name(name):
                    yield item
                elif isinstance(item, containers):
                    stack.append(item)
        elif any(issubclass(kind, containers) for kind in set(map(type, value))):
            for item in value:
                if isinstance(item, containers):
                    if is_secret_pair(item):
                        yield item[1]
                    else:
                        stack.append(item)


def leaves(secrets: Iterable[Any]) -> Iterator[str]:
    """Yield the texts and numbers in JSON values, as text. An erased secret is left out."""
    stack = list(secrets)
    while stack:
        value = stack.pop()
        if isinstance(value, Mapping):
            stack += value.values()
            # A key such as `number` is a label, but one such as `tok_81x` is data.
            stack += (key for key in value if not _FIELD_NAME.fullmatch(_as_text(key)))
        elif isinstance(value, list | tuple):
            stack += value
        elif value is None or isinstance(value, bool) or value == MASK:
            continue
        elif (text := _as_text(value)).strip():
            yield text.removesuffix(".0") if isinstance(value, float) else text


def _size(value: Any, enough: int) -> int:
    """Return about how many characters a value takes, counting no further than `enough`."""
    size = _PUNCTUATION
    stack = [value]
    while stack and size <= enough:
        value = stack.pop()
        if isinstance(value, Mapping | list | tuple):
            named = isinstance(value, Mapping)
            size += len(value) * (2 * _PUNCTUATION if named else _PUNCTUATION)
            if size <= enough:
                stack += [*value, *value.values()] if isinstance(value, Mapping) else value
        else:
            size += len(_as_text(value))
    return size
