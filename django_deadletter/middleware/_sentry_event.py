"""A job's death as a Sentry event."""

import re
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from ..models import Attempt, DeadLetter
from ..monitoring.alerts.alert import link
from ._attempts import SYSTEM

# What Python prints between an exception and the one that it led to.
_CHAINED = re.compile(r"\n\n(?:The above exception was the direct|During handling of the).*:\n\n")
# A frame of a traceback with its line of source, or one of the stack at a crash or a time-out.
_FRAME = re.compile(r'(?m)^[ |]+File "(.+)", line (\d+),? in (.+)(?:\n[ |]{4,}(?!File ")(\S.*))?')


def of_death(letter: DeadLetter, attempt: Attempt) -> dict[str, Any]:
    identity = f"{letter.job_id} {attempt.number} {attempt.finished_at.timestamp()}"
    return {
        # `job_dead` may be sent again, and Sentry drops an event whose id it has.
        "event_id": sha256(identity.encode()).hexdigest()[:32],
        "timestamp": attempt.finished_at.astimezone(UTC),
        "level": "error",
        "transaction": letter.task,
        # One issue for each failure group.
        "fingerprint": [SYSTEM, attempt.fingerprint],
        "exception": {"values": _exceptions(attempt, letter.task)},
        "breadcrumbs": {"values": _breadcrumbs(attempt)},
        "tags": {
            "task": letter.task,
            "queue": letter.queue,
            "job_id": str(letter.job_id),
            "attempt": str(attempt.number),
            "category": attempt.category,
            **({"owner": letter.owner} if letter.owner else {}),
        },
        "contexts": {
            "dead_letter": {
                "id": letter.pk,
                "link": link("deadletter_change", letter.pk),
                "reason": attempt.reason,
                "worker": attempt.worker,
            }
        },
    }


def _exceptions(attempt: Attempt, task: str) -> list[dict[str, Any]]:
    """Return the error and those that led to it, oldest first."""
    texts = _CHAINED.split(attempt.traceback)
    module, _, name = attempt.error_type.rpartition(".")
    causes = (line.partition(": ") for line in attempt.causes.splitlines())
    errors: list[dict[str, Any]] = [
        {"type": name, "module": module, "value": attempt.message},
        *({"type": kind, "value": message} for kind, _, message in causes),
    ]
    errors[0]["mechanism"] = {"type": SYSTEM, "handled": False}
    # A long traceback has been cut, so some causes may have no frames.
    for error, text in zip(errors, reversed(texts), strict=False):
        if frames := _frames(text, task):
            error["stacktrace"] = {"frames": frames}
    return errors[::-1]


def _frames(text: str, task: str) -> list[dict[str, Any]]:
    """Return the frames in a traceback, or the handler's in the stacks of a process's threads."""
    if is_stacks := "most recent call first" in text:
        threads, handler = text.strip().split("\n\n"), f" in {task.rpartition('.')[2]}\n"
        text = next((each for each in threads if handler in f"{each}\n"), threads[-1])
    frames = [
        {"filename": path, "abs_path": path, "lineno": int(number), "function": function}
        | ({"context_line": source} if source else {})
        for path, number, function, source in _FRAME.findall(text)
    ]
    return frames[::-1] if is_stacks else frames


def _breadcrumbs(attempt: Attempt) -> list[dict[str, Any]]:
    return [
        {
            "timestamp": datetime.fromtimestamp(line.created, UTC),
            "level": line.level.lower(),
            "category": line.logger,
            "message": line.message,
        }
        for line in attempt.log_lines
    ]
