"""When an effect that uses a real HTTP client or SDK counts as not performed."""

import asyncio
import socket
import ssl
import time
import urllib.request
import xmlrpc.client
from contextlib import suppress
from functools import partial

import aiohttp
import boto3
import httplib2
import httpx
import pytest
import requests
import slack_sdk
import stripe
import urllib3
from botocore.config import Config
from googleapiclient.http import HttpRequest
from googleapiclient.model import JsonModel

from django_deadletter import aeffect, effect, task
from django_deadletter.models import DeadLetter, Effect, Job
from tests.support import inline
from tests.support.effects import run
from tests.support.failures import state_after
from tests.support.ports import free_port
from tests.support.stand_ins import HANG_UP, WebServer, write_certificate
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")

BODY = b"source=tok_visa"
# Loading the system's certificates takes longer than all the rest of a test.
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
AWS = {"aws_access_key_id": "fake", "aws_secret_access_key": "fake", "region_name": "eu-west-1"}


@pytest.fixture(autouse=True)
def only_loopback_and_no_back_off(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.001)))


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = write_certificate(tmp_path_factory.mktemp("tls") / "localhost.pem")
    TLS.load_verify_locations(path)
    return path


@pytest.fixture
def closed():
    return f"http://127.0.0.1:{free_port()}"


def with_urllib(url, timeout=10):
    urllib.request.urlopen(url, BODY, timeout, context=TLS).read()


def with_requests(url, **options):
    requests.post(url, BODY, **options).raise_for_status()


def with_urllib3(url):
    return urllib3.PoolManager(ssl_context=TLS).request("POST", url, body=BODY)


def with_httplib2(url):
    return httplib2.Http(proxy_info=None).request(url, "POST", BODY)


def with_httpx(url, **options):
    httpx.post(url, content=BODY, verify=TLS, follow_redirects=True, **options).raise_for_status()


def with_async_httpx(url, **options):
    async def post():
        async with httpx.AsyncClient(verify=TLS, **options) as client:
            (await client.post(url, content=BODY)).raise_for_status()

    asyncio.run(post())


def with_aiohttp(url, **options):
    async def post():
        async with aiohttp.request("POST", url, data=BODY, ssl=TLS, **options) as response:
            response.raise_for_status()

    asyncio.run(post())


def with_xmlrpc(url):
    xmlrpc.client.ServerProxy(url).pay(1)


def with_boto3(url):
    """S3 uploads in two steps, with `Expect: 100-continue`."""
    s3 = boto3.client("s3", endpoint_url=url, config=Config(proxies={}), **AWS)
    s3.put_object(Bucket="invoices", Key="1", Body=BODY)


def with_slack(url):
    slack_sdk.WebClient("xoxb-fake", base_url=url).chat_postMessage(channel="C1", text="Paid")


def with_google(url):
    HttpRequest(httplib2.Http(proxy_info=None), JsonModel().response, url, "POST", "{}").execute()


def with_stripe(url, call=lambda: stripe.Charge.create(source="tok_visa")):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stripe, "api_base", url)
        patch.setattr(stripe, "api_key", "sk_test_fake")
        patch.setattr(stripe, "enable_telemetry", False)
        call()


def with_stripes_delete(url):
    with_stripe(url, lambda: stripe.Customer.delete("cus_1"))


CLIENTS = [
    with_urllib,
    with_requests,
    with_urllib3,
    with_httplib2,
    with_httpx,
    with_async_httpx,
    with_aiohttp,
    with_xmlrpc,
    with_boto3,
    with_slack,
    with_google,
    with_stripe,
]
every_client = pytest.mark.parametrize("post", CLIENTS)


@every_client
def test_a_lone_refused_connection_is_not_performed_and_is_retried(post, closed):
    assert state_after(lambda: post(closed)) == "not_performed"
    assert Job.objects.get().state == "scheduled"


@every_client
def test_a_lone_4xx_is_not_performed_and_its_category_decides(post):
    with WebServer(402) as server:
        assert state_after(lambda: post(server.url)) == "not_performed"
    assert (server.requests, DeadLetter.objects.get().category) == (1, "invalid_input")


@every_client
def test_a_refusal_after_an_accepted_request_leaves_doubt(post):
    def twice():
        with_requests(server.url)
        return post(server.url)

    with WebServer(200, 402) as server:
        assert state_after(twice) == "started"
    assert (server.requests, DeadLetter.objects.get().category) == (2, "effect_in_doubt")


@pytest.mark.parametrize("status", [408, 409, 500])
def test_other_failures_leave_doubt(status):
    with WebServer(status) as server:
        assert state_after(lambda: with_requests(server.url)) == "started"


def with_an_adapter_that_retries(url):
    retry = urllib3.Retry(total=2, allowed_methods=None, status_forcelist=[429])
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.post(url, BODY).raise_for_status()


RETRYING = [
    with_xmlrpc,
    with_boto3,
    with_slack,
    with_google,
    with_stripe,
    with_stripes_delete,
    with_an_adapter_that_retries,
]


@pytest.mark.parametrize("post", RETRYING)
def test_a_hidden_retry_that_is_refused_leaves_doubt(post):
    with WebServer(HANG_UP, 404) as server:
        assert state_after(lambda: post(server.url)) == "started"
    assert server.requests == 2


@pytest.mark.parametrize("post", RETRYING)
def test_a_hidden_retry_that_cannot_connect_leaves_doubt(post):
    with WebServer(lambda: server.close()) as server:
        assert state_after(lambda: post(server.url)) == "started"
    assert server.requests == 1


@pytest.mark.parametrize("post", [with_boto3, with_an_adapter_that_retries])
def test_hidden_retries_that_are_all_refused_are_not_performed(post):
    with WebServer(429) as server:
        assert state_after(lambda: post(server.url)) == "not_performed"
    assert server.requests > 1


def with_an_upload(url):
    """It sends from a pool of threads, and replaces botocore's error without `from`."""
    config = Config(proxies={}, retries={"total_max_attempts": 1})
    boto3.client("s3", endpoint_url=url, config=config, **AWS).upload_file(__file__, "code", "1")


@pytest.mark.parametrize(
    ("status", "code", "states"),
    [
        (400, "Throttling", ("not_performed", "scheduled")),
        (400, "RequestTimeout", ("started", "dead")),
        (503, "SlowDown", ("started", "dead")),
    ],
)
def test_of_aws_passing_errors_only_a_throttle_with_a_4xx_is_not_performed(status, code, states):
    with WebServer((status, {}, f"<Error><Code>{code}</Code></Error>".encode())) as server:
        assert (state_after(lambda: with_an_upload(server.url)), Job.objects.get().state) == states


def test_an_upload_that_cannot_connect_is_not_performed(closed):
    assert state_after(lambda: with_an_upload(closed)) == "not_performed"


def test_a_key_that_is_in_use_is_sent_again_while_the_provider_remembers_it():
    def charge(key):
        keys.append(key)
        with_stripe(server.url, lambda: stripe.Charge.create(max_network_retries=0))

    keys, in_use = [], (409, {}, b'{"error": {"code": "idempotency_key_in_use"}}')
    with WebServer(in_use, (200, {}, b"{}")) as server:
        job = run(lambda: effect("charge", charge, repeat_within=3600))
    assert (job.state, keys) == ("succeeded", [keys[0]] * 2)


def test_a_missing_stripe_key_is_not_performed(closed, monkeypatch):
    monkeypatch.setattr(stripe, "api_base", closed)
    assert state_after(stripe.Charge.create) == "not_performed"


def test_a_key_that_stripe_has_seen_with_other_parameters_leaves_doubt():
    with WebServer((400, {}, b'{"error": {"type": "idempotency_error"}}')) as server:
        assert state_after(lambda: with_stripe(server.url)) == "started"


@pytest.mark.parametrize("post", [with_urllib, with_requests, with_httpx])
@pytest.mark.parametrize("target_is_up", [True, False])
def test_a_refusal_after_a_redirect_leaves_doubt(post, closed, target_is_up):
    redirect = 303, {"Location": "/receipt" if target_is_up else closed}, b""
    with WebServer(redirect, 404) as server:
        assert state_after(lambda: post(server.url)) == "started"


@pytest.mark.parametrize("post", [with_urllib, with_urllib3, with_async_httpx, with_aiohttp])
@pytest.mark.parametrize(("first", "state"), [(404, "not_performed"), (200, "started")])
def test_requests_are_seen_inside_tls(post, certificate, first, state):
    def twice():
        with suppress(Exception):
            post(server.url)
        return post(server.url)

    with WebServer(first, 404, certificate=certificate) as server:
        assert state_after(twice) == state
    assert server.requests == 2


def test_a_certificate_that_is_not_trusted_is_not_performed(certificate):
    with WebServer(200, certificate=certificate) as server:
        assert state_after(lambda: with_requests(server.url)) == "not_performed"


@pytest.mark.parametrize("post", [with_requests, with_httpx, with_aiohttp])
@pytest.mark.parametrize("proxy_is_encrypted", [False, True])
def test_a_request_through_a_proxy_is_one_request(post, certificate, proxy_is_encrypted):
    if post is with_aiohttp and proxy_is_encrypted:
        post = with_async_httpx
    with (
        WebServer(429, certificate=certificate) as server,
        WebServer(certificate=proxy_is_encrypted and certificate) as proxy,
    ):
        options = {"proxy": proxy.url}
        if post is with_requests:
            options = {"proxies": {"https": proxy.url}, "verify": certificate}
        elif proxy_is_encrypted:
            options = {"proxy": httpx.Proxy(proxy.url, ssl_context=TLS)}
        assert state_after(lambda: post(server.url, **options)) == "not_performed"
    assert (proxy.connections, server.requests) == (1, 1)


def test_a_proxy_that_cannot_reach_the_server_is_not_performed(closed):
    url = closed.replace("http", "https")
    with WebServer(502) as proxy:
        post = partial(with_requests, url, proxies={"https": proxy.url})
        assert (state_after(post), proxy.requests) == ("not_performed", 1)


@pytest.mark.parametrize("post", [with_urllib, with_requests, with_aiohttp])
def test_trying_several_addresses_of_a_host_is_one_request(post, monkeypatch):
    with WebServer(404) as server:
        ports = [free_port(), server.port]
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port)) for port in ports]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: found)
        assert state_after(lambda: post(f"http://localhost:{server.port}")) == "not_performed"
    assert server.requests == 1


@pytest.mark.parametrize("post", [with_urllib, with_requests, with_httpx, with_google])
def test_a_name_that_is_not_found_is_not_performed(post, monkeypatch):
    def find_only_numbers(host, port, *args, find=socket.getaddrinfo):
        return find(host, port, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", find_only_numbers)
    assert state_after(lambda: post("http://localhost:1")) == "not_performed"


def test_a_time_out_in_the_handshake_is_not_performed():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"https://localhost:{deaf.getsockname()[1]}"
        assert state_after(lambda: with_urllib(url, timeout=0.05)) == "not_performed"


def test_a_time_out_in_waiting_for_the_answer_leaves_doubt():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert state_after(lambda: with_urllib(url, timeout=0.05)) == "started"


@pytest.mark.parametrize("make_client", [requests.Session, partial(httpx.Client, verify=TLS)])
@pytest.mark.parametrize(("accepted", "state"), [(0, "not_performed"), (1, "started")])
def test_requests_are_counted_on_a_connection_that_was_kept_alive(make_client, accepted, state):
    def post_until_refused():
        while True:
            client.post(server.url).raise_for_status()

    with WebServer(200, *[200] * accepted, 429) as server, make_client() as client:
        client.get(server.url)
        assert state_after(post_until_refused) == state
    assert (server.connections, server.requests) == (1, accepted + 2)


@task
async def posts(url: str, times: int):
    async def post(key):
        for _ in range(times):
            (await client.post(url, content=BODY * 100_000)).raise_for_status()

    async with httpx.AsyncClient(verify=TLS) as client:
        await aeffect("first", lambda key: client.get(url))
        await aeffect("second", post)


@pytest.mark.parametrize(("times", "state"), [(1, "not_performed"), (2, "started")])
def test_an_async_effect_is_watched_on_its_handlers_connection(certificate, times, state):
    with WebServer(*[200] * times, 429, certificate=certificate) as server:
        posts.enqueue(server.url, times)
        inline.run_once()
    assert Effect.objects.get(name="second").state == state
    assert (server.connections, server.requests) == (1, times + 1)


@task
async def gathers(refusing: str, accepting: str):
    async def post(url, delay):
        await asyncio.sleep(delay)
        (await client.post(url)).raise_for_status()

    async with httpx.AsyncClient(verify=TLS) as client:
        await aeffect("both", lambda key: asyncio.gather(post(refusing, 0), post(accepting, 0.1)))


def test_a_request_that_is_still_to_come_when_another_is_refused_leaves_doubt(closed):
    with WebServer(200) as server:
        gathers.enqueue(closed, server.url)
        inline.run_once()
    assert (server.requests, Effect.objects.get().state) == (1, "started")


async def unchecked_aiohttp(url):
    async with aiohttp.request("POST", url, ssl=TLS) as response:
        return response


UNCHECKED = {
    "requests": requests.post,
    "httpx": partial(httpx.post, verify=TLS),
    "urllib3": with_urllib3,
    "httplib2": with_httplib2,
    "aiohttp": lambda url: asyncio.run(unchecked_aiohttp(url)),
    "a list": lambda url: [requests.post(url)],
    "a Slack webhook": lambda url: slack_sdk.WebhookClient(url).send(text="Paid"),
}


@pytest.mark.parametrize("post", UNCHECKED.values(), ids=UNCHECKED)
def test_a_returned_503_is_that_error(post):
    with WebServer(503) as server:
        assert state_after(lambda: post(server.url)) == "started"
    assert DeadLetter.objects.get().reason.endswith("in doubt after http_503")


def test_a_returned_429_is_retried_until_the_request_is_accepted():
    with WebServer(429, 200) as server:
        tasks.script[:] = [lambda: [effect("post", lambda key: with_urllib3(server.url))][:0]] * 2
        tasks.scripted.enqueue()
        inline.drain()
    assert (server.requests, Job.objects.get().state) == (2, "succeeded")


def test_a_returned_response_raises_its_own_clients_error():
    with WebServer(404) as server:
        state_after(lambda: requests.post(server.url))
    assert DeadLetter.objects.get().error_type == "requests.exceptions.HTTPError"
