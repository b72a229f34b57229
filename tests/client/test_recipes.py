"""The recipe in the docs, and those that projects pasted from 0.1.0, against the real SDKs."""

import json
from unittest import mock

import pytest
import sentry_sdk
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.transport import Transport

from django_deadletter import effect, errors, task
from django_deadletter.models import DeadLetter, Job
from django_deadletter.signals import job_dead
from django_deadletter.testing import run_jobs
from tests.support import docs, doubts
from tests.support.letters import states
from tests.testapp import tasks

from . import recipes_of_0_1_0 as pasted

recipes = docs.run("docs/how-to/recipes.md")
CARD = "open sesame 4711"


@pytest.fixture
def use(settings, script):
    def set_middleware(name, **policy):
        middleware = [f"{(recipes if name == 'Tenant' else pasted).__name__}.{name}"]
        settings.DEADLETTER = {"MIDDLEWARE": middleware, "POLICY": policy}

    return set_middleware


@pytest.fixture
def events():
    """Those that have been flushed."""
    waiting, flushed = [], []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            waiting.extend(filter(None, [envelope.get_event()]))

        def flush(self, *args, **kwargs):
            flushed.extend(waiting)
            waiting.clear()

    client = sentry_sdk.Client(
        dsn="http://key@127.0.0.1:9/1",
        transport=InMemory,
        default_integrations=False,
        spotlight=False,
    )
    with sentry_sdk.isolation_scope() as scope:
        scope.set_client(client)
        yield flushed
    client.close()


@task(secret_args=["phrase"])
def pay(phrase):
    return tasks.play()


def refuse():
    card = CARD
    sentry_sdk.add_breadcrumb(message=card)
    raise errors.Transient(f"refused {card}") from ValueError(card)


def test_sentry_gets_the_final_failure_and_no_secret(use, script, events):
    use("Sentry", max_attempts=3)
    script[:] = [refuse] * 3
    pay.enqueue(CARD)
    run_jobs()
    (event,) = events
    assert int(event["tags"]["attempt"]) == 3
    assert event["exception"]["values"][-1]["value"] == "refused [redacted]"
    assert CARD not in json.dumps(event, default=str)


@pytest.mark.parametrize(
    ("steps", "policy", "state", "reported"),
    [
        ([errors.Skip("declined")], {}, "skipped", 0),
        ([errors.Transient(), "ok"], {}, "succeeded", 0),
        ([ValueError()], {"best_effort": True}, "skipped", 1),
        ([refuse] * 2, {"max_same_error": 2}, "dead", 1),
        ([lambda: effect("charge", doubts.time_out)], {}, "dead", 1),
    ],
)
def test_a_failure_is_final_when_no_retry_follows(
    use, script, events, steps, policy, state, reported
):
    use("Sentry", **policy)
    script[:] = steps
    tasks.scripted.enqueue()
    run_jobs()
    assert (states(Job), len(events), script) == ([state], reported, [])


def test_asking_whether_a_failure_is_final_leaves_its_group_alone(use, script, events):
    for name in "Sentry", "Tenant":
        use(name)
        script.append(ValueError())
        tasks.scripted.enqueue()
        run_jobs()
    asked, unasked = DeadLetter.objects.all()
    assert asked.fingerprint == unasked.fingerprint
    assert asked.last_error.traceback == unasked.last_error.traceback


def test_sentry_hears_of_a_job_that_no_middleware_saw(use, events, request):
    use("Sentry", retry_window=1)
    job_dead.connect(pasted.report_lost_job)
    request.addfinalizer(lambda: job_dead.disconnect(pasted.report_lost_job))
    Job.objects.filter(pk=tasks.echo.enqueue().id).update(task="gone.task")
    run_jobs()
    assert [event["message"] for event in events] == ["gone.task: unknown_task"]


def test_each_attempt_is_a_span_in_the_trace_that_enqueued_it(use, script, monkeypatch):
    use("Tracing")
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    script[:] = [errors.Transient(CARD), "ok"]
    with trace.get_tracer("site").start_as_current_span("request") as parent:
        pay.enqueue(CARD)
    with mock.patch.object(pasted.atexit, "register") as at_exit:
        run_jobs()
    flush, timeout = at_exit.call_args.args
    flush(timeout)
    _, failed, succeeded = exporter.get_finished_spans()
    provider.shutdown()
    assert failed.parent.span_id == succeeded.parent.span_id == parent.context.span_id
    assert (failed.status.description, failed.attributes["job.final"]) == ("Transient", False)
    assert succeeded.status.is_ok and CARD not in failed.to_json()


def test_a_job_and_its_retry_run_as_the_tenant_that_enqueued_it(use, script):
    use("Tenant")
    token = recipes.current_tenant.set("acme")
    tasks.scripted.enqueue()
    recipes.current_tenant.reset(token)
    tasks.scripted.enqueue()
    script[:] = [errors.Transient(), recipes.current_tenant.get, recipes.current_tenant.get]
    assert [result.return_value for result in run_jobs()] == ["acme", None]
