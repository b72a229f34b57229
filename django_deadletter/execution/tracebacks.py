"""
An exception as Python prints it, scrubbed.

In an outage thousands of jobs fail in one place, so each stack is formatted and searched once.
"""

import traceback
from types import TracebackType
from typing import Any, NamedTuple

from django.core.exceptions import NON_FIELD_ERRORS, ValidationError

from ..core.conf import cached_until_settings_change
from ..payloads.redaction import Redactor

_MOST_STACKS = 200


class _Stack(NamedTuple):
    """Stands in for a `traceback.StackSummary`."""

    text: str
    looks_secret: bool

    def format(self, **kwargs: Any) -> list[str]:
        return [self.text]


def scrubbed(
    error: BaseException, frames: TracebackType | None, redactor: Redactor, limit: int
) -> str:
    try:
        pieces, harmless = _format(error, frames)
    except Exception:  # An exception with hostile attributes.
        last_line = f"{type(error).__name__}: {message_of(error)}\n"
        pieces, harmless = [*traceback.format_tb(frames), last_line], set()
    text = "".join(pieces)
    if len(text) <= limit and not redactor.is_echoed_in(text):
        rest = "".join([piece for piece in pieces if piece not in harmless])
        if redactor.text(rest) == rest:
            return text
    # Whole, because what surrounds a secret decides where it begins and ends.
    return redactor.text(text, limit)


def without_message(error: BaseException, frames: TracebackType | None) -> str:
    lines = "".join(traceback.format_tb(frames))
    return f"Traceback (most recent call last):\n{lines}{type(error).__qualname__}\n"


def message_of(error: BaseException) -> str:
    try:
        # Django's own text for this error is the `repr` of a list or a dictionary.
        return _in_words(error) if isinstance(error, ValidationError) else str(error)
    except Exception:
        return "<its __str__ failed>"


def _in_words(error: ValidationError) -> str:
    if not hasattr(error, "error_dict"):
        return " ".join(error.messages)
    return " ".join(
        ("" if name == NON_FIELD_ERRORS else f"{name}: ") + " ".join(texts)
        for name, texts in error.message_dict.items()
    )


def _format(error: BaseException, frames: TracebackType | None) -> tuple[list[str], set[str]]:
    """The text in pieces, and those of them in which nothing looks secret."""
    whole = traceback.TracebackException(type(error), error, frames, limit=0, compact=True)
    parts: list[tuple[Any, Any]] = [(whole, error)]
    harmless = {"Traceback (most recent call last):\n"}
    for part, raised in parts:
        if own := frames if part is whole else raised.__traceback__:
            part.stack = stack = _stack(own)
            if not stack.looks_secret:
                harmless.add(stack.text)
        if part.__cause__:
            parts.append((part.__cause__, raised.__cause__))
        if part.__context__:
            parts.append((part.__context__, raised.__context__))
        if part.exceptions:
            parts += zip(part.exceptions, raised.exceptions, strict=True)
    return list(whole.format()), harmless


def _stack(frames: TracebackType) -> _Stack:
    places: list[object] = []
    frame: TracebackType | None = frames
    while frame:
        code = frame.tb_frame.f_code
        places += code.co_filename, code.co_name, frame.tb_lineno, frame.tb_lasti
        frame = frame.tb_next
    known, key = _known_stacks(), tuple(places)
    if (stack := known.get(key)) is None:
        if len(known) >= _MOST_STACKS:
            known.clear()
        text = "".join(traceback.format_tb(frames))
        stack = known[key] = _Stack(text, Redactor().text(text) != text)
    return stack


@cached_until_settings_change
def _known_stacks() -> dict[tuple[object, ...], _Stack]:
    return {}
