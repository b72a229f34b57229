"""From calls of a task to stored jobs. Every call is checked before any is written."""

import logging
import weakref
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from . import middleware, results
from .arguments import Arguments
from .compat import BaseTaskBackend, Task, TaskResult, signals
from .models.base import as_aware
from .policy import keys
from .policy.definitions import Definition, define
from .store import jobs

Call = tuple[Sequence[Any], Mapping[str, Any]]

# `datetime.max` itself would round into a year that neither SQLite nor Python has.
_END_OF_TIME = datetime(9999, 12, 1, tzinfo=UTC).timestamp()


def enqueue(backend: BaseTaskBackend, task: "Task[Any, Any]", call: Call) -> "TaskResult[Any, Any]":
    (arguments,), (stored,) = _store(backend, task, [call])
    if not stored.is_new:
        return backend.get_result(str(stored.id))
    return _announce(backend, task, stored, arguments)


def enqueue_many(
    backend: BaseTaskBackend, task: "Task[Any, Any]", calls: Sequence[Call]
) -> list[str]:
    if not calls:
        return []
    given, stored = _store(backend, task, calls)
    if _is_heard():
        for row, arguments in zip(stored, given, strict=True):
            if row.is_new:
                _announce(backend, task, row, arguments)
    return [str(row.id) for row in stored]


def _store(
    backend: BaseTaskBackend, task: "Task[Any, Any]", calls: Sequence[Call]
) -> tuple[list[Arguments], list[jobs.Stored]]:
    backend.validate_task(task)
    definition = define(task)
    policy, metadata = definition.policy, middleware.capture(task)
    rules = {name: rule for name in keys.OPTIONS if (rule := getattr(policy, name))}
    has_keys = rules or policy.tags or policy.limits
    given, new_jobs = [], []
    for index, (args, kwargs) in enumerate(calls):
        try:
            given.append(arguments := definition.arguments(args, kwargs))
            new_jobs.append(job := _prepare(definition, arguments, metadata))
            if has_keys:
                add_keys(job, definition, arguments, rules)
        except Exception as error:
            item = f" (item {index})" if len(calls) > 1 else ""
            error.add_note(f"While enqueueing {definition.name}{item}. Nothing was enqueued.")
            raise
    run_after = _epoch(task.run_after) if task.run_after else None
    return given, jobs.insert(new_jobs, task, definition, backend.alias, run_after)


def _announce(
    backend: BaseTaskBackend, task: "Task[Any, Any]", stored: jobs.Stored, arguments: Arguments
) -> "TaskResult[Any, Any]":
    result = results.of_new_job(task, stored.id, stored.enqueued_at, arguments)
    signals.task_enqueued.send(type(backend), task_result=result)
    return result


def _is_heard() -> bool:
    """Whether `task_enqueued` would do anything. Django's own receiver only logs at DEBUG."""
    receivers = (entry[1] for entry in signals.task_enqueued.receivers)
    live = (each() if isinstance(each, weakref.ref) else each for each in receivers)
    has_others = any(receiver is not signals.log_task_enqueued for receiver in live)
    return has_others or signals.logger.isEnabledFor(logging.DEBUG)


def _prepare(definition: Definition, arguments: Arguments, metadata: str) -> jobs.NewJob:
    job = jobs.NewJob(*arguments.dump(definition.policy.secret_args))
    add_metadata(job, metadata)
    definition.check(arguments)
    return job


def add_metadata(job: jobs.NewJob, metadata: str) -> None:
    """Encrypted, if it repeats one of the job's secrets."""
    job.metadata = metadata
    if metadata and job.secrets:
        job.metadata = Arguments.load(job.payload, job.secrets).protect(metadata)


def add_keys(
    job: jobs.NewJob, definition: Definition, arguments: Arguments, rules: dict[str, Any]
) -> None:
    named, redactor = definition.with_defaults(arguments), definition.redactor(arguments)
    job.tags = keys.tags(definition.policy.tags, named, redactor)
    computed = ((name, keys.compute(rule, named)) for name, rule in rules.items())
    made = {name: key for name, key in computed if key is not None}
    for name in made.keys() - {"unique_key"}:
        setattr(job, name, keys.label(made[name], rules[name], named, redactor))

    # Under its oldest name, where the jobs from before a rename are.
    oldest = definition.names[-1]
    if "idempotency_key" in made:
        job.key_digest = keys.digest(made["idempotency_key"])
    if "unique_key" in made:
        job.unique_digest = keys.flow_digest("unique", oldest, made["unique_key"])
    if "ordering_key" in made:
        job.order_digest = keys.flow_digest("ordering", oldest, made["ordering_key"])
    if limits := definition.policy.limits:
        job.limits = limits
        job.limit_digest = keys.flow_digest("limit", oldest, made.get("concurrency_key", ""))
    if job.key_digest or job.order_digest or job.limit_digest:
        job.key_scope = " ".join(definition.names)


def _epoch(moment: datetime) -> float:
    return min(as_aware(moment).timestamp(), _END_OF_TIME)
