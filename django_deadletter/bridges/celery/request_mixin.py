"""The part of the Celery bridge that works in the worker's main process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from billiard import einfo
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.utils.saferepr import saferepr
from django.db import connections

from ... import errors
from ...payloads.envelopes import likeness
from .. import faults
from ..message import Unreadable, widen_secret_args
from .received import HEADER, NO_BRIDGE, Received, definition_of


@contextmanager
def in_main_process(what: str) -> Iterator[None]:
    """Log any error in the block, and close its connections, because the main process forks."""
    with faults.contained(what):
        try:
            yield
        finally:
            connections.close_all()


class RequestMixin:
    """Passes each message on to its task, and records losses. It is mixed into each `Request`."""

    def __init__(self, message: Any, *args: Any, **options: Any) -> None:
        # Celery copies headers to whatever it makes from this request, such as a replacement.
        headers = {**(options.get("headers") or message.headers or {})}
        headers.pop(HEADER, None)
        if headers.get("eta") == NO_BRIDGE:
            headers["eta"] = None
        with faults.contained("A message's arguments could not be masked"):
            headers |= _masked_reprs(options["task"], message, options)
        super().__init__(message, *args, **options | {"headers": headers})  # type: ignore[call-arg]
        request: Any = self
        with faults.contained(f"A message of {request.type} goes unrecorded"):
            received = Received(message, request.id, request.type)
            # Of a request's parts, only the properties reach the task and go no further.
            request.request_dict["properties"] = {**message.properties, HEADER: received}

    def cancel(self, *args: Any, **options: Any) -> Any:
        """Record a task that a cold shutdown ends, whose acknowledged message will not return."""
        request: Any = self
        result = super().cancel(*args, **options)  # type: ignore[misc]
        received = request.request_dict["properties"].get(HEADER)
        # A pool of threads cannot stop a task, which then reports its own end.
        was_stopped = request.time_start and request.worker_pid != os.getpid()
        if received and was_stopped and not request.task.acks_late:
            with in_main_process(f"The loss of {request.type} could not be recorded"):
                loss = errors.WorkerLost("Its worker was shut down cold.", reason="cold_shutdown")
                received.deliver(request.task, request.args, request.kwargs).lose(loss, False)
        return result

    def on_timeout(self, soft: bool, timeout: float) -> Any:
        if not soft:
            _record_loss(self, TimeLimitExceeded(timeout))
        return super().on_timeout(soft, timeout)  # type: ignore[misc]

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> Any:
        # With `return_ok`, the process that ran the task has recorded the failure.
        if not options.get("return_ok"):
            error = exc_info.exception
            is_wrapped = isinstance(error, einfo.ExceptionWithTraceback)
            _record_loss(self, error.exc if is_wrapped else error)
        return super().on_failure(exc_info, *args, **options)  # type: ignore[misc]


def _record_loss(request: Any, error: BaseException) -> None:
    """Record a crash or a hard time-out before Celery acts, so a redelivery finds it recorded."""
    received = request.request_dict["properties"].get(HEADER)
    is_timeout = isinstance(error, TimeLimitExceeded)
    if not received or not (is_timeout or isinstance(error, WorkerLostError | SystemExit)):
        return
    with in_main_process(f"The loss of {request.type} could not be recorded"):
        was_stopped = request._already_revoked or request._already_cancelled
        if was_stopped or getattr(request, "_is_reported", False):
            return
        request._is_reported = True
        if not is_timeout and getattr(request, "_success_was_stored", bool)():
            return
        loss: errors.JobError = errors.WorkerLost(str(error), reason="process_died")
        if isinstance(error, SystemExit):
            loss = errors.WorkerLost("The task exited its process.", reason="process_died")
        elif is_timeout:
            message = f"It overran Celery's hard time limit of {error.args[0]} s."
            loss = errors.Timeout(message, reason="hard_time_limit")
        # For the retry that `retry_on_worker_lost` makes.
        ticket = msgspec.structs.replace(received.ticket, after=None)
        request.request_dict[HEADER] = msgspec.to_builtins(ticket)
        delivery = received.deliver(request.task, request.args, request.kwargs)
        delivery.lose(loss, _will_be_redelivered(request, is_timeout))


def _will_be_redelivered(request: Any, is_timeout: bool) -> bool:
    task = request.task
    if is_timeout:
        is_acked = getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout)
        return bool(task.acks_late and not is_acked)
    if getattr(task, "retry_on_worker_lost", False):
        retries = request.request_dict.get("retries") or 0
        return task.max_retries is None or retries < task.max_retries
    return bool(task.acks_late and task.reject_on_worker_lost)


def _masked_reprs(task: Any, message: Any, options: dict[str, Any]) -> dict[str, str]:
    """Return masked arguments for Celery's logs and events, if the task has `secret_args`."""
    definition = definition_of(task)
    if not (definition.policy.secret_args or isinstance(definition, Unreadable)):
        return {}
    args, kwargs, _ = options["body"] if options.get("decoded") else message.payload
    definition = widen_secret_args(definition, args, kwargs)
    arguments, _ = likeness(args, kwargs, definition.positional_names)
    shown = definition.redactor(arguments).value(arguments.by_name(), 1000)
    return {"argsrepr": "()", "kwargsrepr": saferepr(shown, 1024)}
