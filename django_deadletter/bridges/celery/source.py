"""Finding Celery's tasks, and sending a job's message back the way it came."""

from base64 import b64decode
from collections.abc import Callable
from importlib import import_module
from typing import Any

import msgspec
from celery import current_app
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from kombu.utils import json

from ...conf import cached_until_settings_change
from ...policy.names import import_task_modules
from ...sources import Outgoing, Source
from ...worker.logs import log_error
from .received import HEADER, NO_BRIDGE, SOURCE, function_of

# Between the soft and the hard limit, when a person sets a replay's time-out.
_GRACE = 5
_NO_APP = "Your Celery app is not loaded in this process, so replays cannot be sent from it."
_HINT = "Import it in your project's __init__.py: `from .celery import app as celery_app`."


class CelerySource(Source):
    name = SOURCE

    def find(self, task: str) -> Callable[..., Any] | None:
        _import_tasks()
        return function_of(current_app.tasks[task]) if task in current_app.tasks else None

    def send(self, job: Outgoing) -> None:
        if check_app():  # Celery's stand-in would aim at a broker on this host.
            raise ImproperlyConfigured(f"{_NO_APP} {_HINT}")
        message, conf = job.message, current_app.conf
        headers = json.loads(message["headers"]) | {
            HEADER: msgspec.to_builtins(job.ticket),
            # Its own two are in the past by now.
            "eta": NO_BRIDGE,
            "expires": None,
            "retries": job.spent,
            "argsrepr": "()",
            "kwargsrepr": repr(job.shown),
        }
        if "task" in headers:  # It may have been renamed.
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
                # A broker that was emptied has forgotten them.
                declare=[
                    q
                    for q in queues
                    if (q.exchange.name == exchange if exchange else q.name == key)
                ],
                retry=conf.task_publish_retry,
                retry_policy=conf.task_publish_retry_policy,
                # Without one of its own it would get 0.
                **{"priority": None} | message["properties"],
            )


@cached_until_settings_change
def _import_tasks() -> None:
    """Not through Celery's loader, which runs the system checks that may have called this."""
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
