"""Receivers of Celery's signals. They catch their own errors, which Celery would log unmasked."""

import secrets
from typing import Any

from celery import current_app, signals
from celery.app import trace
from kombu.utils.imports import symbol_by_name

from ... import errors
from ...core.conf import config
from ...maintenance import outbox
from .. import spool
from ..delivery import Start
from ..message import definition_without_function
from .internals import problem_with_names
from .received import HEADER, SOURCE, Received
from .request_mixin import RequestMixin, in_main_process
from .task_mixin import TaskMixin


@signals.before_task_publish.connect
def add_origin(headers: dict[str, Any] | None = None, **kwargs: Any) -> None:
    """Give each published message a unique origin, because a caller may reuse a task's id."""
    if headers and "id" in headers and HEADER not in headers:
        headers[HEADER] = {"origin": f"{headers['id']} {secrets.token_hex(4)}"}


@signals.worker_init.connect
def bridge_tasks(sender: Any, **kwargs: Any) -> None:
    """
    Add the mixins to every task, or stop the worker, which would run them unprotected.

    A system check would not do, because Celery ignores one that fails.
    """
    try:
        config()
        if problem := problem_with_names():
            raise RuntimeError(problem)
        _add_mixins(sender.app)
    except Exception as error:
        raise SystemExit(f"The django-deadletter bridge cannot start: {error}") from None


@signals.worker_process_init.connect
def bridge_tasks_after_spawn(**kwargs: Any) -> None:
    """Add the mixins in a child that was not forked, and so has imported its tasks anew."""
    for task in _add_mixins(current_app):
        task.__trace__ = trace.build_tracer(task.name, task, task.app.loader, app=task.app)


def _add_mixins(app: Any) -> list[Any]:
    """Give each task but Celery's own a subclass with our mixins. Return those that changed."""
    changed = []
    for name, task in app.tasks.items():
        if not name.startswith("celery.") and not isinstance(task, TaskMixin):
            own, request = type(task), symbol_by_name(task.Request)
            task.__class__ = type(own.__name__, (TaskMixin, own), {"__module__": own.__module__})
            task.Request = type(request.__name__, (RequestMixin, request), {})
            changed.append(task)
    return changed


@signals.worker_ready.connect
def send_replays(**kwargs: Any) -> None:
    with in_main_process("Replays could not be sent"):
        outbox.send()
    spool.watch(SOURCE)


@signals.task_revoked.connect
def cancel(sender: Any, request: Any, terminated: bool, expired: bool, **kwargs: Any) -> None:
    """Cancel a revoked or expired task's job. Somebody chose that, so it makes no dead letter."""
    received = Received.of(request)
    # A message that expired before its first run has no row, and there may be thousands.
    if received and (terminated or received.is_repeat or received.ticket.after is not None):
        with in_main_process(f"A revoked {sender.name} could not be recorded"):
            delivery = received.deliver(sender, request.args, request.kwargs)
            delivery.abandon("expired in Celery" if expired else "revoked in Celery", terminated)


@signals.task_unknown.connect
def record_unknown_task(message: Any, name: str, id: str, **kwargs: Any) -> None:
    """Make a dead letter of a message that Celery has discarded because it has no such task."""
    with in_main_process(f"A message of the unknown task {name!r} could not be recorded"):
        received, body = Received(message, id, name), message.payload
        given = (body.get("args", ()), body.get("kwargs", {})) if isinstance(body, dict) else body
        definition = definition_without_function(name)
        delivery = received.deliver_as(definition, given[0], given[1])
        if delivery.begin(look=received.is_repeat) is Start.RUN:
            problem = f"The Celery worker has no task {name!r}."
            delivery.fail(errors.UnknownTask(problem, reason="not_registered"))
