"""A Celery message as the worker's main process received it."""

import os
import re
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
from django.utils.crypto import salted_hmac
from kombu import serialization
from kombu.utils import json

from ...policy.definitions import Definition, define_bridged
from ...policy.sources import Ticket
from ..delivery import Delivery, Message
from ..message import read_definition

SOURCE = "celery"
# The header that carries a `Ticket`.
HEADER = "deadletter"
# The outbox sends this as the `eta`, so a worker without the bridge refuses to run it unclaimed.
NO_BRIDGE = f"this worker needs {__package__} in INSTALLED_APPS"
_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode")
# Headers that a broker adds on the way, which are not sent again.
_NOT_REPEATED = ("redelivered", "x-death", "x-first-death", "x-last-death", "x-delivery")
# On RabbitMQ's quorum queues, a countdown is written in binary before the routing key.
_DELAY = re.compile(r"^([01]\.){28}")


class Received:
    """
    A message's raw parts. Celery pickles it for the process that runs the task.

    The body is kept as it came, because a task may change the arguments that it is given.
    """

    # Set by `deliver`.
    delivery: Delivery | None = None
    # The `Retry` that the task has asked for.
    retry: Any = None

    def __init__(self, message: Any, task_id: str, name: str) -> None:
        self.main_pid = os.getpid()
        self.headers = dict(message.headers or {})
        self.body = message.body
        self.content = message.content_type, message.content_encoding
        self.properties = {k: v for k, v in message.properties.items() if k in _PROPERTIES}
        route = message.delivery_info or {}
        self.exchange = route.get("exchange") or ""
        self.routing_key = route.get("routing_key") or ""
        try:
            self.ticket = msgspec.convert(self.headers.get(HEADER), Ticket)
        except msgspec.ValidationError:
            # A producer may reuse an id. The digest is keyed, because an origin is shown.
            digest = salted_hmac(f"{HEADER} {name}", self.body, algorithm="sha256").hexdigest()
            self.ticket = Ticket(f"{task_id} {digest[:8]}")
        is_redelivered = bool(route.get("redelivered"))
        if is_redelivered and not self.ticket.must_claim:
            # An earlier delivery may have added an attempt to the job. A replay never starts twice.
            self.ticket = msgspec.structs.replace(self.ticket, after=None)
        self.is_repeat = is_redelivered or bool(self.headers.get("retries"))

    @staticmethod
    def of(request: Any) -> "Received | None":
        """Return a request's message, or None for a task that is called directly or eagerly."""
        found = (request.properties or {}).get(HEADER)
        return found if isinstance(found, Received) else None

    def deliver(self, task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Delivery:
        definition = definition_of(task)
        deliveries = definition.policy.max_attempts["worker_lost"] if task.acks_late else 1
        if getattr(task, "retry_on_worker_lost", False) and task.max_retries is not None:
            deliveries = task.max_retries + 1
        return self.deliver_as(definition, args, kwargs, deliveries)

    def deliver_as(
        self,
        definition: Definition,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        deliveries: int = 1,
    ) -> Delivery:
        queue = _DELAY.sub("", self.routing_key) or self.exchange
        self.delivery = Delivery(
            Message(SOURCE, self.ticket, definition, queue, args, kwargs, self._seal, deliveries)
        )
        return self.delivery

    def with_arguments(
        self, message: Message, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Message:
        """Return the same message with a retry's arguments."""

        def seal() -> dict[str, Any]:
            old = serialization.loads(self.body, *self.content)
            named = {"args": args, "kwargs": kwargs}
            new = old | named if isinstance(old, dict) else (args, kwargs, *old[2:])
            serializer = serialization.registry.type_to_name[self.content[0]]
            return self._seal(serialization.dumps(new, serializer)[2])

        return replace(message, args=args, kwargs=kwargs, seal=seal)

    def _seal(self, other_body: str | bytes | None = None) -> dict[str, Any]:
        body = other_body or self.body
        body = body.encode() if isinstance(body, str) else body
        headers = {k: v for k, v in self.headers.items() if not k.startswith(_NOT_REPEATED)}
        return {
            "body": b64encode(body).decode(),
            "content_type": self.content[0],
            "content_encoding": self.content[1],
            "headers": json.dumps(headers),
            "properties": self.properties,
            "exchange": self.exchange,
            "routing_key": self.routing_key,
        }


def function_of(task: Any) -> Callable[..., Any]:
    """Return a task's function, without the wrapper that `autoretry_for` puts around it."""
    return getattr(task, "_orig_run", task.run)  # type: ignore[no-any-return]


def definition_of(task: Any) -> Definition:
    return read_definition(task.name, lambda: define_bridged(task.name, function_of(task)))
