"""From a live exception to a `Failure`: plain text, scrubbed, and fit to store."""

import traceback
from collections.abc import Iterable
from datetime import timedelta
from hashlib import sha256
from itertools import islice
from operator import attrgetter
from types import TracebackType
from typing import Any

from .. import values
from ..conf import config
from ..errors import Category, JobError
from ..policy.classification import cause_chain
from ..records import Failure
from ..redaction import Redactor
from ..text import one_line, storable

_MESSAGE_BYTES = 2000
_MOST_CAUSES = 10
_CATEGORIES = frozenset(Category.values)

_PLACE = attrgetter("filename", "name", "lineno", "end_lineno", "colno", "end_colno")
_MOST_FORMATTED = 1000
_formatted: dict[tuple[Any, ...], str] = {}


def describe(task: str, error: BaseException, known: JobError, redactor: Redactor) -> Failure:
    """`known` is what `error` was classified as."""

    def scrubbed(text: str, limit: int) -> str:
        return storable(redactor.text(text, limit), limit)

    limit = config().MAX_ERROR_BYTES
    frames = _without_our_frames(error.__traceback__)
    error_type = one_line(f"{type(error).__module__}.{type(error).__qualname__}")
    message = scrubbed(_message(error), min(limit, _MESSAGE_BYTES))
    category = str(known.category if str(known.category) in _CATEGORIES else Category.UNEXPECTED)
    reason = known.reason or _message(known) or type(error).__name__
    causes = (
        one_line(scrubbed(f"{type(cause).__qualname__}: {_message(cause)}", 500), 500)
        for cause in islice(cause_chain(error), 1, _MOST_CAUSES + 1)
    )
    return Failure(
        category=category,
        reason=short_reason(reason, redactor),
        error_type=error_type,
        # The category is in it because one raise_for_status() raises both a 503 and a 401, and
        # those need different remedies.
        fingerprint=fingerprint(task, category, error_type, *_places(frames)),
        code_version=config().CODE_VERSION,
        message=message,
        causes="\n".join(causes),
        traceback=scrubbed(_format(error, frames), limit),
        retry_after=_seconds(known.retry_after),
    )


def describe_loss(task: str, error: JobError, stack: str = "") -> Failure:
    """A time-out or a lost process, which we found from outside. `stack` is where it stood."""
    if stack:
        error.add_note(f"\n{stack}")
    return describe(task, error, error, Redactor())


def short_reason(reason: str, redactor: Redactor) -> str:
    return one_line(redactor.text(str(reason), 2000))


def _seconds(retry_after: Any) -> float | None:
    """It usually comes from a provider, so nonsense is ignored and the job keeps its category."""
    try:
        if isinstance(retry_after, timedelta):
            retry_after = retry_after.total_seconds()
        return values.seconds(max(float(retry_after), 0.0))
    except (TypeError, ValueError, OverflowError):
        return None


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<its __str__ failed>"


class _Stack(traceback.StackSummary):
    """In an outage thousands of jobs fail in one place, and underlining a line is slow."""

    def format_frame_summary(self, frame_summary: traceback.FrameSummary, **kwargs: Any) -> str:
        place = _PLACE(frame_summary)
        if (text := _formatted.get(place)) is None:
            if len(_formatted) >= _MOST_FORMATTED:
                _formatted.clear()
            text = _formatted[place] = super().format_frame_summary(frame_summary, **kwargs)
        return text


def _format(error: BaseException, frames: TracebackType | None) -> str:
    try:
        whole = traceback.TracebackException(
            type(error), error, frames, lookup_lines=False, compact=True
        )
        parts = [whole]
        for part in parts:
            part.stack = _Stack(part.stack)
            parts += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
        return "".join(whole.format())
    except Exception:  # An exception with hostile attributes.
        return f"{''.join(traceback.format_tb(frames))}{type(error).__name__}: {_message(error)}\n"


def _without_our_frames(frames: TracebackType | None) -> TracebackType | None:
    """Start where the project's code starts."""
    plumbing = ("django_deadletter.", "django.tasks.", "django_tasks.", "contextlib")
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(plumbing):
        frames = frames.tb_next
    return frames


def _places(frames: TracebackType | None) -> Iterable[str]:
    """Without line numbers, so that a deploy keeps its failure groups."""
    return dict.fromkeys(
        f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        for frame, _ in traceback.walk_tb(frames)
    )


def fingerprint(*parts: str) -> str:
    return sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]
