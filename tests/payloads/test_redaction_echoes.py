"""Secrets that a job is known to have, wherever they turn up."""

import base64
import copy
import html
import json
import math
import random
import reprlib
from urllib.parse import quote, quote_plus

import pytest

from django_deadletter.payloads.redaction import MASK, Redactor
from django_deadletter.payloads.redaction.spans import CUT
from tests.support.secrets import BODY


def b64(text):
    return base64.b64encode(text.encode(errors="surrogatepass")).decode()


ENCODINGS = {
    "plain": str,
    "repr": lambda text: repr(text)[1:-1],
    "bytes": lambda text: repr(text.encode())[2:-1],
    "json": lambda text: json.dumps(text)[1:-1],
    "repr of json": lambda text: repr(json.dumps(text))[2:-2],
    "url": quote,
    "form": quote_plus,
    "html": html.escape,
    "base64": b64,
    "url-safe base64": lambda text: base64.urlsafe_b64encode(text.encode()).decode().rstrip("="),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("secret", ["hunter2", "é'\"\\\n/ ?>>>~", "it's " + BODY, "123"])
def test_an_echo_is_masked_in_every_encoding(secret, encoding):
    assert Redactor([secret]).text(f"got ({ENCODINGS[encoding](secret)})") == f"got ({MASK})"


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_an_echo_is_masked_inside_longer_base64(user):
    before, after = Redactor([BODY]).text(b64(f"{user}:{BODY}!")).split(MASK)
    assert len(before) <= 8
    assert len(after) <= 4


@pytest.mark.parametrize(
    ("secrets", "text", "expected"),
    [
        (["hunter2"], "xhunter2x", "x#x"),
        (["123"], "123 41234 a123 otp_123 \\n123 %20123", "# 41234 a123 otp_# \\n# %20#"),
        (["a"], "a bad value: 'a'", "# bad value: '#'"),
        ([123456, 12.5, 77.0], "123456 12.5 77", "# # #"),
        (["abcdef", "defghi"], "abcdefghi", "#"),
        (["abcdef", "xxabcdefxx"], "xxabcdefxx abcdef", "# #"),
        ([" padded\n"], "'padded'", "'#'"),
        ([{"holder": ["Lovelace"], "tok_81x": 1.5}], "holder Lovelace tok_81x", "holder # #"),
        ([None, True, "", "  ", []], "None  True", "None  True"),
        (["redacted", "act"], "redacted", "#"),
        (["alex@example.com", "4242424242424242"], "alex@example.com 4242424242424242", "# #"),
        ([BODY], reprlib.repr(BODY), "'#...#'"),
        ([BODY], f"{BODY[:20]} {BODY[9:30]}", "# #"),
        ([BODY], f"{BODY[:6]}…{BODY[-5:]}", "#…#"),
    ],
)
def test_echoes_are_masked_without_shredding_other_text(secrets, text, expected):
    assert Redactor(secrets).text(text) == expected.replace("#", MASK)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size // 2).hex()


def test_thousands_of_secrets_are_all_masked():
    secrets = [noise(8 + seed % 40, seed) for seed in range(5000)]
    assert Redactor(secrets).text(" ".join(secrets)) == " ".join([MASK] * 5000)


def test_a_huge_secret_is_masked_whole_and_when_cut_short():
    secret = noise(3_000_000)
    redactor = Redactor([secret])
    assert redactor.text(f"got {secret}!", 1000) == f"got {CUT}!"
    assert redactor.text(reprlib.repr(secret)) == f"'{MASK}...{MASK}'"


def test_arguments_are_masked_by_name_and_wherever_they_echo():
    arguments = {
        "card": {"last": 9876},
        "user": {"card": "gold", "logins": [{"password": "hunter2"}]},
        "headers": [["X-Api-Key", "abc-def"], ["Accept", "*/*"]],
        "note": "hunter2, 9876 or abc-def",
        "hunter2": [9876, 4242424242424242, 1798187087123, 1.5, True, None],
    }
    original = copy.deepcopy(arguments)
    assert Redactor.for_arguments(arguments, ["card", "absent"]).value(arguments) == {
        "card": MASK,
        "user": {"card": "gold", "logins": [{"password": MASK}]},
        "headers": [["X-Api-Key", MASK], ["Accept", "*/*"]],
        "note": f"{MASK}, {MASK} or {MASK}",
        MASK: [MASK, "************4242", 1798187087123, 1.5, True, None],
    }
    assert arguments == original


def test_keys_that_are_masked_alike_keep_their_own_values():
    assert Redactor().value({"al@example.com": 1, "amy@example.com": 2, 3: 4}) == {
        "a***@example.com": 1,
        "a***@example.com (2)": 2,
        3: 4,
    }


def test_odd_values_do_not_raise():
    deep = []
    for _ in range(5000):
        deep = [deep]
    value = {"token": ["\ud800\0", 10**5000, deep], "a": math.nan, "b": "x \ud800\0", "c": deep}
    shown = Redactor.for_arguments(value).value(value)
    assert math.isnan(shown["a"])
    assert shown["b"] == f"x {MASK}"
    assert CUT.strip() in json.dumps(shown["c"])
