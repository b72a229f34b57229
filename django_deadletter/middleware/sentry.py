"""Reports each dead job to Sentry, and continues traces through jobs. For sentry-sdk 2 and 3."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from uuid import uuid4

import sentry_sdk
from sentry_sdk.scope import add_global_event_processor

from ..client import enqueuer, middleware
from ..client.context import CurrentJob
from ..core.compat import Task
from ..execution.logs import logger
from ..models import Attempt, DeadLetter
from ..payloads import encoding
from ..signals import job_dead
from . import _sentry_event, _sentry_masking
from ._attempts import FLUSH_SECONDS, SYSTEM, as_failure, at_exit

__all__ = ["SentryMiddleware"]

_KEY = "sentry"
# The two major versions start a trace with different functions, so neither's types fit.
_sdk: Any = sentry_sdk


class SentryMiddleware:
    """
    Gives each attempt a scope and a span of its own, and sends one event for each death.

    The event is made from the stored attempt and not from the exception. So a crash or a time-out
    is reported like any other failure, and the event holds only text that has been scrubbed.
    """

    def __init__(self) -> None:
        job_dead.connect(self._report)

    def capture(self, task: "Task[Any, Any]") -> dict[str, Any]:
        if not sentry_sdk.is_initialized():
            return {}
        headers = {}
        # Elsewhere the trace is as old as the process, and all its ticks would share it.
        if _tracing().get_current_span() or enqueuer.current(""):
            headers = dict(sentry_sdk.get_current_scope().iter_trace_propagation_headers())
        return {_KEY: {"headers": headers, "queue": task.queue_name}}

    @contextmanager
    def wrap(self, job: CurrentJob) -> Iterator[None]:
        if not sentry_sdk.is_initialized():
            yield
            return
        at_exit(_flush)
        _sentry_masking.mask_logs_and_spans(sentry_sdk.get_client().options)
        raised = None
        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            scope.set_tags({"task": job.task, "job_id": job.id, "attempt": str(job.attempt)})
            scope.add_event_processor(partial(_sentry_masking.mask_event, job))
            with _start_span(job):
                try:
                    yield
                except BaseException as error:
                    if as_failure(job, error):
                        raise
                    raised = error
        if raised:  # It is raised outside the span, which would take a skip for an error.
            raise raised

    def _enter_worker(self) -> None:
        """Put the worker in an unsampled trace, or each of its own queries would be a root span."""
        if _streams_spans():
            _tracing().continue_trace({"sentry-trace": f"{uuid4().hex}-{uuid4().hex[:16]}-0"})

    def _report(self, dead_letter: DeadLetter, attempt: int, **kwargs: Any) -> None:
        # A test that changes the settings may leave an earlier instance connected.
        if self not in middleware.instances() or not sentry_sdk.is_initialized():
            return
        job = dead_letter.job
        # Middleware does not apply to another queue's job, whose own worker reports its errors.
        if job.is_brokered:
            return
        if not (died := Attempt.objects.filter(job=job, number=attempt).first()):
            return
        event, headers = _sentry_event.of_death(dead_letter, died), {}
        with suppress(Exception):  # The job may have died because its key is gone.
            headers = encoding.load(job.metadata)[_KEY]["headers"]
        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            current = sentry_sdk.get_current_scope()
            current.span = None  # The SDK wraps a signal's receiver in a span of another trace.
            current.generate_propagation_context(headers)
            _sdk.capture_event(event)
        # The signal counts as delivered on return, and the SDK's queue holds only 100 events.
        _flush()


@add_global_event_processor
def _drop_logged_outcomes(event: Any, hint: Any) -> Any:
    """Drop the event that sentry-sdk 2 makes of the worker's line "Job 7 is dead"."""
    record = hint.get("log_record")
    return None if record and record.name == logger.name and hasattr(record, "outcome") else event


def _start_span(job: CurrentJob) -> Any:
    """Return the root span of an attempt, in the trace that enqueued its job."""
    sent = job.metadata.get(_KEY, {})
    headers, origin = sent.get("headers", {}), f"auto.queue.{SYSTEM}"
    attributes = {
        "messaging.system": SYSTEM,
        "messaging.message.id": job.id,
        "messaging.message.retry.count": job.attempt - 1,
        **({"messaging.destination.name": sent["queue"]} if sent else {}),
    }
    if _streams_spans():
        _sdk.traces.continue_trace(headers)
        attributes |= {"sentry.op": "queue.process", "sentry.origin": origin}
        attributes["sentry.segment.name.source"] = "task"
        return _sdk.traces.start_span(job.task, attributes, parent_span=None)
    span = _sdk.continue_trace(headers, "queue.process", job.task, source="task", origin=origin)
    span.set_status("ok")
    for name, value in attributes.items():
        span.set_data(name, value)
    return _sdk.start_transaction(span)


def _tracing() -> Any:
    return _sdk.traces if _streams_spans() else _sdk


def _streams_spans() -> bool:
    """Return whether the SDK sends single spans, as version 3 does, and not transactions."""
    is_chosen = sentry_sdk.get_client().options.get("trace_lifecycle") == "stream"
    return is_chosen or not sentry_sdk.VERSION.startswith("2.")


def _flush() -> None:
    sentry_sdk.flush(timeout=FLUSH_SECONDS)
