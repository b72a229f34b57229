"""Waiting in a handler: for a time, for an event or for other jobs. A wait frees the job's slot."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from asgiref.sync import sync_to_async

from ..core import values
from ..core.compat import TaskResult
from ..errors import UnknownTask
from ..models.base import as_aware
from ..payloads import encoding, encryption
from ..payloads.arguments import Arguments
from ..policy import keys
from ..store import events, members
from . import calls, context, results, steps
from .context import EffectRunner, GatherCall, WaitCall

# A duration, in seconds or as a `timedelta`, or the time at which it ends.
Until = float | timedelta | datetime

_NO_JOB = (
    "Only a job of a DeadLetterBackend can wait, and this code is not running as one. It was "
    "called directly, or by another backend such as Django's immediate one. In a test, enqueue the "
    "task and call django_deadletter.testing.run_jobs()."
)


@dataclass(frozen=True)
class Gathered:
    """How a gather's members had ended when its handler went on."""

    succeeded: int
    skipped: int
    failed: int
    _entry: int = field(repr=False, compare=False)
    _journal: EffectRunner = field(repr=False, compare=False)

    def results(self) -> "Iterator[TaskResult[Any, Any]]":
        """Yield each member's result as it is now, in the order in which they were enqueued."""
        for job in members.in_order(self._entry):
            if encryption.is_encrypted(job.result):
                with suppress(UnknownTask):  # The result says that its key is missing.
                    self._journal.learn_secrets(encoding.load(job.result))
            yield results.of_job(job)


def sleep(name: str, duration_or_time: Until) -> None:
    """End this attempt, and run the handler again from its top when the time has come."""
    journal = _journal()
    journal.wait(_wait_call(journal, name, duration_or_time))


@calls.must_be_awaited
async def asleep(name: str, duration_or_time: Until) -> None:
    """Do what `sleep` does, in an async handler."""
    journal = _journal()
    await sync_to_async(journal.wait)(_wait_call(journal, name, duration_or_time))


def wait_for(event: str, *, timeout: Until, name: str | None = None) -> Any:
    """
    Return an event's value. Until it has been sent, end this attempt and wait for it.

    It raises `WaitExpired` after `timeout`. With a `name`, a handler can wait for one event twice.
    """
    journal = _journal()
    return journal.wait(_event_call(journal, event, timeout, name))


@calls.must_be_awaited
async def await_for(event: str, *, timeout: Until, name: str | None = None) -> Any:
    """Do what `wait_for` does, in an async handler."""
    journal = _journal()
    return await sync_to_async(journal.wait)(_event_call(journal, event, timeout, name))


def gather(
    name: str,
    fn: Callable[[], Any],
    *,
    timeout: Until | None = None,
    accept_dead: bool = False,
    aliases: Sequence[str] = (),
) -> Gathered:
    """
    Call `fn()` once, as a step, and wait until every job that it has enqueued has ended.

    A member with an open dead letter has not ended, unless `accept_dead`.
    """
    journal = _journal()
    made = steps.checked(journal, "gather", name, fn, aliases, is_async=False)
    return _gather(journal, made, timeout, accept_dead)


@calls.must_be_awaited
async def agather(
    name: str,
    fn: Callable[[], Any],
    *,
    timeout: Until | None = None,
    accept_dead: bool = False,
    aliases: Sequence[str] = (),
) -> Gathered:
    """Do what `gather` does, in an async handler. `fn` may use the ORM, or return an awaitable."""
    journal = _journal()
    made = steps.checked(journal, "gather", name, fn, aliases, is_async=True)
    return await sync_to_async(_gather)(journal, made, timeout, accept_dead)


def send_event(event: str, value: Any = None) -> bool:
    """
    Record in the caller's transaction that an event has happened, and wake the jobs that wait.

    An event happens once. Return False if it has already, and its first value then stays.
    """
    event = _event_name(event)
    text = encoding.dump(value, "The event's value")
    job = context.job_here()
    protector = job._journal if job and job._journal and job.id else Arguments([], {})
    return events.send(keys.digest(event), protector.protect(text))


@calls.must_be_awaited
async def asend_event(event: str, value: Any = None) -> bool:
    """Do what `send_event` does, in async code."""
    return await sync_to_async(send_event)(event, value)


def _journal() -> EffectRunner:
    if journal := calls.find_journal():
        return journal
    raise RuntimeError(_NO_JOB)


def _gather(
    journal: EffectRunner, made: context.StepCall, timeout: Until | None, accept_dead: bool
) -> Gathered:
    with calls.checking(journal):
        seconds, at = (None, None) if timeout is None else _deadline(timeout)
        call = GatherCall(
            **vars(made), seconds=seconds, at=at, accept_dead=values.flag(accept_dead)
        )
    entry, counts = journal.gather(call)
    return Gathered(**counts, _entry=entry, _journal=journal)


def _event_call(journal: EffectRunner, event: str, timeout: Until, name: str | None) -> WaitCall:
    with calls.checking(journal):
        event = _event_name(event)
    return _wait_call(journal, event if name is None else name, timeout, event)


def _event_name(event: str) -> str:
    return calls.stripped_name(event, "An event's")


def _wait_call(
    journal: EffectRunner, name: str, until: Until, event: str | None = None
) -> WaitCall:
    with calls.checking(journal):
        calls.check_name(name, "A wait's")
        seconds, at = _deadline(until)
    return WaitCall(name=name, seconds=seconds, at=at, event=event, handling=sys.exception())


def _deadline(until: Until) -> tuple[float | None, float | None]:
    """Return a duration in seconds and None, or None and a time in seconds since the epoch."""
    if isinstance(until, datetime):
        return None, min(max(as_aware(until).timestamp(), 0.0), time.time() + values.LONGEST)
    seconds = until.total_seconds() if isinstance(until, timedelta) else until
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds != seconds:
        raise TypeError(f"A wait needs seconds, a timedelta or a datetime, not {until!r}.")
    # What is left of a time that has passed is negative.
    return values.seconds(max(seconds, 0)), None
