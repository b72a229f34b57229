"""Celery's signals. Its dispatcher logs what a receiver raises, but with no secret masked."""

import secrets
from typing import Any

from celery import current_app, signals
from celery.app.trace import build_tracer
from kombu.utils.imports import symbol_by_name

from ... import errors
from ...core.conf import config
from ...maintenance import outbox
from ...policy.definitions import from_settings_alone
from .. import spool
from ..delivery import Start
from ..message import read_definition
from .received import HEADER, SOURCE, Received
from .running import Running
from .watching import Watching, in_main_process


@signals.before_task_publish.connect
def stamp(headers: dict[str, Any] | None = None, **kwargs: Any) -> None:
    """A task's id is not enough to know a message by, because a caller may use one again."""
    if headers and "id" in headers and HEADER not in headers:
        headers[HEADER] = {"origin": f"{headers['id']} {secrets.token_hex(4)}"}


@signals.worker_init.connect
def adopt_tasks(sender: Any, **kwargs: Any) -> None:
    """Stop a worker that would run its tasks unprotected. Celery ignores failed system checks."""
    try:
        config()
        _adopt(sender.app)
    except Exception as error:
        raise SystemExit(f"The django-deadletter bridge cannot start: {error}") from None


@signals.worker_process_init.connect
def adopt_tasks_after_spawn(**kwargs: Any) -> None:
    """A child that was not forked has imported its tasks anew, and already traced them."""
    for task in _adopt(current_app):
        task.__trace__ = build_tracer(task.name, task, task.app.loader, app=task.app)


def _adopt(app: Any) -> list[Any]:
    """Whatever its base class, each task gets a subclass of it. Celery's own are left alone."""
    adopted = []
    for name, task in app.tasks.items():
        if not name.startswith("celery.") and not isinstance(task, Running):
            own, request = type(task), symbol_by_name(task.Request)
            task.__class__ = type(own.__name__, (Running, own), {"__module__": own.__module__})
            task.Request = type(request.__name__, (Watching, request), {})
            adopted.append(task)
    return adopted


@signals.worker_ready.connect
def send_replays(**kwargs: Any) -> None:
    with in_main_process("Replays could not be sent"):
        outbox.send()
    spool.watch(SOURCE)


@signals.task_revoked.connect
def cancel(sender: Any, request: Any, terminated: bool, expired: bool, **kwargs: Any) -> None:
    """Both are somebody's decision, so neither makes a dead letter."""
    received = Received.of(request)
    # One that has expired on its first delivery has no row, and there may be thousands.
    if received and (terminated or received.is_repeat or received.ticket.after is not None):
        with in_main_process(f"A revoked {sender.name} could not be recorded"):
            delivery = received.deliver(sender, request.args, request.kwargs)
            delivery.abandon("expired in Celery" if expired else "revoked in Celery", terminated)


@signals.task_unknown.connect
def keep_unknown(message: Any, name: str, id: str, **kwargs: Any) -> None:
    """Celery has just thrown the message away."""
    with in_main_process(f"A message of the unknown task {name!r} could not be recorded"):
        received, body = Received(message, id, name), message.payload
        given = (body.get("args", ()), body.get("kwargs", {})) if isinstance(body, dict) else body
        definition = read_definition(name, lambda: from_settings_alone(name))
        delivery = received.deliver_as(definition, given[0], given[1])
        if delivery.begin(look=received.is_repeat) is Start.RUN:
            problem = f"The Celery worker has no task {name!r}."
            delivery.fail(errors.UnknownTask(problem, reason="not_registered"))
