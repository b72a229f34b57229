"""Storing calls of a task as jobs. Every call is checked before any job is written."""

import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from ..core.compat import BaseTaskBackend, Task, TaskResult, signals
from ..models.base import as_aware
from ..payloads.arguments import Arguments
from ..policy.definitions import define
from ..store import db, jobs
from . import enqueuer, membership, middleware, new_jobs, results

Call = tuple[Sequence[Any], Mapping[str, Any]]

_PART = 5000
# `datetime.max` itself would round into a year that neither SQLite nor Python has.
_END_OF_TIME = datetime(9999, 12, 1, tzinfo=UTC).timestamp()


def enqueue(backend: BaseTaskBackend, task: "Task[Any, Any]", call: Call) -> "TaskResult[Any, Any]":
    (arguments,), (stored,) = _store(backend, task, [call], keep_arguments=True)
    if not stored.is_new:
        return backend.get_result(str(stored.id))
    return _send_enqueued(backend, task, stored, arguments)


def enqueue_many(
    backend: BaseTaskBackend, task: "Task[Any, Any]", calls: Iterator[Call]
) -> list[str]:
    if membership.current() and not has_receivers():
        return _enqueue_in_parts(backend, task, calls)
    if not (listed := list(calls)):
        return []
    # Thousands of arguments that stay in memory keep the garbage collector busy.
    given, stored = _store(backend, task, listed, keep_arguments=has_receivers())
    if given:
        send_for_new(backend, task, stored, given)
    return [str(row.id) for row in stored]


def _enqueue_in_parts(
    backend: BaseTaskBackend, task: "Task[Any, Any]", calls: Iterator[Call]
) -> list[str]:
    """Enqueue a gather's members, all or none, with only a part of them in memory at a time."""
    ids: list[str] = []
    with db.transaction():
        while part := list(islice(calls, _PART)):
            ids += (str(row.id) for row in _store(backend, task, part, False, len(ids))[1])
    return ids


def _store(
    backend: BaseTaskBackend,
    task: "Task[Any, Any]",
    calls: Sequence[Call],
    keep_arguments: bool,
    first_index: int = 0,
) -> tuple[list[Arguments], list[jobs.Stored]]:
    """Write a job for each call. Return the calls' JSON arguments, if asked for, and the rows."""
    backend.validate_task(task)
    definition = define(task)
    make, metadata = new_jobs.maker(definition), middleware.capture(task)
    stored_metadata = metadata and Arguments([], {}).protect(metadata)
    parent = new_jobs.parent_secrets()
    gather = membership.current()
    given, rows = [], []
    for index, (args, kwargs) in enumerate(calls, first_index):
        try:
            arguments = definition.arguments(args, kwargs)
            if parent:
                arguments = arguments.inheriting(parent.declared, parent.recognised)
            job = make(arguments)
            job.metadata = stored_metadata
            if job.secrets:
                new_jobs.add_metadata(job, metadata)
            if gather:
                gather.check(job)
            if keep_arguments:
                given.append(arguments)
            rows.append(job)
        except Exception as error:
            item = f" (item {index})" if index or len(calls) > 1 else ""
            error.add_note(f"While enqueueing {definition.name}{item}. Nothing was enqueued.")
            raise
    run_after = _epoch(task.run_after) if task.run_after else None
    by = enqueuer.current(metadata)
    stored = jobs.insert(rows, task, definition, backend.alias, run_after, by)
    if gather:
        gather.add([row.id for row in stored])
    return given, stored


def send_for_new(
    backend: BaseTaskBackend,
    task: "Task[Any, Any]",
    stored: Sequence[jobs.Stored],
    given: Sequence[Arguments],
) -> None:
    """Send `task_enqueued` for each job that was not merged into another."""
    for row, arguments in zip(stored, given, strict=True):
        if row.is_new:
            _send_enqueued(backend, task, row, arguments)


def _send_enqueued(
    backend: BaseTaskBackend, task: "Task[Any, Any]", stored: jobs.Stored, arguments: Arguments
) -> "TaskResult[Any, Any]":
    result = results.of_new_job(task, stored.id, stored.enqueued_at, arguments)
    signals.task_enqueued.send(type(backend), task_result=result)
    return result


def has_receivers() -> bool:
    """Return whether `task_enqueued` does anything. Django's own receiver logs at DEBUG."""
    receivers = (entry[1] for entry in signals.task_enqueued.receivers)
    live = (each() if isinstance(each, weakref.ref) else each for each in receivers)
    has_others = any(receiver is not signals.log_task_enqueued for receiver in live)
    return has_others or signals.logger.isEnabledFor(logging.DEBUG)


def _epoch(moment: datetime) -> float:
    return min(as_aware(moment).timestamp(), _END_OF_TIME)
