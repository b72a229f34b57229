"""Converts django-q2's packages, the dictionaries in its messages, to a `Message` and back."""

import inspect
import math
import pickle
import pydoc
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from uuid import uuid4

import msgspec
from django.utils import timezone
from django.utils.encoding import force_str
from django_q.brokers import get_broker
from django_q.conf import Conf
from django_q.signing import SignedPackage

from ...errors import UnknownTask
from ...execution.logs import brief
from ...policy.annotations import signature_of
from ...policy.definitions import Definition, define_bridged, from_settings_alone
from ...policy.sources import Outgoing, Ticket
from ..message import Message, read_definition
from ..spool import SpoolingSource

SOURCE = "django-q2"
Package = dict[str, Any]
# In a package that the outbox sent, this key holds the original package and its ticket.
SENT = "deadletter"
# The function of such a package, so that a cluster without the bridge cannot run it unclaimed.
NO_BRIDGE = f"{__package__}.is_missing_from_INSTALLED_APPS"


class _RedisSpool:
    """A list in Redis. django-q2's own `dequeue` would remove an entry before it is written."""

    def __init__(self, broker: Any) -> None:
        self._redis, self._key = broker.connection, f"django_q:{Conf.PREFIX}:deadletter-spool"

    def put(self, entry: str) -> None:
        self._redis.rpush(self._key, entry)

    def size(self) -> int:
        return int(self._redis.llen(self._key))

    def first(self) -> tuple[str, Callable[[], object]] | None:
        if (entry := self._redis.lindex(self._key, 0)) is None:
            return None
        return force_str(entry), partial(self._redis.lrem, self._key, 1, entry)


class Q2Source(SpoolingSource):
    name = SOURCE

    @contextmanager
    def open_spool(self) -> Iterator[_RedisSpool | None]:
        """Give Redis's spool, or None. Other brokers keep a message until it is recorded."""
        broker = None if Conf.ORM and not Conf.BROKER_CLASS else get_broker()
        yield _RedisSpool(broker) if hasattr(getattr(broker, "connection", None), "lrem") else None

    def find(self, task: str) -> Callable[..., Any] | None:
        return _with_signature(locate(task))

    def send(self, job: Outgoing) -> None:
        """Send a job. Its original package stays pickled until a cluster checks the signature."""
        outer = {
            "id": uuid4().hex,
            "name": job.ticket.origin,
            "func": NO_BRIDGE,
            "args": (),
            "kwargs": {},
            "started": timezone.now(),
            "ack_failure": True,
            SENT: {
                "task": job.task,
                "ticket": msgspec.to_builtins(job.ticket),
                "pickle": job.message["pickle"],
                "timeout": job.timeout,
            },
        }
        get_broker(job.queue).enqueue(SignedPackage.dumps(outer))


def locate(name: str) -> Callable[..., Any]:
    """Import a function by its name, as django-q2's worker does."""
    try:
        found = pydoc.locate(name)
    except Exception as error:
        cause = brief(error.__cause__ or error.__context__ or error)
        raise UnknownTask(f"{name} cannot be loaded: {cause}", reason=cause) from error
    if not callable(found):
        raise UnknownTask(f"{name} cannot be loaded: there is no such function.", reason="gone")
    return found


def open_sent(outer: Package) -> Package:
    """Return the original package from one that the outbox sent."""
    sent = outer[SENT]
    try:
        package: Package = pickle.loads(b64decode(sent["pickle"]))
    except Exception as error:
        raise unreadable(error) from error
    if isinstance(package["func"], str):  # The task may have been renamed.
        package["func"] = sent["task"]
    if sent["timeout"]:
        package["timeout"] = math.ceil(sent["timeout"])
    return package | {"ack_id": outer["ack_id"]}


def unreadable(error: Exception) -> UnknownTask:
    problem = f"Its message cannot be unpickled: {brief(error)}"
    return UnknownTask(problem, reason="cannot_unpickle")


def flatten(package: Package) -> None:
    """Turn a partial, a bound method or a callable object into a function and its arguments."""
    while True:
        given = package["func"]
        if isinstance(given, partial):
            package["func"], leading = given.func, given.args
            package["kwargs"] = given.keywords | package["kwargs"]
        elif inspect.ismethod(given) and not inspect.isclass(given.__self__):
            package["func"], leading = given.__func__, (given.__self__,)
        elif callable(given) and not hasattr(given, "__qualname__"):
            package["func"], leading = type(given).__call__, (given,)
        else:
            return
        package["args"] = (*leading, *package["args"])


def name_of(function: Any) -> str:
    if not callable(function):
        return str(function)
    return f"{getattr(function, '__module__', 'builtins')}.{function.__qualname__}"


def message_of(
    package: Package, name: str, ticket: Ticket, queue: str, deliveries: int = 1
) -> Message:
    # Pickle at once, because the task may change its arguments, and django-q2 removes the time-out.
    pickled = pickle.dumps({key: value for key, value in package.items() if key != "ack_id"})
    definition = read_definition(name, lambda: _definition_of(name, package["func"]))

    def seal() -> dict[str, str]:
        return {"pickle": b64encode(pickled).decode()}

    args, kwargs = package["args"], package["kwargs"]
    return Message(SOURCE, ticket, definition, queue, args, kwargs, seal, deliveries)


def _definition_of(name: str, given: Any) -> Definition:
    try:
        return define_bridged(name, _with_signature(given if callable(given) else locate(name)))
    except UnknownTask:
        return from_settings_alone(name)


def _with_signature(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function, or a stand-in if it has no signature, like some written in C."""
    with suppress(TypeError, ValueError):
        signature_of(function), hash(function)
        return function
    return _anything


def _anything(*args: Any, **kwargs: Any) -> None: ...
