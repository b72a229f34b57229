"""
The django.tasks backend.

Declaring a task imports this module, maybe before the models are loaded. Whatever needs models is
therefore imported inside a function.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import repeat, starmap
from typing import Any

from .core.compat import BaseTaskBackend, InvalidTask, Task, TaskResult, TaskResultDoesNotExist
from .policy.names import check_runs_as_declared


class DeadLetterBackend(BaseTaskBackend):
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True
    # Our tasks hand this backend their arguments as they were passed, and not as JSON.
    _converts_arguments = True

    def validate_task(self, task: "Task[Any, Any]") -> None:
        if not isinstance(task.run_after, datetime | None):
            raise InvalidTask(
                f"run_after is a datetime, not {task.run_after!r}. For a delay, pass "
                "`timezone.now() + timedelta(...)`."
            )
        super().validate_task(task)

    def enqueue(
        self, task: "Task[Any, Any]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "TaskResult[Any, Any]":
        from .client import enqueueing

        check_runs_as_declared(task)
        return enqueueing.enqueue(self, task, (args, kwargs))

    def get_result(self, result_id: str) -> "TaskResult[Any, Any]":
        from .client import results
        from .models import Job

        try:
            job = Job.objects.get(pk=int(result_id))
        except (Job.DoesNotExist, TypeError, ValueError):
            raise TaskResultDoesNotExist(result_id) from None
        return results.of_job(job)


def enqueue_many(task: "Task[Any, Any]", arguments: Iterable[Mapping[str, Any]]) -> list[str]:
    """Enqueue a job for each mapping of keyword arguments, all or none, and return their ids."""
    from .client import enqueueing

    calls = starmap(_as_call, enumerate(arguments))
    backend = task.get_backend()
    if isinstance(backend, DeadLetterBackend):
        check_runs_as_declared(task)
        return enqueueing.enqueue_many(backend, task, calls)
    return [task.enqueue(**kwargs).id for _, kwargs in list(calls)]


def _as_call(index: int, kwargs: Mapping[str, Any]) -> tuple[tuple[()], Mapping[str, Any]]:
    if not isinstance(kwargs, Mapping) or not all(map(isinstance, kwargs, repeat(str))):
        raise TypeError(f"Item {index} is not a dictionary of keyword arguments.")
    return (), kwargs
