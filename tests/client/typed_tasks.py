"""
Tasks as a type checker should see them. `make lint` checks this file, and nothing runs it.

Each `type: ignore` marks a mistake that has to be found, because mypy reports one that is unused.
"""

from datetime import timedelta
from decimal import Decimal
from typing import Any, assert_type

from django.tasks import TaskContext

from django_deadletter import aeffect, agather, astep, effect, errors, gather, step, task


def charge(key: str) -> dict[str, str]:
    return {"id": key}


async def fetch(key: str = "") -> list[int]:
    return [len(key)]


@task
def bare(order: int) -> str:
    return str(order)


@task
async def bare_async(order: int) -> str:
    return str(order)


@task(
    max_attempts={errors.Category.TRANSIENT: 3},
    backoff=[1, timedelta(minutes=1)],
    retry_on=[OSError, "socket.timeout"],
    idempotency_key=lambda amount: str(amount),
    secret_args=["amount"],
    rate_limit=(5, 30),
    schedule={"cron": "0 3 * * *", "overlap": True},
    queue_name="mail",
)
def with_options(amount: Decimal) -> Decimal:
    assert_type(effect("charge", charge, repeat_within=timedelta(hours=23)), dict[str, str])
    assert_type(effect("count", lambda key: len(key), undo=bare), int)
    assert_type(step("count", lambda: len("abc")), int)
    # The journal gives a Decimal back as text.
    assert_type(effect("amount", lambda key: amount), Any)
    assert_type(step("amounts", lambda: [amount]), Any)
    assert_type(gather("all", lambda: bare.enqueue(1)).succeeded, int)
    return amount


@task(timeout=30)
async def with_options_async(order: int) -> int:
    assert_type(await aeffect("fetch", fetch), list[int])
    assert_type(await aeffect("fetch again", lambda key: fetch(key)), list[int])
    assert_type(await aeffect("charge", charge), dict[str, str])
    assert_type(await astep("fetch", fetch), list[int])
    assert_type(await astep("count", lambda: order), int)
    assert_type((await agather("all", lambda: bare.aenqueue(1))).failed, int)
    return order


@task(takes_context=True)
def with_context(context: "TaskContext[Any, Any]", order: int) -> int:
    return context.attempt + order


@task(takes_context=True)
async def with_context_async(context: "TaskContext[Any, Any]", order: int) -> int:
    return context.attempt + order


@task
def returns_anything(order: int) -> Any:
    return order


def results() -> None:
    assert_type(bare.enqueue(1).return_value, str)
    assert_type(bare_async.enqueue(order=1).return_value, str)
    assert_type(with_options.enqueue(Decimal(1)).return_value, Decimal)
    assert_type(with_options_async.using(priority=1).enqueue(1).return_value, int)
    assert_type(with_context.enqueue(1).return_value, int)
    assert_type(with_context_async.enqueue(1).return_value, int)
    assert_type(task(fetch, timeout=1).enqueue("a").return_value, list[int])


def mistakes() -> None:
    task(max_atempts=3)  # type: ignore[call-overload]
    task(charge, max_atempts=3)  # type: ignore[call-overload]
    task(timeout="30")  # type: ignore[call-overload]
    task(secret_args="card")  # type: ignore[call-overload]
    bare.enqueue("1")  # type: ignore[arg-type]
    bare_async.enqueue()  # type: ignore[call-arg]
    with_options.enqueue(19.99)  # type: ignore[arg-type]
    with_context.enqueue(ordre=1)  # type: ignore[call-arg]
    returns_anything.enqueue("1")  # type: ignore[arg-type]
    effect("charge", charge, repeat_witin=1)  # type: ignore[call-overload]
    effect("charge", lambda: 1)  # type: ignore[arg-type, misc]
    step("charge", charge)  # type: ignore[arg-type]
    gather("all", charge)  # type: ignore[arg-type]
