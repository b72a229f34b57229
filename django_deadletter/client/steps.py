"""Database work that happens exactly once, however often its handler runs."""

import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, overload

from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction

from ..core import values
from ..payloads import encoding
from . import calls
from .context import EffectRunner, StepCall
from .effects import J, T


@overload
def step(name: str, fn: Callable[[], J], *, aliases: Sequence[str] = ()) -> J: ...
@overload
def step(name: str, fn: Callable[[], T], *, aliases: Sequence[str] = ()) -> Any: ...
def step(name: str, fn: Callable[[], Any], *, aliases: Sequence[str] = ()) -> Any:
    """
    Call `fn()` in a transaction with the record of that, and return its result as JSON.

    Its writes and the jobs that it enqueues happen once for this job or its idempotency key. Later
    runs get the stored result. `aliases` are the names that it had before.
    """
    journal = calls.find_journal()
    return _run(journal, checked(journal, "step", name, fn, aliases, is_async=False))


@overload
async def astep(
    name: str, fn: Callable[[], Coroutine[Any, Any, J]], *, aliases: Sequence[str] = ()
) -> J: ...
@overload
async def astep(name: str, fn: Callable[[], J], *, aliases: Sequence[str] = ()) -> J: ...
@overload
async def astep(name: str, fn: Callable[[], T], *, aliases: Sequence[str] = ()) -> Any: ...
@calls.must_be_awaited
async def astep(name: str, fn: Callable[[], Any], *, aliases: Sequence[str] = ()) -> Any:
    """Do what `step` does, in an async handler. `fn` may use the ORM, or return an awaitable."""
    journal = calls.find_journal()
    call = checked(journal, "step", name, fn, aliases, is_async=True)
    return await sync_to_async(_run)(journal, call)


def checked(
    journal: EffectRunner | None,
    kind: str,
    name: str,
    fn: Callable[[], Any],
    aliases: Sequence[str],
    is_async: bool,
) -> StepCall:
    """Check the arguments of a step or a gather. The call's `fn` leaves no work undone."""

    def call() -> Any:
        result = fn()
        if is_async and isinstance(result, Awaitable):
            result = async_to_sync(_awaited)(result)
        if problem := calls.error_if_lazy(result, kind):
            raise journal.stop(problem) if journal else problem
        return result

    with calls.checking(journal):
        aliases = values.texts(aliases)
        for each in name, *aliases:
            calls.check_name(each, f"A {kind}'s")
        if not callable(fn):
            raise TypeError(f"{kind}() takes a function of no arguments, such as `lambda: ...`.")
    callers, handling = calls.callers(), sys.exception()
    return StepCall(name=name, fn=call, aliases=aliases, callers=callers, handling=handling)


def dump_result(result: Any) -> str:
    """Return a step's result as stored text, or raise an error that rolls the step back."""
    try:
        return encoding.dump(result, encoding.RESULT)
    except (TypeError, ValueError) as error:
        error.add_note("The step was rolled back, because its result cannot be stored.")
        raise


def _run(journal: EffectRunner | None, call: StepCall) -> Any:
    if journal:
        return journal.run_step(call)
    with transaction.atomic():
        return encoding.load(dump_result(call.fn()))


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result
