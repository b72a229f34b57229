"""From a live exception to a `Failure`: plain text, scrubbed, and fit to store."""

import errno
import re
import traceback
from collections.abc import Iterator
from datetime import timedelta
from hashlib import sha256
from itertools import islice
from types import TracebackType
from typing import Any

from django.db import Error

from ..client import effects, steps, waits
from ..core import values
from ..core.conf import config
from ..core.records import Failure
from ..core.text import one_line, storable
from ..errors import Category, JobError
from ..payloads.redaction import Redactor
from ..policy.classification import cause_chain
from . import tracebacks
from .tracebacks import message_of

OUT_OF_MEMORY = "out_of_memory"

_MESSAGE_BYTES = 2000
_MOST_CAUSES = 10
_CATEGORIES = frozenset(Category.values)
# The modules of `aeffect` and its like, and those through which they call their function.
_ASYNC_CALLS = (effects.__name__, steps.__name__, waits.__name__)
_ASYNC_PLUMBING = ("asgiref.", "asyncio.", "concurrent.futures.")
# libpq's words for a result that does not fit. The server's own "out of memory" has no more.
_DRIVER_OUT_OF_MEMORY = re.compile(r".*(out of memory for query result|cannot allocate memory for)")


def describe(task: str, error: BaseException, known: JobError, redactor: Redactor) -> Failure:
    """Return the `Failure` for an exception, which has been classified as `known`."""
    limit = config().MAX_ERROR_BYTES
    frames = _without_our_frames(error.__traceback__)
    said, most = message_of(error), min(limit, _MESSAGE_BYTES)
    message = redactor.text(said, most)
    reason = known.reason or message_of(known) or type(error).__name__
    causes = (
        one_line(redactor.text(f"{type(cause).__qualname__}: {message_of(cause)}", 500), 500)
        for cause in islice(cause_chain(error), 1, _MOST_CAUSES + 1)
    )
    failure = _identify(task, error, known, frames)
    failure.reason = one_line(message) if reason == said else short_reason(reason, redactor)
    failure.message, failure.causes = storable(message, most), "\n".join(causes)
    failure.traceback = storable(tracebacks.scrubbed(error, frames, redactor, limit), limit)
    return failure


def describe_without_text(task: str, error: BaseException, known: JobError) -> Failure:
    """
    Return the `Failure` for an exception when memory has run out, with its places but no message.

    A message may repeat the job's secrets, and finding those means parsing its arguments again.
    """
    limit = config().MAX_ERROR_BYTES
    frames = _without_our_frames(error.__traceback__)
    failure = _identify(task, error, known, frames)
    if is_out_of_memory(error):
        failure.reason, failure.message = OUT_OF_MEMORY, "Its process ran out of memory."
    else:
        failure.message = "The error's text is left out, because memory ran out."
    causes = list(islice(cause_chain(error), 1, _MOST_CAUSES + 1))
    stacks = [(cause, cause.__traceback__) for cause in reversed(causes)] + [(error, frames)]
    text = "\n".join(tracebacks.without_message(*stack) for stack in stacks)
    failure.traceback = storable(Redactor().text(text, limit), limit)
    return failure


def _identify(
    task: str, error: BaseException, known: JobError, frames: TracebackType | None
) -> Failure:
    """Return the parts of a `Failure` that cannot hold a secret."""
    error_type = one_line(f"{type(error).__module__}.{type(error).__qualname__}")
    category = str(known.category if str(known.category) in _CATEGORIES else Category.UNEXPECTED)
    return Failure(
        category=category,
        reason=one_line(type(error).__name__),
        error_type=error_type,
        # The category is in it because one raise_for_status() raises both a 503 and a 401, and
        # those need different remedies.
        fingerprint=fingerprint(task, category, error_type, *dict.fromkeys(_places(frames))),
        code_version=config().CODE_VERSION,
        retry_after=_seconds(known.retry_after),
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error, or one of its causes, is an allocation that failed."""
    return any(
        isinstance(link, MemoryError)
        or (isinstance(link, OSError) and link.errno == errno.ENOMEM)
        or (isinstance(link, Error) and _DRIVER_OUT_OF_MEMORY.match(message_of(link)))
        for link in cause_chain(error)
    )


def describe_loss(task: str, error: JobError, stack: str = "") -> Failure:
    """Describe a failure seen from outside, such as a time-out. `stack` is where the job stood."""
    if stack:
        error.add_note(f"\n{stack}")
    return describe(task, error, error, Redactor())


def short_reason(reason: str, redactor: Redactor) -> str:
    return one_line(redactor.text(str(reason), 2000))


def _seconds(retry_after: Any) -> float | None:
    """Return a `retry_after` in seconds. It comes from a provider, so nonsense becomes None."""
    try:
        if isinstance(retry_after, timedelta):
            retry_after = retry_after.total_seconds()
        return values.seconds(max(float(retry_after), 0.0))
    except (TypeError, ValueError, OverflowError):
        return None


def _without_our_frames(frames: TracebackType | None) -> TracebackType | None:
    """Return the traceback from the first frame of the project's own code."""
    plumbing = ("django_deadletter.", "django.tasks.", "django_tasks.", "contextlib")
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(plumbing):
        frames = frames.tb_next
    return frames


def _places(frames: TracebackType | None) -> Iterator[str]:
    """
    Name the functions on a stack that are outside this package.

    Line numbers and our own frames are left out, so that neither a deploy nor an upgrade splits
    a failure group.
    """
    is_in_aeffect = False
    for frame, _ in traceback.walk_tb(frames):
        module = str(frame.f_globals.get("__name__"))
        is_plumbing = is_in_aeffect and module.startswith(_ASYNC_PLUMBING)
        is_in_aeffect = is_plumbing or module in _ASYNC_CALLS
        if not (is_plumbing or module.startswith("django_deadletter.")):
            yield f"{module}.{frame.f_code.co_qualname}"


def fingerprint(*parts: str) -> str:
    return sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]
