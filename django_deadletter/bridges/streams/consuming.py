"""One message of a stream, from its arrival until its offset may be committed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from django.core.cache import caches
from django.db import connections
from django.db.transaction import TransactionManagementError

from ...client import enqueueing, middleware, results
from ...core.compat import Task, TaskContext
from ...errors import RETRYABLE, ClaimLost, Skip
from ...execution import undecoded
from ...payloads.arguments import Arguments
from ...policy import decoding
from ...policy.classification import classify
from ...policy.definitions import Definition, define
from ...policy.sources import Ticket
from ...store import db, deliveries, pauses
from ...store.connections import discard
from ...store.jobs import NewJob
from .. import faults
from ..delivery import Delivery, Message, Start
from .positions import Position, lookout

SOURCE = "stream"


@dataclass(frozen=True)
class _Message(Message):
    # Made before the handler runs, which must not happen for a message that cannot be parked.
    job: NewJob = field(default_factory=lambda: NewJob(""))
    # Why it gave no arguments.
    refusal: Exception | None = None

    def as_job(self, arguments: Arguments, opaque: list[str]) -> tuple[NewJob, None]:
        return self.job, None

    @property
    def version(self) -> int:
        return decoding.UNDECODED if self.refusal else super().version


def consume(task: "Task[Any, Any]", given: object, position: Position) -> None:
    body, definition = _body(given), define(task)
    # With the task, because several may read one stream. By the name that a rename leaves.
    ticket = Ticket(f"{position.lane}/{position.offset} for {definition.names[-1]}")
    message = _Message(SOURCE, ticket, definition, task.queue_name, (), {})
    watching = lookout(definition.name, position.lane)
    has_row = _has_row(message)
    # After the first query, because only an open connection shows that AUTOCOMMIT is off.
    if db.in_transaction():
        raise TransactionManagementError(
            "consume() cannot run inside a transaction, where a rollback would erase a parked "
            "message. For a handler's own writes, use @task(atomic=True)."
        )
    if has_row:
        return watching.note_row()
    try:
        message = _read(replace(message, backend=task.backend), task, body)
    except Skip:
        return None
    needs_row = watching.suspects(position.offset) or task.takes_context or bool(message.refusal)
    delivery = Delivery(message)
    make = needs_row or message.needs_gate or pauses.applies(definition.name, task.queue_name)
    if delivery.begin(make=make) is Start.RUN:
        # The next message inherits no language or time zone. Its caches have to last.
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


def _read(message: _Message, task: "Task[Any, Any]", body: decoding.Body) -> _Message:
    definition, arguments = message.definition, None
    try:
        with _connections_kept_fit(), decoding.refusals(definition.policy):
            arguments = definition.decode(body)
            job = undecoded.as_job(definition, arguments)
        message = replace(message, kwargs=arguments.kwargs)
    except Exception as error:
        _raise_unless_parked(error, definition)
        job = undecoded.as_it_came(definition, body, arguments)
        message = replace(message, refusal=error)
    metadata = middleware.capture(task)
    enqueueing.add_metadata(job, metadata)
    return replace(message, job=job, metadata=metadata, priority=int(task.priority))


def _raise_unless_parked(error: Exception, definition: Definition) -> None:
    if isinstance(known := classify(error, definition.policy), Skip):
        raise known
    # While a decoder's schema registry is away, every message would lose its place in the order.
    if definition.policy.ordering_key and known.category in RETRYABLE:
        raise error


def _run(task: "Task[Any, Any]", message: _Message, delivery: Delivery) -> None:
    definition, job = message.definition, message.job
    try:
        with _connections_kept_fit():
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
def _connections_kept_fit() -> Iterator[None]:
    """Unlike a worker's, it leaves alone a test's transaction and those on other databases."""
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
