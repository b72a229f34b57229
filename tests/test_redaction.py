import base64
import copy
import html
import json
import math
import random
import re
import reprlib
import string
import traceback
from urllib.parse import quote, quote_plus

import pytest
from django.core.exceptions import ImproperlyConfigured
from hypothesis import example, given
from hypothesis import strategies as st

from django_deadletter.conf import config
from django_deadletter.redaction import MASK, Redactor, is_secret_name
from django_deadletter.redaction.spans import CUT

# Fake keys are put together here, so that secret scanners do not take them for real ones.
BODY = "Zq7Xw2Kv9Jm4Hn6Gp1Fr8Ds3Bt5Cy0LuAe7Wi2Qo"
JWT = "ey" + "JhbGciOiJIUzI1NiJ9.ey" + "JzdWIiOiIxIn0." + BODY
PEM = "-----BEGIN RSA PRIVATE" + " KEY-----\n" + f"{BODY}\n" * 40 + "-----END RSA PRIVATE KEY-----"
KEYS = [
    *(
        prefix + BODY
        for prefix in (
            *("sk_live_", "rk_test_", "whsec_", "sk-", "sk-proj-", "sk-ant-api03-", "ghp_"),
            *("github_pat_", "glpat-", "xoxb-1-", "AIza", "ya29.", "hf_", "npm_", "hvs."),
        )
    ),
    "AK" + "IA" + BODY[:16].upper(),
    "SG." + BODY[:22] + "." + BODY,
    "pbkdf2_sha256$" + "870000$salt$" + BODY + "=",
    JWT,
    PEM,
    repr(PEM)[1:-1],
]

scrub = Redactor().text


@pytest.mark.parametrize(
    "name",
    """password PASSWORD new_password2 password_confirmation PGPASSWORD db_pass passphrase api_key
    apiKey APIKey apikey X-Api-Key accessToken token csrfmiddlewaretoken refresh_tokens auth
    Authorization HTTP_AUTHORIZATION card_number cardNumber cvv cvc2 cookie Set-Cookie pin otp
    client_secret SECRET_KEY aws_secret_access_key private_key credentials X-Amz-Signature
    sessionid 2fa_code""".split(),  # noqa: SIM905
)
def test_a_name_looks_secret_by_its_words(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    """idempotency_key cache_key key public_key monkey passenger compass bypass max_tokens
    prompt_tokens token_count token_type tokenizer author api_version secretary secret_args
    shipping spinner order_id card_id has_password password_changed_at design""".split(),  # noqa: SIM905
)
def test_an_ordinary_name_does_not_look_secret(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgres://app:hunter2@db:5432/shop", "postgres://#@db:5432/shop"),
        ("redis://:hunter2@cache/0", "redis://#@cache/0"),
        ("amqp://app:p@s:s@mq.example.com/", "amqp://#@mq.example.com/"),
        ("amqp://app:a/b?c@mq/", "amqp://#@mq/"),
        ("https://abc123@example.com/1", "https://#@example.com/1"),
        ("https://x-access-token:abc@example.com/a", "https://#@example.com/a"),
        ("GET /a?page=2&access_token=abc&q=x", "GET /a?page=2&access_token=#&q=x"),
        ("GET /a?key=abc&sig=d%2Fe failed", "GET /a?key=#&sig=# failed"),
        ("/in?next=%2Fa%3Ftoken%3Dabc", "/in?next=%2Fa%3Ftoken%3D#"),
        ("https://hooks.slack.com/services/" + "T1/B2/abc", "https://hooks.slack.com/services/#"),
        ("with url: /services/" + "T012/B034/abc (", "with url: /services/# ("),
        ("https://api.telegram.org/bot1:abc/send", "https://api.telegram.org/bot#"),
        ("ValueError: password=hunter2", "ValueError: password=#"),
        ("login(password=hunter2, user=7)", "login(password=#, user=7)"),
        ("password=a,b;c&d'e) next", "password=#) next"),
        ("Server=db;Pwd=hunter2;Port=1", "Server=db;Pwd=#;Port=1"),
        ("password = 'two words' next", "password = '#' next"),
        ('{"token": "a\\"b", "n": 1}', '{"token": "#", "n": 1}'),
        ('{"cvv":123,"n":1}', '{"cvv":#,"n":1}'),
        ('"{\\"token\\": \\"a b\\", \\"n\\": 1}"', '"{\\"token\\": \\"#\\", \\"n\\": 1}"'),
        ("{'secret': b'abc'}", "{'secret': b'#'}"),
        ("{'auth': ('app', 'a)b'), 'n': 1}", "{'auth': #, 'n': 1}"),
        ('"credentials": {\n  "a": ["b"]\n}, "n": 1', '"credentials": #, "n": 1'),
        ("user[password]=abc&n=1", "user[password]=#&n=1"),
        ('token="never closed password="abc"', 'token="#"#"'),
        ("Key (api_key)=(abc) already exists.", "Key (api_key)=# already exists."),
        ("Invalid API key: abc for user 7", "Invalid API key: # for user 7"),
        ("a: 1\n  password: two words\nb: 2", "a: 1\n  password: #\nb: 2"),
        ("sent Authorization: Digest a=1, b=2\r\nHost: x", "sent Authorization: #\r\nHost: x"),
        ("b'Cookie: a=1; b=2\\r\\nHost: x'", "b'Cookie: #\\r\\nHost: x'"),
        ("[(b'x-api-key', b'abc')]", "[(b'x-api-key', b'#')]"),
        ("['dump', '--password', 'abc', 'shop']", "['dump', '--password', '#', 'shop']"),
        ("dump --password abc shop", "dump --password # shop"),
        ("<a><Password>a b</Password></a>", "<a><Password>#</Password></a>"),
        ("refused Bearer abc.def-1.", "refused Bearer #."),
        ("refused Basic YXBwOmh1bnRlcjI=", "refused Basic #"),
        ("card 4242424242424242.", "card ************4242."),
        ("2026 5555 5555 5555 4444 123", "2026 ************4444 123"),
        ("3782-822463-10005", "************0005"),
        ("6205500000000000004", "************0004"),
        ("to alex@example.com,bo@example.org", "to a***@example.com,b***@example.org"),
        ("'alex@@example.com' is invalid", "'a***@@example.com' is invalid"),
        ("alex@example and alex@ example.com", "a***@example and a***@ example.com"),
        ("<zoë.o'neil+shop@163.com>", "<z***@163.com>"),
        ("b'alex@example.com'", "b'a***@example.com'"),
        ("/u?q=to%3Aalex%2Bshop%40example.com", "/u?q=to%3Aa***%40example.com"),
    ],
)
def test_a_recognisable_secret_is_masked_and_its_surroundings_are_kept(text, expected):
    assert scrub(text) == expected.replace("#", MASK)


@pytest.mark.parametrize("key", KEYS, ids=lambda key: key[:8])
def test_a_well_known_kind_of_key_is_masked(key):
    assert scrub(f"refused ({key}) twice") == f"refused ({MASK}) twice"


def test_a_private_key_is_masked_without_its_last_line():
    assert scrub(f"ValueError({PEM[:200]}) next") == f"ValueError({MASK}) next"


@pytest.mark.parametrize(
    "text",
    [
        "order:7",
        "password-reset:42",
        "idempotency_key=order:7 max_tokens=512 key=a",
        "token=None, password=''",
        "KeyError: 'token'",
        "fields ['password', 'email'] are required",
        "InvalidToken: it has expired",
        "jwt.exceptions.InvalidTokenError: it has expired",
        "Basic authentication failed: Bearer token missing for the bearer of this",
        "http://auth:8000/users/@me?page=2",
        "http://[::1]:8000/ /opt/python@3.12/lib @task(timeout=3)",
        "task-0123456789abcdef0123456789 task_test_something",
        "1798187087 1798187087123 1798187087123454 1798187087123456785 20261225082447",
        "4242424242424241 0.4242424242424242 42424242424242424242",
        "2026-12-25 08:24:47.123456+00:00 550e8400-e29b-41d4-a716-446655440000",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert scrub(text) == text


TRACEBACK = """\
Traceback (most recent call last):
  File "/app/shop/auth/token.py", line 123, in pay
    @task(secret_args=["card_token"])
  File "/app/shop/gateway.py", line 7, in charge
    client.post(token=card_token, auth=(user, password),
                api_key=settings.KEYS["stripe"])
    ~~~~~~~~~~~^^^^^^^^^^^^^^^^^^
shop.errors.RevokedToken: it was revoked
"""


def test_a_traceback_stays_readable():
    assert Redactor([123]).text(TRACEBACK) == TRACEBACK


def test_a_traceback_loses_the_secrets_in_its_literals_and_messages():
    def fail(**kwargs):
        raise ValueError("refused password=hunter2\n    token=hunter3")

    variable = 1
    with pytest.raises(ValueError) as caught:
        fail(password="hunter4", token=variable)
    for error in (caught.value, ExceptionGroup("several", [caught.value])):
        scrubbed = scrub("".join(traceback.format_exception(error)))
        assert "hunter" not in scrubbed
        assert f'fail(password="{MASK}", token=variable)' in scrubbed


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


def test_a_project_can_add_names(settings):
    assert not is_secret_name("patientTaxId")
    settings.DEADLETTER = {"SECRET_NAMES": ["tax_id", "пароль", ""]}
    assert scrub("patientTaxId=1 taxid=2 пароль=3 syntax_id=4") == (
        f"patientTaxId={MASK} taxid={MASK} пароль={MASK} syntax_id=4"
    )


def test_a_project_can_add_patterns(settings):
    settings.DEADLETTER = {"SECRET_PATTERNS": [r"(?i)acme-\d+", re.compile(r"ID (?P<secret>\S+)")]}
    assert scrub("ACME-12 and ID 34") == f"{MASK} and ID {MASK}"


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("abc", "expected a list of regular expressions"),
        ([1], "expected text"),
        (["("], "is not a regular expression"),
        (["a*"], "matches empty text"),
    ],
)
def test_a_bad_pattern_is_refused_with_the_reason(settings, patterns, message):
    settings.DEADLETTER = {"SECRET_PATTERNS": patterns}
    with pytest.raises(ImproperlyConfigured, match=f"SECRET_PATTERNS: .*{message}"):
        config()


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
