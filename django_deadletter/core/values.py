"""Checks for the values that people put in settings and policies. Each raises ValueError."""

import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from difflib import get_close_matches
from typing import Any

from django.utils.module_loading import import_string

# The longest duration. It is past any real wait, and both databases can add it to a date.
LONGEST = 100 * 365 * 24 * 3600.0

_RATE = re.compile(r"(\d+) */ *(\d*) *(s|m|h|d|sec|min|second|minute|hour|day)s?")


def seconds(value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"expected seconds or a timedelta, not below zero, got {value!r}")
    return float(min(value, LONGEST))


def positive_seconds(value: object) -> float:
    if not (result := seconds(value)):
        raise ValueError("expected a duration above zero")
    return result


def count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"expected a whole number of 1 or more, got {value!r}")
    return value


def rate(value: object) -> tuple[int, float]:
    """Return a rate limit as a number of starts and a period."""
    if isinstance(value, list | tuple) and len(value) == 2:
        return count(value[0]), positive_seconds(value[1])
    if isinstance(value, str) and (match := _RATE.fullmatch(value)):
        period = int(match[2] or 1) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[3][0]]
        return rate((int(match[1]), period))
    if isinstance(value, int):
        return count(value), 1.0
    raise ValueError(f'expected starts and a period, such as "100/m" or (5, 30), got {value!r}')


def share(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise ValueError(f"expected a number above 0 and at most 1, got {value!r}")
    return float(value)


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected True or False, got {value!r}")
    return value


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text, got {value!r}")
    return value


def texts(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError(f"expected a list of strings, got {value!r}")
    return tuple(text(item) for item in value)


def secret_texts(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(v, str) and v for v in value):
        raise ValueError("expected a list of strings, none of them empty")
    return tuple(value)


def token(value: object) -> str:
    """Check text for an HTTP header. The error leaves the text out, as it may be a secret."""
    if not isinstance(value, str) or not all("!" <= character <= "~" for character in value):
        raise ValueError("expected text of printable ASCII characters, with no spaces")
    return value


def web_address(value: object) -> str:
    """Check a URL, which may be empty. The error leaves the URL out, as it may be a secret."""
    pattern = r"(https?://[\w.:\[\]-]+([/?][!-~]*)?)?"
    if not isinstance(value, str) or not re.fullmatch(pattern, value, re.ASCII):
        raise ValueError("expected an http:// or https:// URL in ASCII, with no user or password")
    return value


def mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a dictionary, got {value!r}")
    return value


def function(value: object) -> Callable[..., Any]:
    """Return a callable, importing it if it is a dotted path. Settings cannot import app code."""
    if isinstance(value, str):
        try:
            value = import_string(value)
        except ImportError as error:
            raise ValueError(str(error)) from error
    if not callable(value):
        raise ValueError(f"expected a function or its dotted path, got {value!r}")
    return value


def optional(check: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else check(value)


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Return the error message for an unknown name, with the closest known name."""
    close = get_close_matches(str(name), list(known), n=1)
    return f"unknown {kind} {name!r}" + (f" (did you mean {close[0]!r}?)" if close else "")
