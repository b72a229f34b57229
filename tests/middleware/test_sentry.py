"""The Sentry middleware, with the real SDK. These tests pass on its versions 2 and 3."""

import json
import logging
from urllib.request import ProxyHandler, build_opener

import pytest
import sentry_sdk
from django.core.management import call_command
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.integrations.stdlib import StdlibIntegration

from django_deadletter import effect
from django_deadletter.models import DeadLetter, Job
from django_deadletter.signals import job_dead
from django_deadletter.store import alerts
from django_deadletter.testing import run_jobs
from tests.support import doubts
from tests.testapp.tasks import scripted, with_secret

from . import tasks
from .collector import collector

ON = {"MIDDLEWARE": ["django_deadletter.middleware.sentry.SentryMiddleware"]}


class Sentry:
    def __init__(self, address, bodies):
        self.address, self.bodies = address, bodies

    def items(self, kind):
        found = []
        for body in self.bodies:
            _, *lines = map(json.loads, body.splitlines())
            pairs = zip(lines[::2], lines[1::2], strict=True)
            found += [item for header, item in pairs if header["type"] == kind]
        return found

    def attempts(self):
        """The name, the trace and whether it went well, of each span of an attempt."""
        streamed = [span for batch in self.items("span") for span in batch["items"]]
        traces = [(t["transaction"], t["contexts"]["trace"]) for t in self.items("transaction")]
        return sorted(
            (name.rpartition(".")[2], span["trace_id"], span.get("status") == "ok")
            for name, span in [*traces, *((s["name"], s) for s in streamed if s["is_segment"])]
        )


@pytest.fixture(autouse=True)
def _leave_no_receiver(monkeypatch):
    monkeypatch.setattr(job_dead, "receivers", [])


@pytest.fixture
def sentry(settings):
    settings.DEADLETTER = ON
    with collector() as (address, bodies), sentry_sdk.isolation_scope() as scope:
        client = sentry_sdk.Client(
            dsn=f"http://key@{address}/1",
            default_integrations=False,
            traces_sample_rate=1.0,
            _experiments={"transport_compression_algo": "gzip"},
        )
        scope.set_client(client)
        yield Sentry(address, bodies)
        client.close()


def in_a_request():
    return getattr(sentry_sdk, "start_transaction", sentry_sdk.start_span)(name="request")


def test_a_worker_reports_each_death_once_and_nothing_else(workers, sentry):
    with in_a_request() as request:
        job = tasks.refused.enqueue(tasks.PHRASE)
        for task in tasks.recovers, tasks.skips, tasks.waits, tasks.uses_a_thread:
            task.enqueue()
    module = "tests.middleware.sentry_settings"
    options = {
        "env": {"DJANGO_SETTINGS_MODULE": module, "TEST_COLLECTOR": sentry.address},
        "deadletter": {**ON, "ALERT_BASE_URL": "https://shop.example"},
        "policy": {"backoff": [0]},
    }
    workers.burst("--skip-checks", **options)
    assert [attempt for attempt in sentry.attempts() if attempt[0] != "request"] == [
        (name, request.trace_id, is_ok)
        for name, is_ok in [
            *[("recovers", False), ("recovers", True), ("refused", False), ("refused", False)],
            *[("skips", True), ("uses_a_thread", True), ("waits", True)],
        ]
    ]
    (event,) = sentry.items("event")
    letter = DeadLetter.objects.get()
    assert event["tags"] == {
        "task": letter.task,
        "queue": "mail",
        "job_id": job.id,
        "attempt": "2",
        "category": "transient",
        "owner": "payments",
    }
    assert event["fingerprint"] == ["django_deadletter", letter.fingerprint]
    assert event["contexts"]["trace"]["trace_id"] == request.trace_id
    assert event["contexts"]["dead_letter"]["link"] == (
        f"https://shop.example/admin/django_deadletter/deadletter/{letter.pk}/change/"
    )
    assert [
        (error["type"], error["value"], error["stacktrace"]["frames"][-1]["function"])
        for error in event["exception"]["values"]
    ] == [
        ("ValueError", "bad phrase [redacted]", "ask_the_bank"),
        ("Transient", "refused [redacted]", "refused"),
    ]
    assert [crumb["message"] for crumb in event["breadcrumbs"]["values"]] == ["Trying [redacted]"]

    tasks.crashes.enqueue()
    tasks.hangs.enqueue()
    workers.burst(**options)
    _, *lost = sorted(sentry.items("event"), key=lambda event: int(event["tags"]["job_id"]))
    assert [event["tags"]["category"] for event in lost] == ["worker_lost", "timeout"]
    frames = lost[1]["exception"]["values"][0]["stacktrace"]["frames"]
    assert [frame["function"] for frame in frames][-3:] == ["hangs", "wait", "wait"]
    everything = "".join(sentry.bodies)
    assert tasks.PHRASE not in everything and "only a local" not in everything


def test_what_a_handler_sends_itself_has_no_secret(script, sentry):
    client = sentry_sdk.get_client()
    for integration in LoggingIntegration(event_level=logging.ERROR), StdlibIntegration():
        client.integrations |= sentry_sdk.integrations.setup_integrations([integration], False)
    word = "sesame" + "4711"

    def report(card):
        with collector() as (bank, _):
            # The SDK makes no span of a request to the host in its DSN.
            url = f"http://{bank.replace('127.0.0.1', 'localhost')}/charge/{word}"
            build_opener(ProxyHandler({})).open(url, b"{}").close()
        sentry_sdk.add_breadcrumb(message=word)
        sentry_sdk.set_extra("order", {"pin": [word], "error": ValueError(word)})
        sentry_sdk.logger.warning("Trying {phrase}", phrase=word)
        try:
            tasks.ask_the_bank(word)
        except ValueError:
            tasks.logger.exception("No luck with %s", word)

    script[:] = [report]
    with_secret.enqueue(1, word)
    run_jobs()
    sentry_sdk.flush()
    (event,) = sentry.items("event")
    assert event["logentry"]["formatted"] == "No luck with [redacted]"
    assert event["tags"]["task"] == with_secret.module_path
    everything = "".join(sentry.bodies)
    assert "/charge/[redacted]" in everything
    assert word not in everything and "only a local" not in everything


def test_a_death_with_no_exception_in_the_handler_is_reported(script, sentry):
    def swallow_a_doubt():
        try:
            effect("charge", doubts.time_out)
        except Exception:
            return "fine"

    script[:] = [swallow_a_doubt]
    scripted.enqueue()
    Job.objects.filter(pk=scripted.enqueue().id).update(payload="not JSON")
    run_jobs()
    categories = [event["tags"]["category"] for event in sentry.items("event")]
    assert categories == ["effect_in_doubt", DeadLetter.objects.latest("pk").category]


def test_a_signal_that_is_sent_again_gives_the_same_event(script, sentry, settings):
    script[:] = [ValueError()]
    job = scripted.enqueue()
    run_jobs()
    # As in a new process, nothing has loaded the middleware.
    settings.DEADLETTER = {**ON}
    job_dead.receivers.clear()
    alerts.add_deaths([(int(job.id), 1)])
    call_command("deadletter", "reap")
    first, second = sentry.items("event")
    assert first["event_id"] == second["event_id"]


def test_jobs_from_outside_any_request_or_span_have_traces_of_their_own(script, sentry):
    script[:] = ["ok", "ok"]
    scripted.enqueue()
    scripted.enqueue()
    run_jobs()
    sentry_sdk.flush()
    assert len({trace for name, trace, _ in sentry.attempts() if name == "scripted"}) == 2


def test_without_init_jobs_run_and_store_nothing_more(script, settings):
    settings.DEADLETTER = ON
    script[:] = [ValueError()]
    scripted.enqueue()
    run_jobs()
    assert list(Job.objects.values_list("state", "metadata")) == [("dead", "")]
