"""Handles one message of a stream, from its arrival until its offset may be committed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from django.core.cache import caches
from django.db import connections
from django.db.transaction import TransactionManagementError

from ...client import middleware, new_jobs, results
from ...core.compat import Task, TaskContext
from ...errors import RETRYABLE, ClaimLost, Skip
from ...execution import undecoded
from ...payloads.arguments import Arguments
from ...policy import decoding
from ...policy.classification import classify
from ...policy.definitions import Definition, define
from ...policy.sources import Ticket
from ...store import db, pauses
from ...store.brokered import deliveries
from ...store.connections import discard
from .. import faults
from ..delivery import Delivery, Message, Start
from ..message import PreparedMessage
from .positions import Position, tracker_for

SOURCE = "stream"


@dataclass(frozen=True)
class _StreamMessage(PreparedMessage):
    """A stream's message. Its job is made first, so that one that cannot be parked never runs."""

    # Why the message could not be decoded into arguments.
    refusal: Exception | None = None


def consume(task: "Task[Any, Any]", given: object, position: Position) -> None:
    body, definition = _body(given), define(task)
    # Several tasks may read one stream, so the origin has the task's name from before any rename.
    ticket = Ticket(f"{position.partition_path}/{position.offset} for {definition.names[-1]}")
    message = _StreamMessage(SOURCE, ticket, definition, task.queue_name, (), {})
    tracker = tracker_for(definition.name, position.partition_path)
    has_row = _has_row(message)
    # Check after the first query, because only an open connection shows that AUTOCOMMIT is off.
    if db.in_transaction():
        raise TransactionManagementError(
            "consume() cannot run inside a transaction, where a rollback would erase a parked "
            "message. For a handler's own writes, use @task(atomic=True)."
        )
    if has_row:
        return tracker.note_redelivery()
    try:
        message = _decode(replace(message, backend=task.backend), task, body)
    except Skip:
        return None
    needs_row = (
        tracker.may_be_redelivery(position.offset) or task.takes_context or bool(message.refusal)
    )
    delivery = Delivery(message)
    make = needs_row or message.needs_gate or pauses.applies(definition.name, task.queue_name)
    if delivery.begin(make=make) is Start.RUN:
        # A copied context keeps the handler's language and time zone from the next message. Caches
        # are opened outside the copy, so that they last.
        caches.all()
        copy_context().run(_run, task, message, delivery)
    return None


def _body(given: object) -> decoding.Body:
    if isinstance(given, str):
        return given.encode(errors="surrogatepass")
    if given is None or isinstance(given, bytes | bytearray | memoryview):
        return bytes(given or b"")
    if isinstance(given, Mapping):
        return given
    raise TypeError(f"A message is bytes, text or a mapping of arguments, not {type(given)}.")


def _has_row(message: Message) -> bool:
    rows = []
    faults.twice(lambda: rows.append(deliveries.find(SOURCE, message.origin)))
    return rows[0] is not None


def _decode(message: _StreamMessage, task: "Task[Any, Any]", body: decoding.Body) -> _StreamMessage:
    definition, arguments = message.definition, None
    try:
        with _cleaning_up_connections(), decoding.refusals(definition.policy):
            arguments = definition.decode(body)
            job = undecoded.as_job(definition, arguments)
        message = replace(message, kwargs=arguments.kwargs)
    except Exception as error:
        _raise_unless_parked(error, definition)
        job = undecoded.as_it_came(definition, body, arguments)
        message = replace(message, refusal=error, job_version=decoding.UNDECODED)
    metadata = middleware.capture(task)
    new_jobs.add_metadata(job, metadata)
    return replace(message, job=job, metadata=metadata, priority=int(task.priority))


def _raise_unless_parked(error: Exception, definition: Definition) -> None:
    if isinstance(known := classify(error, definition.policy), Skip):
        raise known
    # While a decoder's schema registry is away, every message would lose its place in the order.
    if definition.policy.ordering_key and known.category in RETRYABLE:
        raise error


def _run(task: "Task[Any, Any]", message: _StreamMessage, delivery: Delivery) -> None:
    definition, job = message.definition, message.job
    try:
        with _cleaning_up_connections():
            if message.refusal:
                decoding.kept_in(Arguments.load(job.payload, job.secrets))
                raise message.refusal
            arguments = definition.prepare(Arguments([], dict(message.kwargs)), message.version)
            handler = task.call
            if task.takes_context and delivery.claim:
                result = results.of_claim(delivery.claim, Arguments.load(job.payload, job.secrets))
                handler = partial(handler, TaskContext(task_result=result))
            delivery.run(lambda **_: handler(*arguments.args, **arguments.kwargs))
    except (Exception, ClaimLost) as error:
        delivery.fail(error)
    except BaseException:
        # The consumer is being stopped. If this write fails, the job's lease ends.
        with suppress(Exception):
            delivery.hand_back()
        raise
    else:
        delivery.succeed()


@contextmanager
def _cleaning_up_connections() -> Iterator[None]:
    """
    Refuse a transaction that the block leaves open, and discard broken connections.

    Unlike a worker, this leaves alone a test's transaction and those on other databases.
    """
    try:
        yield
        if db.in_transaction():
            raise RuntimeError("It returned with a transaction open. Its writes were rolled back.")
    except BaseException:
        if db.in_transaction():
            discard(db.connection())
        for each in connections.all(initialized_only=True):
            if each.connection is not None and not each.in_atomic_block and not each.is_usable():
                discard(each)
        raise
