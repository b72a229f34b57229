"""Jobs in the shape of Django's `TaskResult`."""

from contextlib import nullcontext
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cache
from types import NoneType
from typing import TYPE_CHECKING, Any

from ..core.compat import Task, TaskError, TaskResult, TaskResultStatus
from ..core.records import Claim, Ending, Outcome
from ..errors import Skip, UnknownTask
from ..models import Attempt, Job
from ..models.base import as_local
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..policy.definitions import define
from ..policy.names import find_task
from ..store.connections import shared
from .hinted_task import HintedTask

_STATUSES = {
    "running": TaskResultStatus.RUNNING,
    "succeeded": TaskResultStatus.SUCCESSFUL,
    "skipped": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
    "dead": TaskResultStatus.FAILED,
}
_TASK_FIELDS = [field.name for field in fields(Task)]
_SKIP = f"{Skip.__module__}.{Skip.__qualname__}"

if TYPE_CHECKING:
    _TaskResult = TaskResult[Any, Any]
else:
    _TaskResult = TaskResult  # Django's own is not generic at run time.


@dataclass(frozen=True)
class _Missing:
    """A return value that is gone. It is stored in the value's place, so `refresh()` copies it."""

    why: str


class JobResult(_TaskResult):
    """A result that raises an error for a return value that is gone, as `None` would mislead."""

    __slots__ = ()

    @property
    def return_value(self) -> Any:
        if isinstance(value := super().return_value, _Missing):
            raise ValueError(f"Job {self.id} has no return value to read: {value.why}")
        return value


def moment(epoch: float) -> datetime:
    return as_local(datetime.fromtimestamp(epoch, UTC))


def of_new_job(
    task: "Task[Any, Any]", job_id: int, enqueued_at: float, arguments: Arguments
) -> "TaskResult[Any, Any]":
    return _result(task, job_id, arguments, TaskResultStatus.READY, enqueued_at=moment(enqueued_at))


def of_claim(claim: Claim, arguments: Arguments) -> "TaskResult[Any, Any]":
    delayed = claim.scheduled_at != claim.enqueued_at
    return _result(
        _task_of(claim, moment(claim.scheduled_at) if delayed else None),
        claim.id,
        arguments,
        TaskResultStatus.RUNNING,
        enqueued_at=moment(claim.enqueued_at),
        started_at=moment(claim.started_at),
        last_attempted_at=moment(claim.claimed_at),
        **_history(claim, earlier=claim.attempts > 1),
    )


def finish(result: "TaskResult[Any, Any]", claim: Claim, outcome: Outcome) -> None:
    """Bring the result of a claim up to date with its final outcome."""
    succeeded = outcome.ending is Ending.SUCCEED
    if outcome.failure:
        result.errors.append(_error(outcome.failure.error_type, outcome.failure.traceback))
    elif not succeeded:
        result.errors.append(_error(_SKIP, outcome.reason))
    object.__setattr__(result, "status", _STATUSES["succeeded" if succeeded else "dead"])
    object.__setattr__(result, "finished_at", moment(claim.claimed_at + outcome.seconds))
    if succeeded:
        _set_return_value(result, _stored_value(outcome.result, outcome.reason))


def of_job(job: Job) -> "TaskResult[Any, Any]":
    status = _STATUSES.get("succeeded" if job.duplicate_of else job.state, TaskResultStatus.READY)
    result = _result(
        _task_of(job, job.scheduled_at if job.scheduled_at != job.enqueued_at else None),
        job.pk,
        Arguments.load_what_can_be(job.payload, job.secrets),
        status,
        enqueued_at=job.enqueued_at,
        started_at=job.started_at,
        last_attempted_at=job.attempted_at,
        finished_at=job.finished_at,
        **_history(job, earlier=job.attempts > (job.state == Job.State.SUCCEEDED)),
    )
    if status == TaskResultStatus.FAILED and len(result.errors) < job.attempts:
        result.errors.append(_error(_SKIP, job.reason))
    if status == TaskResultStatus.SUCCESSFUL:
        _set_return_value(result, _value_of(job))
    return result


def _value_of(job: Job) -> Any:
    """Return the JSON that a successful job or the original of a duplicate returned."""
    if job.erased_at:
        return _Missing("its data was erased.")
    if job.is_brokered and not job.duplicate_of:
        return _Missing("it ran in another system, which has its result.")
    if not job.duplicate_of:
        return _stored_value(job.result, job.reason)
    # Match the key too, because a moved database can give a pruned job's id to another.
    originals = Job.objects.filter(
        pk=job.duplicate_of, key_digest=job.key_digest, state="succeeded"
    )
    original = originals.only(
        "result", "reason", "erased_at", "duplicate_of", "is_brokered"
    ).first()
    value = _value_of(original) if original else _Missing("that job has been pruned.")
    if isinstance(value, _Missing):
        return _Missing(f"it is a duplicate of job {job.duplicate_of}, and {value.why}")
    return value


def _stored_value(text: str, reason: str) -> Any:
    if not text and reason.startswith(encoding.NOT_KEPT):
        return _Missing(f"its result was not kept{reason.removeprefix(encoding.NOT_KEPT)}")
    try:
        return encoding.load(text)
    except UnknownTask:
        return _Missing(
            "its result is encrypted with a key that this code lacks. Put the old key in "
            "SECRET_KEY_FALLBACKS or ENCRYPTION_KEYS."
        )


def _set_return_value(result: "TaskResult[Any, Any]", stored: Any) -> None:
    definition = define(result.task)
    if not isinstance(stored, _Missing):
        stored = definition.result(stored)
    elif definition.return_hint.kind is NoneType:
        stored = None  # A function that is hinted `-> None` had nothing to lose.
    object.__setattr__(result, "_return_value", stored)


def _result(
    task: "Task[Any, Any]",
    job_id: int,
    arguments: Arguments,
    status: TaskResultStatus,
    **known: Any,
) -> "TaskResult[Any, Any]":
    blank: dict[str, Any] = {"started_at": None, "last_attempted_at": None, "finished_at": None}
    return JobResult(
        task=task,
        id=str(job_id),
        status=status,
        args=arguments.args,
        kwargs=arguments.kwargs,
        backend=task.backend,
        **{**blank, "errors": [], "worker_ids": [], **known},
    )


def _history(job: Job | Claim, earlier: bool) -> dict[str, Any]:
    rows: list[tuple[str, str, str]] = []
    if earlier:
        attempts = Attempt.objects.filter(job_id=job.id, number__lte=job.attempts)
        with shared.borrow() if isinstance(job, Claim) else nullcontext():
            rows += attempts.values_list("worker", "error_type", "traceback")
    return {
        "errors": [_error(error_type, traceback) for _, error_type, traceback in rows],
        # Only unsuccessful attempts have a row, and Django counts attempts by this list.
        "worker_ids": [row[0] for row in rows] + [job.worker] * (job.attempts - len(rows)),
    }


def _error(error_type: str, traceback: str) -> TaskError:
    return TaskError(exception_class_path=error_type, traceback=traceback)


def _task_of(job: Job | Claim, run_after: datetime | None) -> "Task[Any, Any]":
    """
    Return a stored job's task, with the job's queue, priority and time.

    It skips the validation of `Task.using()`, because a job may outlive its queue or its code.
    """
    try:
        found = find_task(job.task)
        # Tasks are equal only if their classes are. Another backend's class may have more fields.
        kind = HintedTask if isinstance(found, HintedTask) else Task
        function, takes_context = found.func, found.takes_context
    except UnknownTask:
        kind, function, takes_context = Task, _stand_in(job.task), False
    stored = {
        "func": function,
        "takes_context": takes_context,
        "priority": job.priority,
        "queue_name": job.queue,
        "backend": job.backend,
        "run_after": run_after,
    }
    task: Task[Any, Any] = object.__new__(kind)
    for name in _TASK_FIELDS:
        object.__setattr__(task, name, stored.get(name))
    return task


@cache  # Definitions are cached by function, and would pile up.
def _stand_in(name: str) -> Any:
    """Return a function with the name of a task that this code lacks."""

    def missing(*args: Any, **kwargs: Any) -> Any:
        return find_task(name).call(*args, **kwargs)

    missing.__module__, _, missing.__qualname__ = name.rpartition(".")
    missing.__name__ = missing.__qualname__
    return missing
