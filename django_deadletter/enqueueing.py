"""From calls of a task to stored jobs. Every call is checked before any is written."""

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
    made = []
    for row, arguments in zip(stored, given, strict=True):
        if row.is_new:
            made.append(results.of_new_job(task, row.id, row.enqueued_at, arguments))
            signals.task_enqueued.send(type(backend), task_result=made[-1])
        else:
            made.append(backend.get_result(str(row.id)))
    return made


def _prepare(definition: Definition, arguments: Arguments, metadata: str) -> jobs.NewJob:
    policy = definition.policy
    job = jobs.NewJob(*arguments.dump(policy.secret_args), metadata)
    if metadata and job.secrets:
        job.metadata = Arguments.load(job.payload, job.secrets).protect(metadata)
    definition.check(arguments)
    rules = {name: rule for name in keys.OPTIONS if (rule := getattr(policy, name))}
    if rules or policy.tags or policy.limits:
        add_keys(job, definition, arguments, rules)
    return job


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
