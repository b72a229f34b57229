"""Arguments are checked at enqueue and again, after any upgrade, when their job runs."""

from datetime import date
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict

import pytest
from django.core.exceptions import ValidationError
from django.core.validators import MinValueValidator, validate_email

from django_deadletter import current_job, effect, task
from django_deadletter.core.compat import task as django_task
from django_deadletter.execution.dry_run import dry_run
from django_deadletter.models import DeadLetter, Job
from django_deadletter.testing import run_jobs
from tests.support import inline
from tests.testapp import tasks
from tests.testapp.models import Entry

if TYPE_CHECKING:
    from nowhere import Unimportable

pytestmark = pytest.mark.django_db

Address = Annotated[str, validate_email]
# Before Python 3.12 a union needs hashable members, which Django's validators are not.
MaybeAddress = Annotated[str, lambda value: validate_email(value)] | None


class Line(TypedDict):
    quantity: int


@task(secret_args=["pin"])
def hinted(
    count: Annotated[int, MinValueValidator(1)] = 1,
    *rest: str,
    to: MaybeAddress = None,
    cc: "list[Address]" = (),
    lines: list[Line] = (),
    day: date = None,  # noqa: RUF013
    price: float = 0,
    pin: Literal["right"] = "right",
    unclear: date | str = "",
    unknown: "Unimportable" = None,
    entry: Entry = None,
    raw: bytes = b"",
    **more: bool,
):
    return [count, day, price, raw]


@pytest.mark.parametrize(
    ("args", "kwargs", "kind", "words"),
    [
        (["7"], {}, TypeError, "'count': Expected `int`, got `str`"),
        ([True], {}, TypeError, "'count': Expected `int`, got `bool`"),
        ([0], {}, ValidationError, "'count': Ensure this value"),
        ([1, 2], {}, TypeError, "'rest': Expected `str`"),
        ([1], {"count": 1}, TypeError, "multiple values"),
        ([], {"to": "alex@@example.com"}, ValidationError, "'to': Enter a valid email"),
        ([], {"cc": ["a@example.com", "b"]}, ValidationError, "'cc': Enter a valid email"),
        ([], {"lines": [{"quantity": "2"}]}, TypeError, r"'lines'.*\$\[0\].quantity"),
        ([], {"day": "tomorrow"}, TypeError, "'day'"),
        ([], {"pin": "wrong-pin"}, TypeError, r"'pin': Invalid enum value '\[redacted\]'"),
        ([], {"extra": 1}, TypeError, "'extra': Expected `bool`"),
    ],
)
def test_arguments_that_do_not_fit_the_hints_never_get_in(args, kwargs, kind, words):
    with pytest.raises(kind, match=words):
        hinted.enqueue(*args, **kwargs)
    assert not Job.objects.exists()


def test_plain_hints_never_convert_and_those_that_cannot_be_checked_are_left_alone():
    hinted.enqueue(day="2026-01-02", price=3, raw=b"a b", unclear=1, unknown=2, entry=3, to=None)
    hinted.enqueue(day=None)
    first, second = run_jobs()
    assert repr(first.return_value) == repr([1, "2026-01-02", 3, "a b"])
    assert second.status == "SUCCESSFUL"


@task
def counted(number: int, ids: list[int]):
    pass


@pytest.mark.parametrize("wrong", [{"number": "1"}, {"number": True}, {"ids": ["1"]}])
def test_a_call_is_checked_although_one_with_the_same_names_has_passed(wrong):
    right = {"number": 1, "ids": [1]}
    counted.enqueue(**right)
    with pytest.raises(TypeError, match=f"Argument '{next(iter(wrong))}'"):
        counted.enqueue(**right | wrong)
    assert Job.objects.count() == 1


def with_connection(function):
    return wraps(function)(lambda **kwargs: function("injected", **kwargs))


@django_task
@with_connection
def injected(connection, value: int):
    return [connection, value]


def test_a_plain_task_is_checked_only_as_far_as_is_safe():
    with pytest.raises(TypeError, match=r"plain\(\): missing a required argument: 'b'"):
        tasks.plain.enqueue(1)
    injected.enqueue(value="not an int")
    assert run_jobs()[0].return_value == ["injected", "not an int"]


@task(secret_args=["pin"])
@with_connection
def injected_too(connection: dict, pin: int):
    return [connection, pin]


def test_a_decorator_may_inject_an_argument_but_secrets_then_need_their_names():
    with pytest.raises(TypeError, match="by keyword"):
        injected_too.enqueue(1234)
    injected_too.enqueue(pin=1234)
    assert run_jobs()[0].return_value == ["injected", 1234]


def test_stored_arguments_are_checked_again_when_they_run():
    hinted.enqueue()
    Job.objects.update(payload='{"args":[],"kwargs":{"to":"alex@@example.com"}}')
    run_jobs()
    assert DeadLetter.objects.get().category == "invalid_input"


def from_euros(arguments, version):
    assert version == 1
    return {"order": arguments["order"], "cents": arguments["euros"] * 100}


@task(version=2, upgrade=from_euros)
def refund(cents: int, /, order: int):
    return [order, cents]


def test_an_old_payload_is_upgraded_by_its_old_names_and_kept_as_it_was():
    refund.enqueue(500, order=1)
    old = '{"args":[2,7],"kwargs":{},"names":["order","euros"]}'
    Job.objects.filter(pk=refund.enqueue(0, 0).id).update(version=1, payload=old)
    assert [result.return_value for result in run_jobs()] == [[1, 500], [2, 700]]
    assert Job.objects.last().payload == old


def test_a_payload_newer_than_the_code_waits_for_the_deploy():
    refund.enqueue(1, 1)
    Job.objects.update(version=3)
    inline.run_once()
    job = Job.objects.get()
    assert (job.state, job.attempts, job.reason) == ("scheduled", 0, "payload_too_new")
    run_jobs()
    assert DeadLetter.objects.get().category == "unknown_task"


def test_overrides_can_name_an_alias(settings):
    settings.DEADLETTER = {"OVERRIDES": {tasks.echo.module_path: {"aliases": ["old.echo"]}}}
    Job.objects.filter(pk=tasks.echo.enqueue(5).id).update(task="old.echo")
    assert run_jobs()[0].return_value == 5


def looks(order_id, note):
    Entry.objects.create(label=f"{current_job().id} {order_id} {note!r}")
    tasks.echo.enqueue()
    return tasks.play()


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (None, None),
        (False, "precheck_failed"),
        (Entry.DoesNotExist(), "does_not_exist"),
        (lambda: effect("send", str), "RuntimeError"),
    ],
)
def test_a_dry_run_asks_the_precheck_and_keeps_nothing(settings, script, step, problem):
    settings.DEADLETTER = {"OVERRIDES": {tasks.keyed.module_path: {"precheck": looks}}}
    script += [step, "for the handler"]
    tasks.keyed.enqueue(7)
    before = Job.objects.values().get()

    failure = dry_run(Job.objects.get())

    assert (failure and failure.reason) == problem
    assert (Job.objects.values().get(), Entry.objects.count()) == (before, 0)
    assert script == ["for the handler"]


@pytest.mark.parametrize(
    ("change", "category"),
    [
        ({"task": "gone.task"}, "unknown_task"),
        ({"version": 3}, "unknown_task"),
        ({"payload": '{"args":[],"kwargs":{}}'}, "invalid_input"),
        ({"version": 1}, "unexpected"),
    ],
)
def test_a_dry_run_finds_what_would_stop_an_attempt(change, category):
    refund.enqueue(1, 1)
    Job.objects.update(**change)
    assert dry_run(Job.objects.get()).category == category
