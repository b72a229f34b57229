"""Actions on the outside world that happen once, or else are known to be in doubt."""

import inspect
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any
from uuid import uuid4

from asgiref.sync import async_to_sync, sync_to_async

from . import context, payloads, values
from .text import one_line

_LONGEST_NAME = 200


def effect(
    name: str,
    fn: Callable[[str], Any],
    *,
    repeat_within: float | timedelta | None = None,
    reconcile: Callable[[str], Any] | None = None,
) -> Any:
    """
    Call `fn(key)` once for this job or its idempotency key, and return its result as JSON.

    If an earlier call's outcome is unknown, `reconcile(key)` may confirm it by returning the
    result. Failing that, `fn` is called again only within `repeat_within` of the first call: the
    time for which the provider honours the key.
    """
    if not isinstance(name, str) or not name or one_line(name, _LONGEST_NAME) != name:
        raise ValueError(f"An effect's name is one line of 1 to {_LONGEST_NAME} characters.")
    if not callable(fn):
        raise TypeError("effect() takes a function of the key, such as `lambda key: send(...)`.")
    if any(map(inspect.iscoroutinefunction, (fn, reconcile))):
        raise TypeError("Use `await aeffect(...)` with an async function.")
    seconds = None if repeat_within is None else values.seconds(repeat_within)
    if (job := context.running.get()) and job._effect:
        return job._effect(name, fn, seconds, reconcile)
    return payloads.load(payloads.dump_effect_result(fn(str(uuid4())))[0])


async def aeffect(
    name: str,
    fn: Callable[[str], Any],
    *,
    repeat_within: float | timedelta | None = None,
    reconcile: Callable[[str], Any] | None = None,
) -> Any:
    """`effect` for async handlers. `fn` and `reconcile` may return awaitables."""
    return await sync_to_async(effect)(
        name,
        _awaiting(fn),
        repeat_within=repeat_within,
        reconcile=reconcile and _awaiting(reconcile),
    )


def _awaiting(fn: Callable[[str], Any]) -> Callable[[str], Any]:
    async def call(key: str) -> Any:
        result = fn(key)
        return await result if isinstance(result, Awaitable) else result

    # It runs back on the handler's own event loop.
    return lambda key: async_to_sync(call)(key)
