"""Errors of HTTP clients, raised by the real libraries against servers on loopback."""

import socket
import ssl
import urllib.error
import urllib.request
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler

import httpx
import pytest
import requests
from provider import API_KEY, Provider
from urllib3.util import Retry

from django_deadletter.policy.recognise import recognise
from tests.support.failures import failing, raised, serving, verdict
from tests.support.ports import free_port

AUTH = {"Authorization": f"Bearer {API_KEY}"}
BODY = b"source=tok_visa"


def with_urllib(url, timeout=10):
    urllib.request.urlopen(urllib.request.Request(url, BODY, AUTH), timeout=timeout).read()


def with_requests(url, timeout=10):
    requests.post(url, BODY, headers=AUTH, timeout=timeout).raise_for_status()


def with_httpx(url, timeout=10):
    options = {"headers": AUTH, "timeout": timeout, "follow_redirects": True}
    httpx.post(url, content=BODY, **options).raise_for_status()


@pytest.fixture(params=[with_urllib, with_requests, with_httpx])
def post(request):
    return request.param


@pytest.fixture
def provider():
    with Provider() as running:
        yield running


@pytest.fixture
def closed():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@contextmanager
def answering(*answers):
    """A server that gives these raw answers, one for each connection."""
    remaining = list(answers)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.wfile.write(remaining.pop(0).encode())

        do_GET = do_POST

    with serving(Handler) as port:
        yield f"http://127.0.0.1:{port}"


def answer(status, *headers, length=0):
    lines = [f"HTTP/1.0 {status} X", f"Content-Length: {length}", *headers]
    return "\r\n".join(lines) + "\r\n\r\n"


@pytest.mark.parametrize(
    ("status", "category", "performed"),
    [
        (400, "invalid_input", False),
        (401, "unauthorized", False),
        (403, "unauthorized", False),
        (404, "not_found", False),
        (408, "transient", None),
        (409, "invalid_input", None),
        (410, "not_found", False),
        (413, "invalid_input", False),
        (425, "transient", False),
        (429, "throttled", False),
        (500, "transient", None),
        (504, "transient", None),
    ],
)
def test_a_status_decides_the_category(post, status, category, performed):
    with answering(answer(status)) as url:
        assert verdict(raised(post, url)) == (category, f"http_{status}", performed)


@pytest.mark.parametrize(
    ("mode", "category"), [("throttled", "throttled"), ("outage", "transient")]
)
def test_retry_after_is_read_from_a_429_and_a_503(post, provider, mode, category):
    requests.post(f"{provider.url}/mode", json={"mode": mode, "retry_after": 7}).raise_for_status()
    known = recognise(raised(post, f"{provider.url}/v1/charges"))
    assert (known.category, known.retry_after) == (category, 7)


NOW = "Date: Sun, 09 Sep 2001 01:46:40 GMT"  # 1,000,000,000 in Unix time
USED_UP = "X-RateLimit-Remaining: 0"


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (403, ["Retry-After: 7"], ("throttled", 7, False)),
        (403, [USED_UP, "X-RateLimit-Reset: 1000000600", NOW], ("throttled", 600, False)),
        (429, [USED_UP, "X-RateLimit-Reset: 1000000600", NOW], ("throttled", 600, False)),
        (403, [USED_UP, "X-RateLimit-Reset: 1000000600000", NOW], ("throttled", None, False)),
        (403, ["X-RateLimit-Remaining: 59"], ("unauthorized", None, False)),
        (413, ["Retry-After: 7"], ("throttled", 7, False)),
        (409, ["Retry-After: 7"], ("transient", 7, None)),
        (401, ["Retry-After: 7", USED_UP], ("unauthorized", None, False)),
    ],
    ids=str,
)
def test_headers_tell_a_limit_from_a_final_refusal(post, status, headers, expected):
    with answering(answer(status, *headers)) as url:
        known = recognise(raised(post, url))
    assert (known.category, known.retry_after, known.performed) == expected


@pytest.mark.parametrize("post", [with_requests, with_httpx])
@pytest.mark.parametrize(
    ("status", "body", "category", "performed"),
    [
        (403, '{"message": "You have exceeded a secondary rate limit."}', "throttled", False),
        (403, '{"error": {"errors": [{"reason": "rateLimitExceeded"}]}}', "throttled", False),
        (429, '{"error": {"code": "insufficient_quota"}}', "unauthorized", False),
        (409, '{"error": {"code": "idempotency_key_in_use"}}', "transient", None),
        (400, '{"message": "No such plan", "plan": "throttling"}', "invalid_input", False),
    ],
)
def test_a_body_can_overrule_the_status(post, status, body, category, performed):
    with answering(answer(status, length=len(body)) + body) as url:
        assert verdict(raised(post, url)) == (category, f"http_{status}", performed)


def test_the_body_of_a_streamed_answer_is_left_unread():
    with answering(answer(403, length=10) + "rate limit") as url:
        response = requests.post(url, stream=True)
        assert recognise(raised(response.raise_for_status)).category == "unauthorized"
        assert response.raw.read() == b"rate limit"


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("Sun, 06 Nov 1994 08:51:37 GMT", 120),
        ("Sunday, 06-Nov-94 08:51:37 GMT", 120),
        ("Sun Nov  6 08:51:37 1994", 120),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        ("1.5", 1.5),
        *[(junk, None) for junk in ["", "soon", "-5", "nan", "inf", "Sun, 99 Nov 1994 08:51:37"]],
    ],
)
def test_retry_after_counts_from_the_servers_date_and_junk_is_ignored(value, seconds):
    date = "date: Sun, 06 Nov 1994 08:49:37 GMT"
    with answering(answer(429, f"retry-after: {value}", date)) as url:
        known = recognise(raised(with_urllib, url))
    assert (known.category, known.retry_after) == ("throttled", seconds)


def test_retry_after_counts_from_our_clock_when_the_server_gives_no_date(post):
    until = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    with answering(answer(429, f"Retry-After: {until}")) as url:
        assert 3500 < recognise(raised(post, url)).retry_after <= 3600


def test_a_refused_connection_performed_nothing(post, closed):
    assert verdict(raised(post, closed)) == ("transient", "connection_refused", False)


def test_a_dns_failure_performed_nothing(post, closed, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", failing(socket.gaierror(socket.EAI_NONAME, "no")))
    assert verdict(raised(post, closed)) == ("transient", "dns_failure", False)


def test_a_bad_certificate_performed_nothing(post, provider, monkeypatch):
    monkeypatch.setattr(ssl.SSLSocket, "do_handshake", failing(ssl.SSLCertVerificationError()))
    error = raised(post, provider.url.replace("http", "https"))
    assert verdict(error) == ("transient", "bad_certificate", False)


def test_a_time_out_in_waiting_for_the_answer_leaves_doubt(post, provider):
    provider.service.switch("slow")
    error = raised(post, f"{provider.url}/v1/charges", timeout=0.3)
    assert verdict(error) == ("transient", "timed_out", None)


@pytest.mark.parametrize("broken", ["", "nonsense\r\n\r\n", answer(200, length=99)])
def test_a_missing_or_broken_answer_leaves_doubt(post, broken):
    with answering(broken) as url:
        assert verdict(raised(post, url)) == ("transient", "connection_error", None)


def with_retries(url):
    with requests.Session() as session:
        retry = Retry(total=1, allowed_methods=None, status_forcelist=[503])
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.post(url, BODY).raise_for_status()


def test_an_adapter_that_ran_out_of_retries_reports_the_last_status():
    with answering(answer(503), answer(503)) as url:
        assert verdict(raised(with_retries, url)) == ("transient", "http_503", None)


def test_an_earlier_refusal_that_was_being_handled_does_not_clear_doubt(post, closed):
    def fall_back(url):
        try:
            post(closed)
        except Exception:
            post(url)

    with answering("") as url:
        assert verdict(raised(fall_back, url)) == ("transient", "connection_error", None)


@pytest.mark.parametrize("url", ["no-scheme", "unknown://127.0.0.1/", "file:///no/such/file"])
def test_a_url_that_can_never_work_is_not_recognised(post, url):
    assert recognise(raised(post, url)) is None


def test_a_status_that_is_no_failure_is_not_recognised():
    with answering(answer(304)) as url:
        assert recognise(raised(with_httpx, url)) is None
