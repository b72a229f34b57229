"""What a handler can know about the job that it runs."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.utils import timezone

from . import payloads
from .redaction import Redactor


@dataclass
class CurrentJob:
    # `TaskResult.id`, or None outside a job.
    id: str | None
    task: str
    attempt: int
    scheduled_at: datetime
    metadata: dict[str, Any] = field(default_factory=dict)
    checkpoint: Any = None
    _store_checkpoint: Callable[[str], None] = field(default=lambda text: None, repr=False)
    _effect: Callable[..., Any] | None = field(default=None, repr=False)
    _is_final: Callable[[BaseException], bool] = field(default=lambda error: True, repr=False)
    _redactor: Callable[[], Redactor] = field(default=Redactor, repr=False)

    def is_final(self, error: BaseException) -> bool:
        """For middleware: whether this error ends the job as a failure, with no retry to come."""
        return self._is_final(error)

    def redact(self, text: str) -> str:
        """The text without this job's secrets, or anything that looks like one."""
        return self._redactor().text(text)

    def save_checkpoint(self, value: Any) -> None:
        """Keep a JSON value for later attempts, which find it in `checkpoint`."""
        text = payloads.dump(value, "The checkpoint")
        self._store_checkpoint(text)
        self.checkpoint = payloads.load(text)


running: ContextVar[CurrentJob | None] = ContextVar("django_deadletter.running", default=None)


class running_as:
    # Every job passes through here, and a generator would cost several times as much.
    def __init__(self, job: CurrentJob) -> None:
        self._job = job

    def __enter__(self) -> None:
        self._outer = running.set(self._job)

    def __exit__(self, *exc_info: object) -> None:
        running.reset(self._outer)


def current_job() -> CurrentJob:
    """
    The job that this code runs in.

    Outside one it is a stand-in whose `id` is None, so a handler also works when it is called
    directly or under Django's immediate backend.
    """
    return running.get() or CurrentJob(id=None, task="", attempt=1, scheduled_at=timezone.now())
