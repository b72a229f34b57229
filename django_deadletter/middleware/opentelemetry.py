"""Producer and consumer spans for jobs, by OpenTelemetry's conventions for messaging."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, propagate, trace

from ..client.context import CurrentJob
from ..core.compat import Task
from ..execution.failures import describe
from ._attempts import FLUSH_SECONDS, SYSTEM, as_failure, at_exit

__all__ = ["OpenTelemetryMiddleware"]

_KEY = "opentelemetry"


class OpenTelemetryMiddleware:
    """Makes each attempt a span in the trace that enqueued its job."""

    def __init__(self) -> None:
        self._tracer = trace.get_tracer(SYSTEM)

    def capture(self, task: "Task[Any, Any]") -> dict[str, Any]:
        at_exit(_flush)
        carrier: dict[str, str] = {}
        with self._tracer.start_as_current_span(
            f"send {task.module_path}",
            kind=trace.SpanKind.PRODUCER,
            attributes=_attributes("send", task.module_path, task.queue_name),
        ):
            propagate.inject(carrier)
        return {_KEY: {"carrier": carrier, "queue": task.queue_name}} if carrier else {}

    @contextmanager
    def wrap(self, job: CurrentJob) -> Iterator[None]:
        at_exit(_flush)
        sent = job.metadata.get(_KEY, {})
        # The whole context is attached, and not only its span, so that baggage is passed on.
        token = context.attach(propagate.extract(sent.get("carrier", {})))
        producer = trace.get_current_span().get_span_context()
        try:
            with self._tracer.start_as_current_span(
                f"process {job.task}",
                kind=trace.SpanKind.CONSUMER,
                links=[trace.Link(producer)] if producer.is_valid else [],
                attributes={
                    **_attributes("process", job.task, sent.get("queue")),
                    "messaging.message.id": job.id or "",
                    f"messaging.{SYSTEM}.attempt": job.attempt,
                },
                # The SDK would record the error's text with its secrets.
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                try:
                    yield
                except BaseException as error:
                    if span.is_recording():
                        _record(span, job, error)
                    raise
        finally:
            context.detach(token)


def _attributes(operation: str, task: str, queue: str | None) -> dict[str, str]:
    return {
        "messaging.system": SYSTEM,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        f"messaging.{SYSTEM}.task": task,
        **({"messaging.destination.name": queue} if queue else {}),
    }


def _record(span: trace.Span, job: CurrentJob, error: BaseException) -> None:
    """Record a failure in the scrubbed words that its job's history gets."""
    if not (known := as_failure(job, error)):
        return
    failure = describe(job.task, error, known, job._redactor())
    error_type = failure.error_type.removeprefix("builtins.")
    span.set_status(trace.StatusCode.ERROR, failure.reason)
    span.set_attributes(
        {"error.type": error_type, f"messaging.{SYSTEM}.category": failure.category}
    )
    span.add_event(
        "exception",
        {
            "exception.type": error_type,
            "exception.message": failure.message,
            "exception.stacktrace": failure.traceback,
        },
    )


def _flush() -> None:
    # Only the SDK's provider has this method. A project may have installed the API alone.
    if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        flush(FLUSH_SECONDS * 1000)
