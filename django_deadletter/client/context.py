"""What a handler can know about the job that it runs."""

import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from types import CodeType
from typing import Any, Protocol, TypeVar

from django.utils import timezone

from ..payloads import encoding
from ..payloads.redaction import Redactor

# A worker's child sets this environment variable to the number of jobs that it runs at a time.
# The processes that a handler starts inherit it, and so know that they are in a worker.
SLOTS_VARIABLE = "DEADLETTER_WORKER_SLOTS"

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class EntryCall:
    """What the calls that make an entry in the journal have in common. It has been checked."""

    name: str
    aliases: Sequence[str] = ()
    # The module and the code of each function that led to the call, innermost first.
    callers: Sequence[tuple[str, CodeType]] = ()
    # The exception that the caller is handling, if the call is in an `except` block.
    handling: BaseException | None


@dataclass(frozen=True, kw_only=True)
class EffectCall(EntryCall):
    fn: Callable[[str], Any]
    repeat_within: float | None
    reconcile: Callable[[str], Any] | None
    # The name of the task that undoes it.
    undo: str | None


@dataclass(frozen=True, kw_only=True)
class StepCall(EntryCall):
    fn: Callable[[], Any]


@dataclass(frozen=True, kw_only=True)
class WaitCall(EntryCall):
    """A call of `wait_for`, or with no event one of `sleep`. It ends after `seconds`, or `at`."""

    seconds: float | None
    at: float | None
    event: str | None = None


@dataclass(frozen=True, kw_only=True)
class GatherCall(StepCall, WaitCall):
    accept_dead: bool


class EffectRunner(Protocol):
    """What a handler's calls need of the attempt's `execution.journal.Journal`."""

    # The recognised secrets in the results that the job's entries have given so far.
    secrets: set[str]

    def run_effect(self, call: EffectCall) -> Any: ...

    def run_step(self, call: StepCall) -> Any: ...

    def wait(self, call: WaitCall) -> Any: ...

    def gather(self, call: GatherCall) -> tuple[int, dict[str, int]]:
        """Return the id of the gather's entry, and its counts."""

    def expect_await(self, coroutine: Any, name: object) -> None: ...

    def protect(self, text: str) -> str: ...

    def learn_secrets(self, value: Any) -> None: ...

    def stop(self, error: Exception) -> Exception:
        """Make the attempt fail with this error, even if the handler catches it, and return it."""


@dataclass
class CurrentJob:
    """What `current_job()` returns. The attempt that runs the job sets the private fields."""

    # `TaskResult.id`, or None outside a job.
    id: str | None
    task: str
    attempt: int
    scheduled_at: datetime
    metadata: dict[str, Any] = field(default_factory=dict)
    checkpoint: Any = None
    _store_checkpoint: Callable[[str], None] = field(default=lambda text: None, repr=False)
    _set_progress: Callable[[Any, Any, Any], None] | None = field(default=None, repr=False)
    _journal: EffectRunner | None = field(default=None, repr=False)
    _is_final: Callable[[BaseException], bool] = field(default=lambda error: True, repr=False)
    _redactor: Callable[[], Redactor] = field(default=Redactor, repr=False)
    # Adds a line to the attempt's log, given its time, level, logger and message.
    _log: Callable[[float, str, str, str], None] | None = field(default=None, repr=False)

    def is_final(self, error: BaseException) -> bool:
        """Whether this error ends the job as a failure, with no retry to come. Middleware asks."""
        return self._is_final(error)

    def redact(self, text: str) -> str:
        """Return the text without this job's secrets, or anything that looks like one."""
        return self._redactor().text(text)

    def set_progress(self, done: float, total: float | None = None, note: str = "") -> None:
        """Say how far the job has come, for `get_progress` and its page. It can be called often."""
        if self._set_progress:
            self._set_progress(done, total, note)

    def save_checkpoint(self, value: Any) -> None:
        """Keep a JSON value for later attempts, which find it in `checkpoint`."""
        text = encoding.dump(value, "The checkpoint")
        self._store_checkpoint(text)
        self.checkpoint = encoding.load(text)


def from_secrets(job: CurrentJob, make: Callable[[CurrentJob], T]) -> T:
    """Return `make(job)`, which is slow and so is kept until the job learns of new secrets."""
    known = len(job._journal.secrets) if job._journal else 0
    kept: dict[Any, tuple[int, T]] = vars(job).setdefault("_from_secrets", {})
    if make not in kept or kept[make][0] != known:
        kept[make] = known, make(job)
    return kept[make][1]


running: ContextVar[CurrentJob | None] = ContextVar("django_deadletter.running", default=None)
# In a `threading.Thread`, the job that started it. The thread may since have served other jobs.
started_by: ContextVar[CurrentJob | None] = ContextVar("django_deadletter.starter", default=None)
# A thread that calls handlers itself sets `runs_jobs` here. It does no other job's work.
this_thread = threading.local()


class running_as:
    """Make a job the current one. It is a class because a generator would slow every job down."""

    # The instances that are entered in this process, by the `id()` of their jobs.
    active: "dict[int, running_as]" = {}
    # How often a job has begun while another one was in progress.
    overlaps = 0

    def __init__(self, job: CurrentJob) -> None:
        self.job = job

    def __enter__(self) -> None:
        self._outer = running.set(self.job)
        this_thread.runs_jobs = True
        self._overlaps_before = running_as.overlaps
        self.active[id(self.job)] = self
        if len(self.active) > 1:
            running_as.overlaps += 1

    def __exit__(self, *exc_info: object) -> None:
        self.active.pop(id(self.job), None)
        running.reset(self._outer)

    @property
    def is_alone(self) -> bool:
        """Whether no other job can have run in this process since this one began."""
        has_one_slot = os.environ.get(SLOTS_VARIABLE, "1") == "1"
        return has_one_slot and running_as.overlaps == self._overlaps_before


def job_here() -> CurrentJob | None:
    """Return the job that this thread works for, if that is certain. The job may have ended."""
    if job := running.get():
        return job
    starter = running_as.active.get(id(started_by.get()))
    return starter.job if starter and starter.is_alone else None


def current_job() -> CurrentJob:
    """
    Return the job that this code runs in.

    Outside a job it returns a stand-in whose `id` is None, so a handler also works when it is
    called directly or under Django's immediate backend.
    """
    return job_here() or CurrentJob(id=None, task="", attempt=1, scheduled_at=timezone.now())
