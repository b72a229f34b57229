"""
Outages and throttles that come through SDKs.

Those of the `test` extra are real, and call servers on loopback. The others are too heavy to
install, so `shaped` copies what their errors held when the real ones met such servers.
"""

import asyncio
import socket
from contextlib import contextmanager
from functools import partial
from socketserver import BaseRequestHandler
from types import SimpleNamespace

import aiohttp
import boto3
import httplib2
import pytest
import redis
import urllib3
from botocore.config import Config
from botocore.exceptions import EventStreamError
from google.auth.exceptions import RefreshError
from googleapiclient.http import HttpRequest
from googleapiclient.model import JsonModel
from redis.backoff import NoBackoff
from redis.retry import Retry

from django_deadletter.policy.classification import classify
from tests.support.failures import raised, serving
from tests.support.ports import free_port
from tests.support.stand_ins import HANG_UP, WebServer

POLICY = SimpleNamespace(classify=None, retry_on=())
AWS = {"aws_access_key_id": "fake", "aws_secret_access_key": "fake", "region_name": "eu-west-1"}
UNEXPECTED = "unexpected", ""


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def outcome(error):
    known = classify(error, POLICY)
    return known.category, known.reason


def aws(service, url, timeout=10):
    config = Config(proxies={}, read_timeout=timeout, retries={"total_max_attempts": 1})
    return boto3.client(service, endpoint_url=url, config=config, **AWS)


def with_boto3(url, timeout=10):
    aws("s3", url, timeout).get_object(Bucket="invoices", Key="1")["Body"].read()


def with_an_upload(url):
    aws("s3", url).upload_file(__file__, "code", "1")


def with_urllib3(url, timeout=10):
    retry = urllib3.Retry(0, allowed_methods=None, status_forcelist=[429, 503])
    urllib3.PoolManager().request("POST", url, timeout=timeout, retries=retry)


def with_aiohttp(url, timeout=10):
    async def post():
        limits = aiohttp.ClientTimeout(sock_read=timeout)
        async with aiohttp.request("POST", url, timeout=limits, raise_for_status=True) as response:
            await response.read()

    asyncio.run(post())


def with_google(url, timeout=10):
    client = httplib2.Http(proxy_info=None, timeout=timeout)
    HttpRequest(client, JsonModel().response, url, "POST", "{}").execute()


def with_redis(url, timeout=10):
    options = {"socket_timeout": timeout, "retry": Retry(NoBackoff(), 0), "protocol": 2}
    with redis.Redis.from_url(url.replace("http", "redis"), **options) as client:
        client.incr("payouts")


HTTP_CLIENTS = [with_boto3, with_urllib3, with_aiohttp, with_google]


@pytest.mark.parametrize("call", [*HTTP_CLIENTS, with_redis])
def test_a_refused_connection_is_transient(call):
    error = raised(call, f"http://127.0.0.1:{free_port()}")
    assert outcome(error) == ("transient", "connection_refused")


@pytest.mark.parametrize("call", [*HTTP_CLIENTS, with_redis])
def test_a_server_that_never_answers_is_transient(call):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        error = raised(call, f"http://127.0.0.1:{deaf.getsockname()[1]}", timeout=0.05)
    assert outcome(error) == ("transient", "timed_out")


@pytest.mark.parametrize("call", HTTP_CLIENTS)
@pytest.mark.parametrize(
    "answer", [HANG_UP, (200, {"Content-Length": 99, "Connection": "close"}, b"{")], ids=str
)
def test_a_missing_or_short_answer_is_transient(call, answer):
    with WebServer(answer) as server:
        assert outcome(raised(call, server.url)) == ("transient", "connection_error")


@pytest.mark.parametrize("call", [*HTTP_CLIENTS, with_an_upload])
@pytest.mark.parametrize(("status", "category"), [(429, "throttled"), (503, "transient")])
def test_a_429_and_a_5xx_are_retried_when_the_server_says(call, status, category):
    with WebServer((status, {"Retry-After": 7}, b"")) as server:
        known = classify(raised(call, server.url), POLICY)
    wait = None if call is with_urllib3 else 7  # Its error keeps no headers.
    assert (known.category, known.reason, known.retry_after) == (category, f"http_{status}", wait)


@pytest.mark.parametrize(
    ("code", "category"),
    [
        ("ThrottlingException", "throttled"),
        ("ProvisionedThroughputExceededException", "throttled"),
        ("TransactionInProgressException", "transient"),
        ("LimitExceeded", "invalid_input"),
        ("ValidationException", "invalid_input"),
    ],
)
def test_the_code_in_a_400_from_aws_decides(code, category):
    with WebServer((400, {}, f'{{"__type": "com.amazonaws#{code}"}}'.encode())) as server:
        assert outcome(raised(aws("dynamodb", server.url).list_tables)) == (category, "http_400")


@pytest.mark.parametrize(
    ("reason", "category"), [("userRateLimitExceeded", "throttled"), ("forbidden", "unauthorized")]
)
def test_the_reason_in_a_403_from_google_decides(reason, category):
    body = f'{{"error": {{"message": "No.", "errors": [{{"reason": "{reason}"}}]}}}}'
    with WebServer((403, {}, body.encode())) as server:
        assert outcome(raised(with_google, server.url)) == (category, "http_403")


@contextmanager
def redis_that_answers(line):
    class Handler(BaseRequestHandler):
        def handle(self):
            while b"INCR" not in (sent := self.request.recv(4096)) and sent:
                self.request.sendall(b"+OK\r\n" * sent.count(b"*"))
            self.request.sendall(line.encode())

    with serving(Handler) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", ("transient", "connection_error")),
        ("-LOADING Redis is loading the dataset in memory\r\n", ("transient", "redis_loading")),
        ("-READONLY You can't write against a replica.\r\n", ("transient", "redis_read_only")),
        ("-MASTERDOWN Link with MASTER is down\r\n", ("transient", "redis_cluster_down")),
        ("-BUSY Redis is busy running a script.\r\n", ("transient", "redis_busy")),
        ("-WRONGPASS invalid password\r\n", ("unauthorized", "redis_authentication")),
        ("-BUSYGROUP Consumer Group name already exists\r\n", UNEXPECTED),
        ("-WRONGTYPE Operation against the wrong kind of value\r\n", UNEXPECTED),
    ],
)
def test_only_the_passing_states_of_redis_are_transient(line, expected):
    with redis_that_answers(line) as url:
        assert outcome(raised(with_redis, url)) == expected


def test_a_state_of_redis_is_found_in_a_pipelines_error():
    with redis_that_answers("-MISCONF Errors writing to disk\r\n") as url:
        client = redis.Redis.from_url(url.replace("http", "redis"), protocol=2)
        error = raised(client.pipeline(transaction=False).incr("payouts").execute)
    assert outcome(error) == ("transient", "redis_misconf")


def shaped(path, *args, **attributes):
    package, name = path.split(".")
    error = type(name, (Exception,), {"__module__": package})(*args)
    vars(error).update(attributes)
    return error


def response(status):
    return SimpleNamespace(status_code=status, headers={})


def rpc_error(code, message="", trailers=()):
    status = partial(SimpleNamespace, name=code)
    return shaped("grpc.RpcError", message, code=status, trailing_metadata=lambda: trailers)


def bulk_error(*statuses):
    items = [{"index": {"status": status}} for status in statuses]
    return shaped("elasticsearch.BulkIndexError", errors=items)


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error"}}
NO_CREDIT = {"type": "insufficient_quota", "code": "insufficient_quota"}


@pytest.mark.parametrize(
    ("error", "category"),
    [
        (shaped("httpx2.RemoteProtocolError"), "transient"),
        (shaped("httpx2.UnsupportedProtocol"), "unexpected"),
        (shaped("openai.APIError", response=response(429), body=NO_CREDIT), "unauthorized"),
        (shaped("openai.APIError", body={"type": "server_error"}), "transient"),
        (shaped("anthropic.APIError", response=response(200), body=OVERLOADED), "transient"),
        (EventStreamError({"Error": {"Code": "throttlingException"}}, "Converse"), "throttled"),
        (shaped("twilio.TwilioRestException", status=429, uri="/Messages.json"), "throttled"),
        (shaped("twilio.TwilioException", "Unable to fetch page", response(503)), "transient"),
        (shaped("shop.ApiError", status=503), "unexpected"),
        (KeyError(response(503)), "unexpected"),
        (
            shaped("elasticsearch.ApiError", meta=SimpleNamespace(status=429, headers={})),
            "throttled",
        ),
        (shaped("elastic_transport.ConnectionError"), "transient"),
        (shaped("elastic_transport.ConnectionTimeout"), "transient"),
        (bulk_error(429, 429), "throttled"),
        (bulk_error(429, 503), "transient"),
        (bulk_error(429, 400), "unexpected"),
        (shaped("paramiko.NoValidConnectionsError"), "transient"),
        (RefreshError(retryable=True), "transient"),
        (RefreshError("invalid_grant"), "unexpected"),
        (rpc_error("UNAVAILABLE"), "transient"),
        (rpc_error("DEADLINE_EXCEEDED"), "transient"),
        (rpc_error("RESOURCE_EXHAUSTED"), "throttled"),
        (rpc_error("RESOURCE_EXHAUSTED", "Received message larger than max"), "invalid_input"),
        (rpc_error("UNIMPLEMENTED"), "unexpected"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_an_sdks_error_is_known_by_its_shape(error, category):
    assert classify(error, POLICY).category == category


def test_a_grpc_throttle_waits_as_it_is_told_and_is_no_refusal():
    call = rpc_error("RESOURCE_EXHAUSTED", trailers=[("grpc-retry-pushback-ms", "7000")])
    from_google = shaped("google.ResourceExhausted", grpc_status_code=call.code(), response=call)
    for known in classify(call, POLICY), classify(from_google, POLICY):
        assert (known.category, known.retry_after, known.performed) == ("throttled", 7, None)


PACKAGE = """
class Failed(Exception):
    pass

def fail(error):
    raise error

def replace(error, replacement):
    try:
        fail(error)
    except Exception:
        raise replacement
"""


def package(name, folder="site-packages"):
    names = {"__name__": name}
    exec(compile(PACKAGE, f"/{folder}/{name}/__init__.py", "exec"), names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize(
    ("name", "folder", "expected"),
    [
        ("courier", "site-packages", ("transient", "timed_out")),
        ("courier", "project", UNEXPECTED),
        ("tests", "site-packages", UNEXPECTED),  # It has an installed app.
    ],
)
def test_the_error_that_was_replaced_counts_only_in_a_library(name, folder, expected):
    code = package(name, folder)
    assert outcome(raised(code.replace, TimeoutError(), code.Failed())) == expected


def test_a_bug_in_a_librarys_except_block_is_unexpected():
    assert outcome(raised(package("courier").replace, TimeoutError(), KeyError())) == UNEXPECTED


@pytest.mark.parametrize("bug", [lambda s3: {}["id"], lambda s3: s3.get_object(Bukcet="invoices")])
def test_a_bug_in_a_handlers_except_block_is_unexpected(bug):
    def handler():
        try:
            with_boto3(server.url)
        except Exception:
            bug(aws("s3", server.url))

    with WebServer(503) as server:
        assert outcome(raised(handler)) == UNEXPECTED


@pytest.mark.parametrize(
    ("name", "error", "category"),
    [
        ("paramiko", shaped("paramiko.SSHException", "No existing session"), "transient"),
        ("paramiko", EOFError(), "transient"),
        ("paramiko", shaped("paramiko.SSHException", "Invalid key"), "unexpected"),
        ("pickle", EOFError(), "unexpected"),
    ],
)
def test_a_lost_ssh_connection_is_told_by_its_words_and_origin(name, error, category):
    assert classify(raised(package(name).fail, error), POLICY).category == category
