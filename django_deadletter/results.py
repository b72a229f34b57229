"""Jobs in the shape of Django's `TaskResult`."""

from contextlib import suppress
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from . import payloads
from .arguments import Arguments
from .compat import Task, TaskError, TaskResult, TaskResultStatus
from .errors import Skip, UnknownTask
from .models import Attempt, Job
from .models.base import as_local
from .policy.names import find_task
from .records import Claim, Ending, Outcome

_STATUSES = {
    "running": TaskResultStatus.RUNNING,
    "succeeded": TaskResultStatus.SUCCESSFUL,
    "skipped": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
    "dead": TaskResultStatus.FAILED,
}
_TASK_FIELDS = [field.name for field in fields(Task)]
_SKIP = f"{Skip.__module__}.{Skip.__qualname__}"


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
    object.__setattr__(result, "_return_value", payloads.load(outcome.result))


def of_job(job: Job) -> "TaskResult[Any, Any]":
    status = _STATUSES.get(job.state, TaskResultStatus.READY)
    returned = job.result
    if job.duplicate_of:
        status = TaskResultStatus.SUCCESSFUL
        original = Job.objects.filter(pk=job.duplicate_of)
        returned = original.values_list("result", flat=True).first() or ""
        returned = "" if job.erased_at else returned
    result = _result(
        _task_of(job, job.scheduled_at if job.scheduled_at != job.enqueued_at else None),
        job.pk,
        Arguments.load_what_can_be(job.payload, job.secrets),
        status,
        enqueued_at=job.enqueued_at,
        started_at=job.started_at,
        last_attempted_at=job.attempted_at,
        finished_at=job.finished_at,
        **_history(job, earlier=job.attempts > 0),
    )
    if status == TaskResultStatus.FAILED and len(result.errors) < job.attempts:
        result.errors.append(_error(_SKIP, job.reason))
    with suppress(UnknownTask):  # Encrypted with a key that has been retired.
        object.__setattr__(result, "_return_value", payloads.load(returned))
    return result


def _result(
    task: "Task[Any, Any]",
    job_id: int,
    arguments: Arguments,
    status: TaskResultStatus,
    **known: Any,
) -> "TaskResult[Any, Any]":
    blank: dict[str, Any] = {"started_at": None, "last_attempted_at": None, "finished_at": None}
    return TaskResult(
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
        rows += attempts.values_list("worker", "error_type", "traceback")
    return {
        "errors": [_error(error_type, traceback) for _, error_type, traceback in rows],
        # Only unsuccessful attempts have a row, and Django counts attempts by this list.
        "worker_ids": [row[0] for row in rows] + [job.worker] * (job.attempts - len(rows)),
    }


def _error(error_type: str, traceback: str) -> TaskError:
    return TaskError(exception_class_path=error_type, traceback=traceback)


def _task_of(job: Job | Claim, run_after: datetime | None) -> "Task[Any, Any]":
    """Like `Task.using()`, without the validation: a stored job may outlive its queue or code."""
    try:
        found = find_task(job.task)
        function, takes_context = found.func, found.takes_context
    except UnknownTask:
        function, takes_context = _stand_in(job.task), False
    stored = {
        "func": function,
        "takes_context": takes_context,
        "priority": job.priority,
        "queue_name": job.queue,
        "backend": job.backend,
        "run_after": run_after,
    }
    task: Task[Any, Any] = object.__new__(Task)
    for name in _TASK_FIELDS:
        object.__setattr__(task, name, stored.get(name))
    return task


def _stand_in(name: str) -> Any:
    def missing(*args: Any, **kwargs: Any) -> Any:
        return find_task(name).call(*args, **kwargs)

    missing.__module__, _, missing.__qualname__ = name.rpartition(".")
    missing.__name__ = missing.__qualname__
    return missing
