"""From calls of a task to stored jobs. Every call is checked before any is written."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django.utils import timezone

from . import middleware, payloads, results
from .compat import BaseTaskBackend, Task, TaskResult, signals
from .policy import keys
from .policy.definitions import Definition, define
from .store import jobs
from .text import one_line

Call = tuple[Sequence[Any], Mapping[str, Any]]


def enqueue(
    backend: BaseTaskBackend, task: "Task[Any, Any]", calls: Sequence[Call]
) -> "list[TaskResult[Any, Any]]":
    if not calls:
        return []
    definition = define(task)
    metadata = middleware.capture(task)
    new_jobs = []
    for index, (args, kwargs) in enumerate(calls):
        try:
            new_jobs.append(_prepare(definition, args, kwargs, metadata))
        except Exception as error:
            item = f" (item {index})" if len(calls) > 1 else ""
            error.add_note(f"While enqueueing {definition.name}{item}. Nothing was enqueued.")
            raise
    stored = jobs.insert(
        new_jobs,
        task=definition.name,
        backend=backend.alias,
        queue=task.queue_name,
        priority=int(task.priority),
        run_after=_epoch(task.run_after) if task.run_after else None,
    )
    made = [
        results.of_new_job(task, job_id, enqueued_at, job.payload)
        for (job_id, enqueued_at), job in zip(stored, new_jobs, strict=True)
    ]
    for result in made:
        signals.task_enqueued.send(type(backend), task_result=result)
    return made


def _prepare(
    definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any], metadata: str
) -> jobs.NewJob:
    job = jobs.NewJob(payloads.dump_arguments(args, kwargs, definition.positional_names), metadata)
    if rule := definition.policy.idempotency_key:
        # From the stored form, so that a tuple and a list make the same key.
        arguments = definition.with_defaults(*payloads.load_arguments(job.payload))
        if (key := keys.compute(rule, arguments)) is not None:
            job.idempotency_key = one_line(definition.redactor(arguments).text(key))
            job.key_digest = keys.digest(key)
            job.key_scope = definition.name
    return job


def _epoch(moment: datetime) -> float:
    if timezone.is_naive(moment):
        moment = timezone.make_aware(moment, timezone.get_default_timezone())
    return moment.timestamp()
