"""Secrets that are recognised by their name or their shape."""

import re
import traceback

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_deadletter.core.conf import config
from django_deadletter.payloads.redaction import MASK, Redactor, is_secret_name
from tests.support.secrets import BODY, JWT, PEM, TRACEBACK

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
