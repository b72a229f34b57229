"""The part of the Celery bridge that works in the process that runs a task."""

import os
from datetime import datetime
from typing import Any

import msgspec
from celery.backends.base import DisabledBackend
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry, SoftTimeLimitExceeded
from celery.states import READY_STATES

from ... import errors
from ...policy.classification import cause_chain
from .. import faults
from ..delivery import Delivery, Start
from .received import HEADER, Received, definition_of


class TaskMixin:
    """Runs each message through a `Delivery`. It is mixed into every task's class."""

    request: Any
    name: str

    def before_start(self, *args: Any) -> None:
        """Put off the task's hook until `__call__`, where a duplicate skips it and errors count."""
        if not Received.of(self.request):
            super().before_start(*args)  # type: ignore[misc]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        request = self.request
        if not (received := Received.of(request)) or getattr(request, "_is_bridged", False):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        request._is_bridged = True

        def run(*args: Any, **kwargs: Any) -> Any:
            if received.ticket.is_sent:  # A retry is made from these, and keeps a person's edits.
                request.args, request.kwargs = list(args), kwargs
            super(TaskMixin, self).before_start(request.id, args, kwargs)  # type: ignore[misc]
            returned = super(TaskMixin, self).__call__(*args, **kwargs)  # type: ignore[misc]
            if received.retry and definition_of(self).policy.atomic:
                raise received.retry  # To return would commit the job as a success.
            return returned

        # If this fails, so does the task: without its delivery it would run unprotected.
        delivery = received.deliver(self, args, kwargs)
        if delivery.begin(look=received.is_repeat) is not Start.RUN:
            if delivery.is_duplicate:
                _revoke_duplicate(self)
            raise Ignore
        try:
            returned = delivery.run(run)
        except errors.ClaimLost:
            delivery.let_go()
            raise Ignore from None
        except Exception as error:
            _record_outcome(delivery, received, error)
            raise
        except BaseException as error:
            # A pool with no children reports no exit.
            if type(error) is SystemExit and received.main_pid == os.getpid():
                _record_outcome(delivery, received, error)
            delivery.let_go()  # Otherwise the main process reports it.
            raise
        _record_outcome(delivery, received, None)
        return returned

    def retry(self, *args: Any, **options: Any) -> Any:
        received = Received.of(self.request)
        if not received or not received.delivery:
            return super().retry(*args, **options)  # type: ignore[misc]
        headers = options.get("headers") or self.request.as_execution_options()["headers"] or {}
        options["headers"] = {
            **headers,
            HEADER: msgspec.to_builtins(received.delivery.next_ticket()),
        }
        # Note the retry here, because the task may catch it or ask for it not to be raised.
        try:
            received.retry = super().retry(*args, **options)  # type: ignore[misc]
        except Retry as retry:
            received.retry = retry
            raise
        return received.retry


def _revoke_duplicate(task: Any) -> None:
    """Give a dropped message a final state, or its caller and its chord would wait for ever."""
    backend, request = task.backend, task.request
    with faults.contained(f"A duplicate of {task.name} could not be marked as revoked"):
        # Its caller may have used the first message's id again, whose result has to stay.
        if isinstance(backend, DisabledBackend) or backend.get_state(request.id) in READY_STATES:
            return
        reason = "a task with its idempotency key has succeeded"
        backend.mark_as_revoked(request.id, reason, request, store_result=not task.ignore_result)


def _record_outcome(delivery: Delivery, received: Received, error: BaseException | None) -> None:
    with faults.contained("The outcome of a Celery task could not be recorded"):
        if isinstance(retry := received.retry, Retry):
            if call := retry.sig:
                delivery.successor = received.with_arguments(
                    delivery.message, call.args, call.kwargs
                )
            _fail(delivery, retry.exc or retry.__context__ or retry, _seconds_until(retry.when))
        elif error is None or isinstance(error, Ignore):
            delivery.succeed()
        elif isinstance(error, Reject) and error.requeue:
            if delivery.claim:
                _fail(delivery, error, 0.0)
        elif isinstance(error, MaxRetriesExceededError):
            _fail(delivery, error.__context__ or error)
        else:
            _fail(delivery, error)


def _fail(delivery: Delivery, error: BaseException, retry_in: float | None = None) -> None:
    known: errors.JobError | None = None
    if any(isinstance(link, SoftTimeLimitExceeded) for link in cause_chain(error)):
        known = errors.Timeout(reason="soft_time_limit")
    elif isinstance(error, Retry | MaxRetriesExceededError):
        known = errors.Transient(reason="it asked for a retry")
    elif isinstance(error, Reject):  # Such as a retry that could not be published.
        if isinstance(error.reason, BaseException):
            return _fail(delivery, error.reason, retry_in)
        known = errors.JobError(reason=f"rejected: {error.reason}")
    return delivery.fail(error, retry_in, known)


def _seconds_until(when: Any) -> float:
    if isinstance(when, datetime):
        return (when - datetime.now(when.tzinfo)).total_seconds()
    return float(when) if isinstance(when, int | float) else 0.0
