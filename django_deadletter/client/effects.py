"""Actions on the outside world that happen once, or else are known to be in doubt."""

import inspect
import logging
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from traceback import walk_stack
from types import CodeType
from typing import Any, NoReturn
from uuid import uuid4

from asgiref.sync import async_to_sync, sync_to_async

from ..core import values
from ..core.text import one_line
from ..errors import ResultMissing, Transient
from ..payloads import encoding
from . import context
from .context import EffectCall, EffectRunner, running_as

_LONGEST_NAME = 200
_NO_JOB = (
    "An effect was called in a thread or a process whose job cannot be known, so it did not run. "
    "Call it from the handler, or hand it to a ThreadPoolExecutor from there."
)
_TOO_LATE = (
    "An effect was called after its job had ended, so it did not run. "
    "A handler has to wait for the threads that run its effects."
)

logger = logging.getLogger("django_deadletter")


def effect(
    name: str,
    fn: Callable[[str], Any],
    *,
    repeat_within: float | timedelta | None = None,
    reconcile: Callable[[str], Any] | None = None,
    aliases: Sequence[str] = (),
) -> Any:
    """
    Call `fn(key)` once for this job or its idempotency key, and return its result as JSON.

    If an earlier call's outcome is unknown, `reconcile(key)` may confirm it by returning the
    result. Failing that, `fn` is called again only within `repeat_within` of the first call: the
    time for which the provider honours the key. `aliases` are the names that it had before.
    """
    journal = _find_journal()
    call = _checked(journal, name, fn, repeat_within, reconcile, aliases, is_async=False)
    return _run(journal, call)


async def aeffect(
    name: str,
    fn: Callable[[str], Any],
    *,
    repeat_within: float | timedelta | None = None,
    reconcile: Callable[[str], Any] | None = None,
    aliases: Sequence[str] = (),
) -> Any:
    """Do what `effect` does, in an async handler. `fn` and `reconcile` may return awaitables."""
    journal = _find_journal()
    call = _checked(journal, name, fn, repeat_within, reconcile, aliases, is_async=True)
    call = replace(call, fn=_awaiting(fn), reconcile=reconcile and _awaiting(reconcile))
    return await sync_to_async(_run)(journal, call)


class MissingResult:
    """Stands in for an effect's result that is not stored. Any use of it stops the job."""

    def __init__(self, name: str, why: str, journal: EffectRunner | None) -> None:
        self._about = name, why, journal

    def __repr__(self) -> str:
        return f"<the missing result of the effect {self._about[0]!r}>"

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # Libraries probe every object for such names.
            raise AttributeError(attribute)
        self._stop()

    def _stop(self, *args: object) -> NoReturn:
        name, why, journal = self._about
        error = ResultMissing(
            f"The effect {name!r} happened, but the handler uses its result, and none is stored "
            f"({why or 'it was erased'}). A person can supply it on the dead letter's page.",
            reason=f"effect {name!r} has no result",
        )
        raise journal.stop(error) if journal else error

    __bool__ = __str__ = __format__ = __int__ = __float__ = __index__ = __hash__ = _stop
    __getitem__ = __setitem__ = __iter__ = __len__ = __contains__ = __enter__ = __exit__ = _stop
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _stop
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _stop


def dump_result(result: Any) -> tuple[str, str]:
    """Return an effect's result as stored text and "", or else "" and why it is not kept."""
    if isinstance(result, MissingResult):
        return "", f"{encoding.NOT_KEPT}: it is the missing result of another effect"
    return encoding.dump_effect_result(result)


def _run(journal: EffectRunner | None, call: EffectCall) -> Any:
    if journal:
        return journal.run_effect(call)
    text, problem = dump_result(call.fn(str(uuid4())))
    return encoding.load(text) if text else MissingResult(call.name, problem, None)


def _find_journal() -> EffectRunner | None:
    """
    Return the journal of this thread's job, or None outside any job.

    Where the job cannot be known it raises, because a guess could give the effect the wrong key.
    """
    job, starter = context.job_here(), context.started_by.get()
    active = running_as.active.copy()
    if job and id(job) in active:
        return job._journal
    if not (job or starter or active or context.SLOTS_VARIABLE in os.environ):
        return None

    if job:
        logger.error("Job %s (%s): %s", job.id, one_line(job.task), _TOO_LATE)
        raise RuntimeError(_TOO_LATE)
    if starter and starter._journal and id(starter) in active:
        starter._journal.stop(RuntimeError(_NO_JOB))
        # A thread that is no daemon has an end, and so is taken to work for that job alone.
        if not threading.current_thread().daemon:
            raise RuntimeError(_NO_JOB)

    # Any running job may be waiting for this thread. Those that were not succeed on their retry.
    logger.error(_NO_JOB)
    if not hasattr(context.this_thread, "runs_jobs"):
        for run in active.values():
            if run.job._journal:
                run.job._journal.stop(Transient(_NO_JOB, reason="effect without a job"))
    raise RuntimeError(_NO_JOB)


def _checked(
    journal: EffectRunner | None,
    name: str,
    fn: Callable[[str], Any],
    repeat_within: float | timedelta | None,
    reconcile: Callable[[str], Any] | None,
    aliases: Sequence[str],
    is_async: bool,
) -> EffectCall:
    try:
        aliases = values.texts(aliases)
        for each in name, *aliases:
            if not isinstance(each, str) or not each or one_line(each, _LONGEST_NAME) != each:
                raise ValueError(
                    f"An effect's name is one line of 1 to {_LONGEST_NAME} characters."
                )
        if not callable(fn) or not (reconcile is None or callable(reconcile)):
            raise TypeError(
                "effect() takes a function of the key, such as `lambda key: send(...)`."
            )
        if not is_async and any(map(inspect.iscoroutinefunction, filter(None, (fn, reconcile)))):
            raise TypeError("Use `await aeffect(...)` with an async function.")
        seconds = None if repeat_within is None else values.seconds(repeat_within)
    except (TypeError, ValueError) as misuse:
        raise (journal.stop(misuse) if journal else misuse) from None
    return EffectCall(name, fn, seconds, reconcile, aliases, _callers(), sys.exception())


def _callers() -> list[tuple[str, CodeType]]:
    """Return the functions between this package's call of the handler and the call of `effect`."""
    callers: list[tuple[str, CodeType]] = []
    for frame, _line in walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("django_deadletter."):
            callers.append((module, frame.f_code))
        elif callers:
            break
    return callers


def _awaiting(fn: Callable[[str], Any]) -> Callable[[str], Any]:
    async def call(key: str) -> Any:
        result = fn(key)
        return await result if isinstance(result, Awaitable) else result

    # The coroutine runs on the handler's own event loop.
    return lambda key: async_to_sync(call)(key)
