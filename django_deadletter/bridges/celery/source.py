"""Finds Celery's tasks, and sends a job's message back the way it came."""

from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import msgspec
from celery import current_app
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils.encoding import force_str
from kombu.entity import Queue
from kombu.messaging import Producer
from kombu.utils import json

from ...core.conf import cached_until_settings_change
from ...execution.logs import log_error
from ...policy.names import import_task_modules
from ...policy.sources import Outgoing
from ..spool import SpoolingSource
from .received import HEADER, NO_BRIDGE, SOURCE, function_of

# Seconds between the soft and the hard limit, when a person sets a replay's time-out.
_GRACE = 5
_NO_APP = "Your Celery app is not loaded in this process, so replays cannot be sent from it."
_HINT = "Import it in your project's __init__.py: `from .celery import app as celery_app`."


class _CelerySpool:
    """A durable queue. An entry that is read and not removed goes back when its channel closes."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self._queue = Queue(f"{current_app.conf.task_default_queue}-deadletter-spool")(channel)

    def put(self, entry: str) -> None:
        self._queue.queue_declare()
        Producer(self._channel).publish(entry, routing_key=self._queue.name, delivery_mode=2)

    def size(self) -> int:
        return int(self._queue.queue_declare().message_count)

    def first(self) -> tuple[str, Callable[[], object]] | None:
        message = self._queue.get(no_ack=False)
        return message and (force_str(message.body), message.ack)


class CelerySource(SpoolingSource):
    name = SOURCE

    @contextmanager
    def open_spool(self) -> Iterator[_CelerySpool | None]:
        # Import before reading `current_app`, or Celery's default app could replace one that
        # another thread is importing.
        import_task_modules()
        if check_app():
            yield None
            return
        # Open a new connection, because those in Celery's pool may be stale or copied by a fork.
        options = {"confirm_publish": True}
        with (
            current_app.connection_for_write(transport_options=options) as connection,
            connection.ensure_connection(max_retries=0).channel() as channel,
        ):
            yield _CelerySpool(channel)

    def find(self, task: str) -> Callable[..., Any] | None:
        _import_tasks()
        return function_of(current_app.tasks[task]) if task in current_app.tasks else None

    def send(self, job: Outgoing) -> None:
        if check_app():  # Celery's default app would aim at a broker on this host.
            raise ImproperlyConfigured(f"{_NO_APP} {_HINT}")
        message, conf = job.message, current_app.conf
        headers = json.loads(message["headers"]) | {
            HEADER: msgspec.to_builtins(job.ticket),
            # The message's own `eta` and `expires` are in the past by now.
            "eta": NO_BRIDGE,
            "expires": None,
            "retries": job.spent,
            "argsrepr": "()",
            "kwargsrepr": repr(job.shown),
        }
        if "task" in headers:  # The task may have been renamed.
            headers["task"] = job.task
        if job.timeout:
            headers["timelimit"] = [job.timeout + _GRACE, job.timeout]
        exchange, key = message["exchange"], message["routing_key"]
        queues = current_app.amqp.queues.values()
        with current_app.producer_or_acquire() as producer:
            producer.publish(
                b64decode(message["body"]),
                content_type=message["content_type"],
                content_encoding=message["content_encoding"],
                compression=headers.pop("compression", None),
                headers=headers,
                exchange=exchange,
                routing_key=key,
                # Declare the queues, because a broker that was emptied has forgotten them.
                declare=[
                    q
                    for q in queues
                    if (q.exchange.name == exchange if exchange else q.name == key)
                ],
                retry=conf.task_publish_retry,
                retry_policy=conf.task_publish_retry_policy,
                # A message without a priority would otherwise get 0.
                **{"priority": None} | message["properties"],
            )


@cached_until_settings_change
def _import_tasks() -> None:
    """Import Celery's tasks without its loader, which runs the checks that may have called this."""
    import_task_modules()
    for module in (*current_app.conf.imports, *current_app.conf.include):
        try:
            import_module(module)
        except Exception as error:
            log_error(f"Celery's module {module} could not be imported", error)


def check_app(**kwargs: Any) -> list[checks.CheckMessage]:
    if current_app.main == "default" and not current_app.conf.broker_url:
        return [checks.Warning(_NO_APP, _HINT, id="django_deadletter.W004")]
    return []
