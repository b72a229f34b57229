"""Text that is cut short, and what holds for any text."""

import json
import re
import string

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from django_deadletter.payloads.redaction import MASK, Redactor
from django_deadletter.payloads.redaction.spans import CUT
from tests.support.secrets import BODY, JWT, PEM, TRACEBACK

scrub = Redactor().text


def test_long_text_keeps_both_ends():
    cut = scrub("first password=abc " + "x" * 16_000_000 + " token=abc last", 1000)
    assert re.fullmatch(r"first password=\S+ x+ \S+ x+ token=\S+ last", cut)
    assert "abc" not in cut
    assert 900 < len(cut) <= 1000


@pytest.mark.parametrize("gap", [10, 100_000])
@pytest.mark.parametrize(
    "secret",
    ["Q" * 9, "password='Q Q Q Q'", "4242 4242 4242 4242", "x://Q:QQ@h", JWT, PEM],
    ids=len,
)
def test_a_cut_never_shows_part_of_a_secret(secret, gap):
    redactor = Redactor(["Q" * 9])
    text = f"{secret} {'.' * gap} {secret}"
    for limit in range(0, 2 * len(secret) + 40, 1 + len(secret) // 20):
        assert not re.search(r"Q|Zq|4242.4", redactor.text(text, limit))


def test_a_cut_hides_the_end_of_a_very_long_token():
    assert "Q" not in scrub("word " * 100_000 + "token=" + "Q" * 100_000, 1000)


def test_a_value_that_fits_is_not_cut():
    value = ["x" * 800, *range(30)]
    assert Redactor().value(value, 1000) == value


def test_a_long_value_is_visibly_cut_and_keeps_its_small_fields():
    value = {
        "body": "x" * 1_000_000,
        "rows": list(range(100_000)),
        "index": dict.fromkeys(range(100_000), 0),
        "order_id": 7,
    }
    shown = Redactor().value(value, 2000)
    assert 1500 < len(json.dumps(shown)) < 2500
    assert CUT in shown["body"]
    assert shown["rows"][-1] == f"[...cut...] {100_001 - len(shown['rows'])} more"
    assert shown["index"]["[...cut...]"] == f"{100_001 - len(shown['index'])} more"
    assert shown["order_id"] == 7


fragments = st.sampled_from(
    [
        *"\"'\\()[]{}<>@:=,;&? \n\0\ud800*a1",
        *("password", "token=", "Cookie: ", "Bearer ", "x://", "%40", "...", "--pin ", "</"),
        *("4242424242424242", "alex", JWT, PEM[:50], MASK, CUT, TRACEBACK[:130]),
    ]
)
texts = st.lists(fragments | st.text(max_size=3), max_size=25).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=10,
)
limits = st.none() | st.integers(0, 300)


@given(texts, st.lists(fragments | texts, max_size=3), limits)
@example("4242424242424242" + "a" * 20, ["*", "]a"], None)
def test_scrubbing_again_changes_nothing(text, secrets, limit):
    redactor = Redactor(secrets)
    once = redactor.text(text, limit)
    assert redactor.text(once) == redactor.text(once, limit) == once


@given(texts, st.integers(len(CUT), 300))
def test_cut_text_fits_its_limit(text, limit):
    assert len(scrub(text, limit)) <= limit


@given(texts, st.text(string.ascii_uppercase + "\"'\\ é%/", min_size=4), texts, limits)
def test_a_declared_secret_survives_in_no_text(before, middle, after, limit):
    secret = f"Ж{middle}Ж"
    scrubbed = Redactor([secret]).text(before + secret + after, limit)
    assert scrubbed.count("Ж") <= (before + after).count("Ж")


@given(json_values, limits)
def test_a_redacted_value_is_json_without_its_secret(value, limit):
    arguments = {"a": [value, f"<{BODY}>"], "b": {BODY: value}, "c": [value, BODY]}
    shown = json.dumps(Redactor.for_arguments(arguments, ["c"]).value(arguments, limit))
    assert BODY[:8] not in shown
    assert BODY[-8:] not in shown
