"""Async calls that a handler does not await, and sync calls in an async handler."""

import asyncio
import inspect
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction

from django_deadletter import (
    aeffect,
    agather,
    asend_event,
    asleep,
    astep,
    await_for,
    effect,
    errors,
    gather,
    sleep,
    step,
    wait_for,
)
from django_deadletter.models import Attempt, Event
from django_deadletter.testing import run_jobs
from tests.support.flows import DAY, journal, state_of

CALLS = {
    "await_for": lambda: await_for(event="paid", timeout=DAY),
    "asleep": lambda: asleep("paid", DAY),
    "agather": lambda: agather("paid", list),
    "astep": lambda: astep("paid", list),
    "aeffect": lambda: aeffect("paid", str),
    "asend_event": lambda: asend_event("paid"),
}
SYNC_CALLS = {
    "await_for": lambda: wait_for("paid", timeout=DAY),
    "asleep": lambda: sleep("paid", DAY),
    "agather": lambda: gather("paid", list),
    "astep": lambda: step("paid", list),
    "aeffect": lambda: effect("paid", str),
}


def failure_of(task):
    result = task.enqueue()
    run_jobs()
    assert state_of(result) == "dead"
    return Attempt.objects.get().message


@pytest.mark.parametrize("name", CALLS)
def test_nothing_begins_after_a_call_without_await(flow, name):
    @flow
    async def in_async(n):
        CALLS[name]()
        with suppress(Exception):
            await aeffect("ship", str)

    assert f"{name}('paid') was never awaited" in failure_of(in_async)
    assert journal() == []


@pytest.mark.parametrize("name", ["await_for", "asleep", "agather"])
def test_no_work_begins_past_a_wait_that_is_only_kept_in_a_variable(flow, name):
    @flow
    async def in_async(n):
        payment = CALLS[name]()
        await aeffect("ship", lambda key: str(payment))

    assert f"{name}('paid') was never awaited" in failure_of(in_async)
    assert journal() == []


def test_waits_may_be_called_first_and_then_be_awaited_in_turn_or_run_as_tasks(flow):
    @flow
    async def in_async(n):
        for call in [asleep("a", 60), agather("b", list), asleep("c", 60), agather("d", list)]:
            await call
        as_task = asyncio.create_task(asleep("e", 0))
        await aeffect("ship", str)
        await as_task

    result = in_async.enqueue()
    run_jobs()
    assert state_of(result) == "succeeded"


@pytest.mark.parametrize("is_kept", [False, True])
def test_an_async_call_in_a_sync_handler_names_the_call_to_use(flow, is_kept):
    @flow
    def parent(n):
        kept = [await_for("paid", timeout=DAY)] * is_kept
        effect("ship", lambda key: len(kept))

    assert "call wait_for(...)" in failure_of(parent)
    assert journal() == []


@pytest.mark.parametrize("ending", ["drops", "keeps", "returns", "skips", "subscripts"])
def test_a_call_without_await_fails_the_job_at_the_handlers_end(flow, ending):
    kept = []

    @flow
    async def in_async(n):
        if ending == "returns":
            return aeffect("charge", str)
        if ending == "subscripts":
            return aeffect("charge", str)["id"]
        kept.append(aeffect("charge", str))
        if ending != "keeps":
            kept.clear()
        if ending == "skips":
            raise errors.Skip
        return None

    assert "aeffect('charge') was never awaited" in failure_of(in_async)


def test_a_task_that_the_handler_leaves_behind_fails_the_job(flow):
    @flow
    async def in_async(n):
        asyncio.gather(aeffect("charge", str))

    assert "aeffect('charge') was never awaited" in failure_of(in_async)


def test_a_step_that_forgets_an_await_is_rolled_back(flow):
    @flow
    async def in_async(n):
        async def announce():
            await asend_event("first")
            asend_event("second")

        await astep("announce", announce)

    assert "asend_event('second')" in failure_of(in_async)
    assert (journal(), Event.objects.count()) == ([("step", "announce", "not_performed")], 0)


def test_calls_may_be_awaited_later_or_together_or_be_cancelled(flow):
    @flow
    async def in_async(n):
        later = aeffect("later", str)
        await asyncio.gather(aeffect("a", str), aeffect("b", str))
        started = asyncio.create_task(astep("task", list))
        async with asyncio.TaskGroup() as group:
            group.create_task(aeffect("group", str))
        with suppress(TimeoutError):
            await asyncio.wait_for(aeffect("too slow", str), 0)
        asyncio.create_task(aeffect("cancelled", str)).cancel()
        aeffect("closed", str).close()
        await started
        await asleep("nap", 60)
        await later
        asyncio.create_task(aeffect("cancelled last", str)).cancel()

    result = in_async.enqueue()
    run_jobs()
    assert state_of(result) == "succeeded"
    assert {name for _, name, _ in journal()} == {"a", "b", "task", "group", "nap", "later"}


def test_an_error_between_a_call_and_its_await_keeps_its_category(flow):
    def fail():
        raise errors.NotFound("no such order")

    @flow
    async def in_async(n):
        await asyncio.gather(aeffect("a", str), fail())

    assert failure_of(in_async) == "no such order"


def test_the_async_calls_are_coroutine_functions(flow):
    for function in aeffect, astep, asleep, await_for, agather, asend_event:
        assert inspect.iscoroutinefunction(function) and iscoroutinefunction(function)

    @flow
    def parent(n):
        return async_to_sync(aeffect)("a", lambda key: 7)

    parent.enqueue()
    assert run_jobs()[0].return_value == 7


@pytest.mark.parametrize("name", SYNC_CALLS)
def test_a_sync_call_in_an_async_handler_fails_the_job_even_if_it_is_caught(flow, name):
    @flow
    async def in_async(n):
        with suppress(Exception):
            SYNC_CALLS[name]()
        await aeffect("ship", str)

    assert f"await {name}(...)" in failure_of(in_async)
    assert journal() == []
