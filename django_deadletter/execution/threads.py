"""Carrying a job into the threads that its handler uses, which Python does not do by itself."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import MethodType
from typing import Any

from ..client.context import running, started_by
from .traffic import watched

_Values = dict[ContextVar[Any], Any]


@cache
def carry_jobs() -> None:
    """Wrap the ways in which work reaches another thread in this process, once."""
    submit: Any = ThreadPoolExecutor.submit
    add_callback, start = Future.add_done_callback, threading.Thread.start

    @wraps(submit)
    def submit_for_job(pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, _for_this_job(fn), *args, **kwargs)

    @wraps(add_callback)
    def add_callback_for_job(future: Any, fn: Any) -> None:
        add_callback(future, _for_this_job(fn))

    @wraps(start)
    def start_for_job(thread: Any) -> None:
        if job := running.get() or started_by.get():
            values: _Values = {started_by: job, watched: watched.get()}
            run = thread.run
            # It has to stay a method, because Sentry's wrapper passes the thread to it.
            thread.run = MethodType(lambda self: _call_with(values, run), thread)
        start(thread)

    ThreadPoolExecutor.submit = submit_for_job  # type: ignore[method-assign]
    Future.add_done_callback = add_callback_for_job  # type: ignore[method-assign, assignment]
    threading.Thread.start = start_for_job  # type: ignore[method-assign, assignment]


def _for_this_job(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Bind a function to the current job, because a pool's thread may serve many jobs."""
    values: _Values = {variable: variable.get() for variable in (running, started_by, watched)}
    return partial(_call_with, values, fn)


def _call_with(values: _Values, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tokens = [variable.set(value) for variable, value in values.items()]
    try:
        return fn(*args, **kwargs)
    finally:
        for token in tokens:
            token.var.reset(token)
