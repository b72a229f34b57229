"""Storing calls of a task as jobs. Every call is checked before any job is written."""

import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from ..core.compat import BaseTaskBackend, Task, TaskResult, signals
from ..models.base import as_aware
from ..payloads.arguments import Arguments
from ..payloads.redaction import Redactor, storage
from ..policy import guessable, keys
from ..policy.definitions import Definition, define, find_definition
from ..store import db, jobs, key_uses
from . import context, enqueuer, membership, middleware, results

Call = tuple[Sequence[Any], Mapping[str, Any]]

_PART = 5000
# `datetime.max` itself would round into a year that neither SQLite nor Python has.
_END_OF_TIME = datetime(9999, 12, 1, tzinfo=UTC).timestamp()


def enqueue(backend: BaseTaskBackend, task: "Task[Any, Any]", call: Call) -> "TaskResult[Any, Any]":
    (arguments,), (stored,) = _store(backend, task, [call], keep_arguments=True)
    if not stored.is_new:
        return backend.get_result(str(stored.id))
    return send_enqueued(backend, task, stored, arguments)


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
        for row, arguments in zip(stored, given, strict=True):
            if row.is_new:
                send_enqueued(backend, task, row, arguments)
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
    policy, metadata = definition.policy, middleware.capture(task)
    if policy.debounce:
        check_debounce(definition)
    rules = keys.rules_of(policy)
    has_keys = rules or policy.tags or policy.is_limited
    stored_metadata = metadata and Arguments([], {}).protect(metadata)
    parent = _parent_secrets()
    gather = membership.current()
    given, new_jobs = [], []
    for index, (args, kwargs) in enumerate(calls, first_index):
        try:
            arguments = definition.arguments(args, kwargs)
            if parent:
                arguments = arguments.inheriting(parent.declared, parent.recognised)
            job = jobs.NewJob(*arguments.dump(policy.secret_args), stored_metadata)
            if job.secrets:
                add_metadata(job, metadata)
            definition.check(arguments)
            if has_keys:
                add_keys(job, definition, arguments, rules)
            if gather:
                gather.check(job)
            if keep_arguments:
                given.append(arguments)
            new_jobs.append(job)
        except Exception as error:
            item = f" (item {index})" if index or len(calls) > 1 else ""
            error.add_note(f"While enqueueing {definition.name}{item}. Nothing was enqueued.")
            raise
    run_after = _epoch(task.run_after) if task.run_after else None
    by = enqueuer.current(metadata)
    stored = jobs.insert(new_jobs, task, definition, backend.alias, run_after, by)
    if gather:
        gather.add([row.id for row in stored])
    return given, stored


def check_debounce(definition: Definition) -> None:
    try:
        keys.check_debounce(definition.policy.unique_key, definition.policy.ordering_key)
    except ValueError as error:
        raise ImproperlyConfigured(f"{definition.name}: {error}") from None


def send_enqueued(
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


class _ParentSecrets(NamedTuple):
    """The secrets of the job whose handler enqueues."""

    declared: Redactor
    recognised: Redactor
    # The values of its task's own `secret_args`, without the arguments that only repeat one.
    secret_values: list[Any]


def _parent_secrets() -> _ParentSecrets | None:
    """Return the secrets of the job whose handler enqueues, or None if there are none."""
    if (job := context.running.get() or context.started_by.get()) is None:
        return None
    # A handler may enqueue thousands, and its payload may be large.
    return context.from_secrets(job, _secrets_of)


def _secrets_of(job: context.CurrentJob) -> _ParentSecrets | None:
    redactor = job._redactor()
    declared = storage.searchable(value for _, value in redactor.declared)
    recognised = storage.searchable(redactor.recognised)
    if not (declared or recognised):
        return None
    own = find_definition(job.task).policy.secret_args
    values = [value for name, value in redactor.declared if name in own]
    return _ParentSecrets(Redactor(declared), Redactor(recognised), values)


def with_parent_secrets(arguments: Arguments) -> Arguments:
    """Return the arguments, with what they repeat of the running job's secrets kept secret."""
    parent = _parent_secrets()
    return arguments.inheriting(parent.declared, parent.recognised) if parent else arguments


def add_metadata(job: jobs.NewJob, metadata: str) -> None:
    """Set the job's metadata, encrypted if it holds a secret or repeats one of the job's."""
    if metadata:
        arguments = Arguments.load(job.payload, job.secrets) if job.secrets else Arguments([], {})
        job.metadata = arguments.protect(metadata)


def add_keys(
    job: jobs.NewJob, definition: Definition, arguments: Arguments, rules: dict[str, Any]
) -> None:
    """Set the job's tags, and the label and the digest of each key in `rules`."""
    named, redactor = definition.with_defaults(arguments), definition.redactor(arguments)
    job.tags = keys.tags(definition.policy.tags, named, redactor)
    computed = ((name, keys.compute(rule, named)) for name, rule in rules.items())
    made = {name: key for name, key in computed if key is not None}
    if job.secrets and (option := _guessable_option(definition, named, rules, made)):
        raise ValueError(f"The option `{option}` of {definition.name} {guessable.PROBLEM}")
    for name in made.keys() - {"unique_key"}:
        setattr(job, name, keys.label(made[name], rules[name], named, redactor))

    # Digests use the task's oldest name, so that they match those of jobs from before a rename.
    oldest = definition.names[-1]
    if "idempotency_key" in made:
        key = made["idempotency_key"]
        job.key_digest = _digest_from_0_1_0(key, definition, arguments) or keys.digest(key)
    if "unique_key" in made:
        job.unique_digest = keys.flow_digest("unique", oldest, made["unique_key"])
    if "ordering_key" in made:
        job.order_digest = keys.flow_digest("ordering", oldest, made["ordering_key"])
    elif job.unique_digest and definition.policy.debounce:
        job.order_digest = keys.debounce_digest(job.unique_digest)
        job.ordering_key = keys.label(made["unique_key"], rules["unique_key"], named, redactor)
    if "fair_key" in made:
        job.fair_digest = keys.fair_digest(made["fair_key"])
    if definition.policy.is_limited:
        job.limits = definition.policy.limits
    if definition.policy.has_own_limit:
        job.limit_digest = keys.flow_digest("limit", oldest, made.get("concurrency_key", ""))
    if job.key_digest or job.order_digest or job.limits:
        job.key_scope = " ".join(definition.names)


def _digest_from_0_1_0(key: str, definition: Definition, arguments: Arguments) -> str:
    """
    Return the digest under which release 0.1.0 stored this idempotency key, if it has another now.

    That release put a default such as an enum's member into the key as it was, and not as JSON.
    """
    rule, old = definition.policy.idempotency_key, None
    raw, named = definition.defaults | arguments.by_name(), definition.with_defaults(arguments)
    if rule and any(raw[name] is not named[name] for name in raw):
        with suppress(Exception):  # A key function that only takes JSON is newer than that.
            old = keys.compute(rule, raw)
    return keys.digest(old) if old and old != key and key_uses.exists(keys.digest(old)) else ""


def _guessable_option(
    definition: Definition, named: dict[str, Any], rules: dict[str, Any], made: dict[str, str]
) -> str | None:
    """Return the option whose stored value would let a reader find a secret by guessing."""
    policy, parent = definition.policy, _parent_secrets()
    for option, key in made.items():
        rule = rules[option]
        # A secret may equal a word of the key's own template by chance.
        inherited = [v for v in parent.secret_values if str(v) not in str(rule)] if parent else []
        has_own_secret = guessable.is_in_key(rule, named, policy.secret_args)
        if has_own_secret or guessable.is_in_text(key, inherited):
            return option
    return "tags" if guessable.is_in_tags(policy.tags, named, policy.secret_args) else None


def _epoch(moment: datetime) -> float:
    return min(as_aware(moment).timestamp(), _END_OF_TIME)
