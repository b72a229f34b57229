"""Whose traffic counts for an effect, and whose word is believed."""

import logging.handlers
import os
import platform
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import redis
import requests
import urllib3
from django.core.cache import cache
from django.db import connections

from django_deadletter import console, effect, errors
from django_deadletter.execution.traffic import hooks
from django_deadletter.models import Effect
from tests.support.effects import replayed, run
from tests.support.failures import failing, state_after
from tests.support.letters import preview
from tests.support.ports import free_port
from tests.support.stand_ins import WebServer

pytestmark = pytest.mark.usefixtures("policy", "script")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def accepting():
    with WebServer(200) as server:
        yield server


@pytest.fixture
def refusing():
    with WebServer(429) as server:
        yield server


def post(server):
    requests.post(server.url).raise_for_status()


def state_when_refused_after(action):
    with WebServer(429) as server:
        state = state_after(lambda: (action(), post(server)))
    assert server.requests == 1
    return state


def write_out_of_sight(server):
    with socket.create_connection(("127.0.0.1", server.port)) as sock:
        os.write(sock.fileno(), b"POST / HTTP/1.0\r\n\r\n")
        sock.recv(100)


@pytest.mark.parametrize(
    "action",
    [write_out_of_sight, lambda server: subprocess.run(["true"]), lambda server: os.system("true")],
    ids=["a C library", "subprocess", "os.system"],
)
def test_a_trace_of_traffic_that_cannot_be_read_leaves_doubt(accepting, action):
    assert state_when_refused_after(lambda: action(accepting)) == "started"


@pytest.mark.parametrize(("is_sent", "state"), [(True, "started"), (False, "not_performed")])
def test_a_lazy_result_leaves_doubt_if_its_request_was_already_sent(accepting, is_sent, state):
    def send(key):
        if is_sent:
            return (line for line in requests.post(accepting.url).text)
        return (requests.post(accepting.url) for _ in "12")

    job = run(lambda: effect("send", send))
    assert (accepting.requests, Effect.objects.get().state) == (is_sent, state)
    assert bool(preview(job.dead_letter).blocked) == is_sent


def test_another_protocol_leaves_doubt_even_on_a_connection_that_was_open(redis_server):
    with redis.Redis("127.0.0.1", redis_server.port) as client:
        client.ping()
        assert state_when_refused_after(lambda: client.incr("payouts")) == "started"


def test_the_projects_cache_does_not_count(redis_server, settings):
    backend = "django.core.cache.backends.redis.RedisCache"
    location = f"redis://127.0.0.1:{redis_server.port}"
    settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": location}}
    assert state_when_refused_after(lambda: cache.get_or_set("token", "t")) == "not_performed"
    assert cache.get("token") == "t"


def test_the_projects_database_does_not_count():
    def query():
        other = connections.create_connection("default")
        other.cursor().execute("SELECT 1")
        other.close()

    assert state_when_refused_after(query) == "not_performed"


def test_a_database_driver_that_uses_pythons_sockets_does_not_count(accepting):
    def query():
        with connections["default"].execute_wrapper(lambda *args: post(accepting)):
            connections["default"].cursor().execute("SELECT 1")

    assert (state_when_refused_after(query), accepting.requests) == ("not_performed", 1)


def test_logs_metrics_and_an_sdks_look_at_the_machine_do_not_count(accepting):
    def report():
        handler = logging.handlers.HTTPHandler(f"127.0.0.1:{accepting.port}", "/", "POST")
        handler.handle(logging.makeLogRecord({}))
        with socket.socket(type=socket.SOCK_DGRAM) as statsd:
            statsd.bind(("127.0.0.1", 0))
            statsd.sendto(b"charges:1|c", statsd.getsockname())
        platform._Processor.from_subprocess()

    assert (state_when_refused_after(report), accepting.requests) == ("not_performed", 1)


@pytest.fixture
def in_another_thread():
    """Calls a function in a thread that was running before the effect, as another job's is."""
    asked, answered, calls = threading.Event(), threading.Event(), []

    def serve():
        asked.wait()
        try:
            calls.pop()()
        except Exception as error:
            calls.append(error)
        answered.set()

    def call(function):
        calls.append(function)
        asked.set()
        answered.wait()
        if calls:
            raise calls.pop()

    threading.Thread(target=serve, daemon=True).start()
    return call


def test_another_jobs_traffic_does_not_count(accepting, in_another_thread):
    state = state_when_refused_after(lambda: in_another_thread(lambda: post(accepting)))
    assert (state, accepting.requests) == ("not_performed", 1)


@pytest.mark.parametrize("is_up", [True, False], ids=["429", "refused connection"])
def test_a_refusal_that_was_not_seen_proves_nothing(accepting, refusing, in_another_thread, is_up):
    second = refusing if is_up else SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")
    state = state_after(lambda: in_another_thread(lambda: (post(accepting), post(second))))
    assert (state, accepting.requests) == ("started", 1)


def test_a_clients_own_error_is_not_taken_for_a_mocks(accepting, in_another_thread):
    """It has no errno, and its client has sent a request that was not seen."""
    with urllib3.HTTPConnectionPool("127.0.0.1", accepting.port, block=True) as pool:

        def post_twice():
            return [pool.urlopen("POST", "/", preload_content=False, pool_timeout=0) for _ in "12"]

        assert state_after(lambda: in_another_thread(post_twice)) == "started"
    assert accepting.requests == 1


def test_work_that_outlives_the_function_leaves_doubt():
    release = threading.Event()
    with ThreadPoolExecutor() as pool:
        state = state_when_refused_after(lambda: pool.submit(release.wait))
        release.set()
    assert state == "started"


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (errors.Throttled(), "not_performed"),
        (errors.Transient(), "not_performed"),
        (errors.Throttled(performed=True), "started"),
        # These may come from a second client that cannot be seen.
        (RuntimeError(), "started"),
        (TimeoutError(), "started"),
        (requests.HTTPError(response=SimpleNamespace(status_code=404)), "started"),
    ],
    ids=repr,
)
def test_the_error_has_to_agree_with_the_refusal_that_was_seen(refusing, error, state):
    def check_by_hand():
        requests.post(refusing.url)
        raise error

    assert state_after(check_by_hand) == state


def test_a_refusal_is_found_behind_a_wrapper_and_in_a_group(refusing):
    def wrap():
        try:
            post(refusing)
        except requests.HTTPError as error:
            raise RuntimeError from ExceptionGroup("", [error])

    assert state_after(wrap) == "not_performed"


@pytest.mark.parametrize("by_classify", [False, True])
def test_the_projects_word_is_believed_whatever_was_sent(accepting, policy, by_classify):
    promise = errors.Transient(performed=False)
    policy(classify=lambda error: promise)
    fail = failing(KeyError() if by_classify else promise)
    assert state_after(lambda: (post(accepting), fail())) == "not_performed"


def test_an_inner_effects_refusal_alone_clears_the_outer_one(refusing):
    assert state_after(lambda: effect("inner", lambda key: post(refusing))) == "not_performed"


def test_an_inner_effects_refusal_does_not_clear_what_the_outer_one_sent(accepting, refusing):
    state = state_after(lambda: (post(accepting), effect("inner", lambda key: post(refusing))))
    assert (state, Effect.objects.get(name="inner").state) == ("started", "not_performed")


@pytest.mark.parametrize("error", [errors.Transient(performed=False), ConnectionRefusedError()])
def test_an_inner_effects_word_says_nothing_about_the_outer_one(error):
    state = state_after(lambda: effect("inner", failing(error)))
    assert (state, Effect.objects.get(name="inner").state) == ("started", "not_performed")


def test_the_outer_effect_may_give_its_own_word(accepting):
    def outer():
        post(accepting)
        try:
            effect("inner", failing(errors.Transient(performed=False)))
        except errors.Transient as error:
            raise errors.Transient(performed=False) from error

    assert state_after(outer) == "not_performed"


def test_what_an_inner_effect_sent_counts_for_the_outer_one(accepting):
    assert (
        state_when_refused_after(lambda: effect("inner", lambda key: post(accepting))) == "started"
    )


def test_data_that_only_describes_a_failed_response_is_a_result():
    assert state_after(lambda: SimpleNamespace(status=500, headers={})) == "done"


def test_a_hook_that_breaks_leaves_doubt_and_lets_the_request_go(monkeypatch):
    monkeypatch.setattr(hooks.Conversation, "read", failing(KeyError()))
    assert state_when_refused_after(lambda: None) == "started"


def test_hooks_that_a_patch_took_away_come_back(refusing):
    """`assert_replay_safe` patches these methods, and may do so before the first effect."""
    hooks.install()
    del socket.socket.connect, socket.socket.sendall
    assert state_after(lambda: post(refusing)) == "not_performed"


def test_a_write_counts_once_under_another_librarys_patch(refusing, monkeypatch):
    hooks.install()
    sendall = socket.socket.sendall
    monkeypatch.setattr(socket.socket, "sendall", lambda *args: sendall(*args))
    assert state_after(lambda: post(refusing)) == "not_performed"


@pytest.mark.parametrize(("status", "state"), [(503, "started"), (429, "not_performed")])
def test_an_error_that_passes_counts_although_only_its_body_is_returned(status, state):
    with WebServer(status) as server:
        assert state_after(lambda: {"body": requests.post(server.url).text}) == state


def test_a_function_that_returns_the_status_has_accepted_it():
    with WebServer(503) as server:
        assert state_after(lambda: {"status": requests.post(server.url).status_code}) == "done"


def test_an_effect_that_returned_the_body_of_a_refusal_can_be_corrected(lead):
    with WebServer((400, {}, b"{}"), (200, {}, b'{"id": 1}')) as server:
        job = run(lambda: effect("charge", lambda key: requests.post(server.url).json())["id"])
        assert "http_400" in Effect.objects.get().note
        console.settle([job.dead_letter.pk], "charge", happened=False, user=lead, reason="refused")
        assert replayed(job, lead).result == "1"
