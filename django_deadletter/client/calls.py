"""What the calls that a handler makes to its journal share: finding it, and checking them."""

import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import wraps
from traceback import walk_stack
from types import AsyncGeneratorType, CodeType, CoroutineType, GeneratorType
from typing import Any, TypeVar, cast

from asgiref.sync import markcoroutinefunction

from ..core.text import one_line
from ..errors import Transient
from . import context
from .context import EffectRunner, running_as

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])

LONGEST_NAME = 200
_NO_JOB = (
    "An effect was called in a thread or a process whose job cannot be known, so it did not run. "
    "Call it from the handler, or hand it to a ThreadPoolExecutor from there."
)
_TOO_LATE = (
    "An effect was called after its job had ended, so it did not run. "
    "A handler has to wait for the threads that run its effects."
)

logger = logging.getLogger("django_deadletter")


def find_journal() -> EffectRunner | None:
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


@contextmanager
def checking(journal: EffectRunner | None) -> Iterator[None]:
    """Make an error in a call's arguments fail the attempt, even if the handler catches it."""
    try:
        yield
    except (TypeError, ValueError) as misuse:
        raise (journal.stop(misuse) if journal else misuse) from None


def must_be_awaited(function: F) -> F:
    """Make a job fail if its handler calls this coroutine function and does not await it."""

    @wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        coroutine = function(*args, **kwargs)
        if (job := context.job_here()) and job._journal:
            name = args[0] if args else kwargs.get("event", kwargs.get("name"))
            job._journal.expect_await(coroutine, name)
        return coroutine

    if sys.version_info < (3, 12):  # Its `inspect` knows no mark, and reads only this flag.
        code = watched.__code__
        watched.__code__ = code.replace(co_flags=code.co_flags | inspect.CO_COROUTINE)
    return cast(F, markcoroutinefunction(watched))


def error_if_lazy(result: object, kind: str, name: str = "") -> TypeError | None:
    """Return the error for a function that has returned its work in place of doing it."""
    if isinstance(result, CoroutineType | GeneratorType):
        result.close()
    elif not isinstance(result, AsyncGeneratorType | map | filter):
        return None
    named = f"{kind} {name!r}" if name else kind
    return TypeError(
        f"The {named} returned a {type(result).__name__} whose work has not run. Make a list of a "
        f"lazy result, or use `await a{kind}(...)` for a coroutine."
    )


def check_name(name: object, whose: str) -> None:
    if not isinstance(name, str) or not name or one_line(name, LONGEST_NAME) != name:
        raise ValueError(f"{whose} name is one line of 1 to {LONGEST_NAME} characters.")


def stripped_name(name: object, whose: str) -> str:
    """Check a name that two places have to agree on, and drop the spaces around it."""
    text = name.strip() if isinstance(name, str) else ""
    check_name(text, whose)
    return text


def callers() -> list[tuple[str, CodeType]]:
    """Return the functions between this package's call of the handler and its call of ours."""
    found: list[tuple[str, CodeType]] = []
    for frame, _line in walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("django_deadletter."):
            found.append((module, frame.f_code))
        elif found:
            break
    return found
