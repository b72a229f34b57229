"""A stack is formatted and searched once, and the result is as if it had not been."""

import traceback

import pytest

from django_deadletter.execution import tracebacks
from django_deadletter.payloads.redaction import Redactor


class PaymentToken(Exception):
    """Its name looks secret, except where it follows a stack."""


def plain(text):
    raise ValueError(text)


def on_either_side(text):
    return int(text) if text.startswith("no") else float(text)


def with_a_literal(text):
    plain(text if len({"password": "hunter2-hunter2"}) else "")


def named(text):
    raise PaymentToken(text)


def caused(text):
    try:
        with_a_literal("first")
    except ValueError as error:
        raise KeyError(text) from error


def while_handling(text):
    try:
        plain(text)
    except ValueError:
        named("second")


def grouped(text):
    raise ExceptionGroup("both", [caught(plain, text), caught(caused, "x"), OSError("unraised")])


def in_a_circle(text):
    first, second = caught(plain, text), caught(named, text)
    first.__cause__, second.__cause__ = second, first
    raise first


def recursing(text, depth=10):
    return recursing(text, depth - 1) if depth else plain(text)


def caught(function, text):
    with pytest.raises(Exception) as raised:
        function(text)
    return raised.value


def scrubbed(error, secrets=(), limit=10_000):
    return tracebacks.scrubbed(error, error.__traceback__, Redactor(secrets), limit)


@pytest.mark.parametrize(
    "function",
    [
        *(plain, on_either_side, with_a_literal, named, caused),
        *(while_handling, grouped, in_a_circle, recursing),
    ],
)
def test_each_traceback_is_pythons_own_scrubbed_whole(function):
    for text in "no stock", "token=abc123", "alex@example.com", "tok_81x was refused", "x" * 900:
        error = caught(function, text)
        printed = "".join(traceback.format_exception(error))
        # The last secret is in the stack itself.
        for secrets in (), ["tok_81x"], ["function(text)"]:
            for limit in 10_000, 500:
                assert scrubbed(error, secrets, limit) == Redactor(secrets).text(printed, limit)


def test_a_known_stack_is_searched_again_when_the_settings_change(settings):
    error = caught(plain, "no stock")
    assert "function(text)" in scrubbed(error)
    settings.DEADLETTER = {"SECRET_PATTERNS": [r"function\(text\)"]}
    assert "function(text)" not in scrubbed(error)
