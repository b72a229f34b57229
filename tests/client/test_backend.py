"""The backend as Django's tasks API sees it: enqueueing, results, signals and middleware."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from django_deadletter import current_job, enqueue_many, errors, task
from django_deadletter.core.compat import BaseTaskBackend, Task, TaskResultDoesNotExist, signals
from django_deadletter.models import Job
from django_deadletter.payloads import encoding
from django_deadletter.payloads.arguments import Arguments
from django_deadletter.payloads.redaction import MASK
from tests.support import inline
from tests.testapp import tasks

pytestmark = pytest.mark.django_db


def finished(result):
    inline.drain()
    result.refresh()
    return result


def test_a_job_runs_and_keeps_its_return_value():
    result = tasks.echo.enqueue({"a": [1, 2.5, None]})
    assert (result.status, result.attempts) == ("READY", 0)
    assert Job.objects.get(pk=result.id).state == "queued"

    finished(result)

    assert result.return_value == {"a": [1, 2.5, None]}
    assert (result.attempts, result.errors) == (1, [])
    assert result.enqueued_at <= result.started_at <= result.finished_at
    assert abs(timezone.now() - result.finished_at) < timedelta(minutes=1)


def test_our_decorator_makes_a_real_task_and_a_plain_one_works_too():
    assert isinstance(tasks.echo, Task)
    assert finished(tasks.plain.enqueue(1, b=2)).return_value == 3


@pytest.mark.parametrize("declared", [tasks.wrapped_later, tasks.Holder.in_a_class])
def test_a_task_is_found_wherever_django_lets_it_be_declared(declared):
    assert finished(declared.enqueue(5)).return_value == 5


def test_the_async_api_and_async_handlers_work():
    result = async_to_sync(tasks.asynchronous.aenqueue)("x")
    inline.drain()
    fetched = async_to_sync(tasks.asynchronous.aget_result)(result.id)
    assert fetched.return_value == ["x", result.id]


def test_a_handler_can_take_djangos_context():
    result = finished(tasks.with_context.enqueue("x"))
    assert result.return_value == [1, result.id, "RUNNING", "x"]


def test_jobs_are_claimed_by_priority_then_age_across_queues():
    low = tasks.echo.using(priority=-5).enqueue()
    first = tasks.echo.using(queue_name="mail").enqueue()
    second = tasks.echo.enqueue()
    high = tasks.echo.using(priority=5, queue_name="mail").enqueue()

    order = [str(inline.claim()[0].id) for _ in range(4)]

    assert order == [high.id, first.id, second.id, low.id]
    fetched = tasks.echo.get_result(high.id).task
    assert (fetched.priority, fetched.queue_name, fetched.run_after) == (5, "mail", None)


def test_run_after_delays_a_job_only_if_it_is_in_the_future():
    later = timezone.now().replace(microsecond=0) + timedelta(hours=1)
    waiting = tasks.echo.using(run_after=later).enqueue()
    tasks.echo.using(run_after=datetime.max.replace(tzinfo=UTC)).enqueue()
    overdue = tasks.echo.using(run_after=later - timedelta(hours=2)).enqueue()

    assert [str(outcome.id) for outcome in inline.run_once()] == [overdue.id]
    assert Job.objects.get(pk=waiting.id).state == "scheduled"
    assert tasks.echo.get_result(waiting.id).task.run_after == later


@pytest.mark.parametrize("result_id", ["0", "abc", "", None, "9" * 30])
def test_an_unknown_id_has_no_result(result_id):
    with pytest.raises(TaskResultDoesNotExist):
        tasks.echo.get_result(result_id)


def test_the_three_signals_are_sent_and_a_retry_is_not_a_finish(script):
    seen = []

    def receiver(signal, task_result, **kwargs):
        seen.append((names[signal], task_result.status, task_result.attempts))

    names = {
        signals.task_enqueued: "enqueued",
        signals.task_started: "started",
        signals.task_finished: "finished",
    }
    for signal in names:
        signal.connect(receiver)
    script += [errors.Transient(), "done"]
    try:
        finished(tasks.scripted.enqueue())
    finally:
        for signal in names:
            signal.disconnect(receiver)

    assert seen == [
        ("enqueued", "READY", 0),
        ("started", "RUNNING", 1),
        ("started", "RUNNING", 2),
        ("finished", "SUCCESSFUL", 2),
    ]


def test_a_job_in_a_transaction_that_rolls_back_does_not_exist():
    with pytest.raises(KeyError), transaction.atomic():
        tasks.echo.enqueue()
        raise KeyError
    assert not Job.objects.exists()


def test_enqueue_many_returns_ids_in_order_across_chunks():
    ids = enqueue_many(tasks.echo, ({"value": n} for n in range(5003)))
    stored = dict(Job.objects.values_list("pk", "payload"))
    assert [Arguments.load(stored[int(id)]).kwargs["value"] for id in ids] == [*range(5003)]
    assert enqueue_many(tasks.echo, []) == []


def test_enqueue_many_writes_nothing_if_one_item_is_bad():
    with pytest.raises(TypeError, match=r"(?s)'value'.*item 1"):
        enqueue_many(tasks.echo, [{"value": 1}, {"value": {1}}])
    with pytest.raises(TypeError, match="Item 0 is not a dictionary"):
        enqueue_many(tasks.echo, [(1,)])
    assert not Job.objects.exists()


@pytest.mark.parametrize("backend", ["immediate.ImmediateBackend", "dummy.DummyBackend"])
def test_tasks_work_under_djangos_own_backends(settings, monkeypatch, backend):
    monkeypatch.setattr(tasks.echo.func, "__dict__", {})
    package = BaseTaskBackend.__module__.removesuffix(".base")
    settings.TASKS = {"default": {"BACKEND": f"{package}.{backend}"}}
    declared = task(max_attempts=2, priority=1)(tasks.echo.func)

    assert declared.enqueue(1).args == [1]
    assert len(enqueue_many(declared, [{"value": 1}, {"value": 2}])) == 2
    assert not Job.objects.exists()


def test_outside_a_job_current_job_is_a_stand_in():
    job = current_job()
    job.save_checkpoint(3)
    assert (job.id, job.attempt, job.checkpoint) == (None, 1, 3)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: {1}, TypeError, "Unsupported type: <class 'set'>"),
        (uuid4, TypeError, r"Unsupported type: <class 'uuid.UUID'>. Pass str\(value\)"),
        (Job, TypeError, "Pass its primary key"),
        (timezone.now, TypeError, "Pass value.isoformat"),
        (lambda: {"a": [date.min]}, TypeError, r"\['a'\]\[0\]: Unsupported type"),
        (Decimal, TypeError, "Unsupported type"),
        (lambda: b"\xff", ValueError, "Unsupported value: <class 'bytes'>"),
        (lambda: {1: "a"}, TypeError, "key of <class 'int'>"),
        (lambda: nested(101), ValueError, "more than 100 levels"),
        (circular, ValueError, "more than 100 levels"),
        (lambda: "x" * 2**24, ValueError, "16 MiB"),
        (lambda: 10**5000, ValueError, "digits"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name(make, kind, words):
    for call in (lambda: tasks.echo.enqueue(make()), lambda: tasks.echo.enqueue(value=make())):
        with pytest.raises(kind, match=f"^Argument 'value'.*{words}"):
            call()
    assert not Job.objects.exists()


@pytest.mark.parametrize(
    "value", ["a\0b", "\ud800", {"\0": "%s %(x)s"}, 2**80, 1e400, nested(100), "é" * 20_000]
)
def test_awkward_values_arrive_and_return_intact(value):
    assert finished(tasks.echo.enqueue(value)).return_value == value


def test_nan_tuples_and_bytes_arrive_as_with_djangos_backends():
    nan, text = finished(tasks.echo.enqueue((math.nan, b"x"))).return_value
    assert math.isnan(nan)
    assert text == "x"


@dataclass(init=False)
class Cents(int):
    currency: str = "EUR"


def test_a_subclass_of_a_number_arrives_as_that_number():
    assert finished(tasks.echo.enqueue(Cents(1999))).return_value == 1999


@pytest.mark.parametrize(
    "value", [1e16, 1e-7, 5e-324, -0.0, 0.1 + 0.2, -(2**63) - 1, 2**64, "\x7f\x1f", "null", -1e400]
)
def test_json_is_ascii_and_comes_back_the_same(value):
    for whole in [value], [value, None], [value, "é"]:
        text = encoding.to_json(whole)
        assert (text.isascii(), repr(encoding.from_json(text))) == (True, repr(whole))


def test_enqueue_many_tells_a_receiver_or_a_debug_log_of_each_job(caplog):
    with caplog.at_level("DEBUG", signals.logger.name):
        ids = enqueue_many(tasks.echo, [{}] * 2)
    assert [record.args[0] for record in caplog.records] == ids

    def receiver(task_result, **kwargs):
        heard.append(task_result.id)

    heard = []
    signals.task_enqueued.connect(receiver)
    try:
        assert enqueue_many(tasks.echo, [{}] * 2) == heard
    finally:
        signals.task_enqueued.disconnect(receiver)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(
    args=st.lists(json_values, max_size=4),
    kwargs=st.dictionaries(st.text(min_size=5), json_values, max_size=3),
    secret=st.sets(st.sampled_from(["a", "b", "rest"])),
)
def test_any_json_arguments_survive_the_round_trip(args, kwargs, secret):
    payload, secrets = Arguments.of_call(args, kwargs, ["a", "b", "*rest"]).dump(secret)
    loaded = Arguments.load(payload, secrets)
    assert payload.isascii()
    assert repr((loaded.args, loaded.kwargs)) == repr((args, kwargs))
    assert all(Arguments.load(payload).by_name().get(n, MASK) in (MASK, [MASK]) for n in secret)


def test_a_result_that_cannot_be_stored_is_still_a_success(script):
    script.append(object())
    result = finished(tasks.scripted.enqueue())
    job = Job.objects.get()
    assert (job.state, job.attempts, result.status) == ("succeeded", 1, "SUCCESSFUL")
    assert "result not kept" in job.reason
    assert "<class 'object'>" in job.reason


class Tenant:
    seen = []

    def capture(self, task):
        return {"tenant": f"for {task.name}"}

    @contextmanager
    def wrap(self, job):
        try:
            yield
        except Exception as error:  # Swallowed, which must not make it a success.
            self.seen.append((job.metadata, error))


def test_middleware_carries_metadata_and_sees_the_live_exception(settings, script):
    settings.DEADLETTER = {"MIDDLEWARE": ["tests.client.test_backend.Tenant"]}
    error = KeyError("live")
    script.append(error)

    assert finished(tasks.scripted.enqueue()).status == "FAILED"
    assert Tenant.seen == [({"tenant": "for scripted"}, error)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_attemps": 3}, "did you mean 'max_attempts'"),
        ({"max_attempts": 0}, "1 or more"),
        ({"max_attempts": {"transent": 2}}, "did you mean 'transient'"),
        ({"timeout": "5"}, "timeout: expected seconds"),
        ({"timeout": 0}, "above zero"),
        ({"backoff": []}, "backoff: expected seconds"),
        ({"retry_on": [3]}, "exception classes"),
        ({"side_effects": "charges"}, "list of strings"),
        ({"idempotency_key": "{valeu}"}, "did you mean 'value'"),
        ({"secret_args": ["valeu"]}, "secret_args: unknown argument"),
        ({"aliases": ["old_name"]}, "full dotted name"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_declared(options, words):
    with pytest.raises(TypeError, match=words):
        task(**options)(tasks.undecorated)
