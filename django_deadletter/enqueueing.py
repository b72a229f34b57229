"""From calls of a task to stored jobs. Every call is checked before any is written."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from django.utils import timezone

from . import middleware, results
from .arguments import Arguments
from .compat import BaseTaskBackend, Task, TaskResult, signals
from .policy import keys
from .policy.definitions import Definition, define
from .store import jobs

Call = tuple[Sequence[Any], Mapping[str, Any]]

# `datetime.max` itself would round into a year that neither SQLite nor Python has.
_END_OF_TIME = datetime(9999, 12, 1, tzinfo=UTC).timestamp()


def enqueue(
    backend: BaseTaskBackend, task: "Task[Any, Any]", calls: Sequence[Call]
) -> "list[TaskResult[Any, Any]]":
    if not calls:
        return []
    definition = define(task)
    metadata = middleware.capture(task)
    given, new_jobs = [], []
    for index, (args, kwargs) in enumerate(calls):
        try:
            given.append(definition.arguments(args, kwargs))
            new_jobs.append(_prepare(definition, given[-1], metadata))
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
        version=definition.policy.version,
        run_after=_epoch(task.run_after) if task.run_after else None,
    )
    made = [
        results.of_new_job(task, job_id, enqueued_at, arguments)
        for (job_id, enqueued_at), arguments in zip(stored, given, strict=True)
    ]
    for result in made:
        signals.task_enqueued.send(type(backend), task_result=result)
    return made


def _prepare(definition: Definition, arguments: Arguments, metadata: str) -> jobs.NewJob:
    policy = definition.policy
    job = jobs.NewJob(*arguments.dump(policy.secret_args), metadata)
    if metadata and job.secrets:
        job.metadata = Arguments.load(job.payload, job.secrets).protect(metadata)
    definition.check(arguments)
    if rule := policy.idempotency_key:
        named = definition.with_defaults(arguments)
        if (key := keys.compute(rule, named)) is not None:
            job.idempotency_key = keys.label(key, rule, named, definition.redactor(arguments))
            job.key_digest = keys.digest(key)
            job.key_scope = " ".join(definition.names)
    if policy.tags:
        named = definition.with_defaults(arguments)
        job.tags = keys.tags(policy.tags, named, definition.redactor(arguments))
    return job


def _epoch(moment: datetime) -> float:
    if timezone.is_naive(moment):
        moment = timezone.make_aware(moment, timezone.get_default_timezone())
    return min(moment.timestamp(), _END_OF_TIME)
