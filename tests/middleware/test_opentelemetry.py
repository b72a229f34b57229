"""The OpenTelemetry middleware, with the real SDK."""

import json

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from django_deadletter.models import DeadLetter, Job
from django_deadletter.testing import run_jobs
from tests.testapp.tasks import scripted

from . import tasks
from .collector import collector

ON = {"MIDDLEWARE": ["django_deadletter.middleware.opentelemetry.OpenTelemetryMiddleware"]}


@pytest.fixture
def spans(settings, monkeypatch):
    """Returns the spans that have ended in this process."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    settings.DEADLETTER = ON
    return exporter.get_finished_spans


def test_a_workers_children_export_each_attempt_in_the_trace_that_enqueued_it(workers, spans):
    with trace.get_tracer("site").start_as_current_span("request"):
        job = tasks.refused.enqueue(tasks.PHRASE)
        tasks.waits.enqueue()
        tasks.passes_on.enqueue()
    producer, *_, request = (json.loads(span.to_json()) for span in spans())
    with collector() as (address, bodies):
        module = "tests.middleware.opentelemetry_settings"
        env = {"DJANGO_SETTINGS_MODULE": module, "TEST_COLLECTOR": address}
        workers.burst(env=env, deadletter=ON, policy={"backoff": [0]})

    exported = [json.loads(body) for body in bodies]
    seen = [
        (s["name"].replace("tests.middleware.tasks.", ""), s["kind"], s["status"]["status_code"])
        for s in exported
    ]
    assert sorted(seen) == [
        ("process passes_on", "SpanKind.CONSUMER", "UNSET"),
        ("process refused", "SpanKind.CONSUMER", "ERROR"),
        ("process refused", "SpanKind.CONSUMER", "ERROR"),
        ("process skips", "SpanKind.CONSUMER", "UNSET"),
        ("process waits", "SpanKind.CONSUMER", "UNSET"),
        ("send skips", "SpanKind.PRODUCER", "UNSET"),
    ]
    assert {span["context"]["trace_id"] for span in exported} == {request["context"]["trace_id"]}
    assert producer["parent_id"] == request["context"]["span_id"]
    failed = next(span for span in exported if span["events"])
    assert failed["parent_id"] == failed["links"][0]["context"]["span_id"]
    assert failed["parent_id"] == producer["context"]["span_id"]
    expected = {
        "messaging.system": "django_deadletter",
        "messaging.operation.type": "process",
        "messaging.destination.name": "mail",
        "messaging.message.id": job.id,
        "error.type": "django_deadletter.errors.Transient",
    }
    assert expected.items() <= failed["attributes"].items()
    error = failed["events"][0]["attributes"]
    assert error["exception.message"] == "refused [redacted]"
    assert "in ask_the_bank" in error["exception.stacktrace"]
    assert tasks.PHRASE not in "".join(bodies)


def test_baggage_reaches_the_handler_and_no_later_job(script, spans):
    token = context.attach(baggage.set_baggage("shop", "acme"))
    scripted.enqueue()
    context.detach(token)
    scripted.enqueue()
    script[:] = [lambda: baggage.get_baggage("shop")] * 2
    assert [result.return_value for result in run_jobs()] == ["acme", None]


def test_a_job_from_before_the_middleware_begins_a_trace_and_keeps_its_group(script, request):
    script[:] = [ValueError(), ValueError()]
    scripted.enqueue()
    run_jobs()
    scripted.enqueue()
    spans = request.getfixturevalue("spans")
    run_jobs()
    (span,) = spans()
    assert (span.parent, span.links, span.attributes["error.type"]) == (None, (), "ValueError")
    first, second = DeadLetter.objects.all()
    assert first.fingerprint == second.fingerprint


def test_without_a_provider_jobs_run_and_store_nothing_more(script, settings):
    settings.DEADLETTER = ON
    script[:] = ["ok"]
    scripted.enqueue()
    run_jobs()
    assert list(Job.objects.values_list("state", "metadata")) == [("succeeded", "")]
