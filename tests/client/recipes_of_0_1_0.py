"""The recipes that the docs of 0.1.0 gave, which projects have pasted."""

import atexit
import os
from contextlib import contextmanager
from functools import cache

import sentry_sdk
from opentelemetry import propagate, trace


class Sentry:
    @contextmanager
    def wrap(self, job):
        def scrub(event, hint):
            for part in "breadcrumbs", "threads", "extra":
                event.pop(part, None)
            for error in event.get("exception", {}).get("values", []):
                error["value"] = job.redact(error.get("value") or "")
                for frame in error.get("stacktrace", {}).get("frames", []):
                    frame.pop("vars", None)
            return event

        with sentry_sdk.isolation_scope() as scope:
            scope.set_tags({"task": job.task, "job_id": job.id, "attempt": job.attempt})
            scope.add_event_processor(scrub)
            try:
                yield
            except Exception as error:
                if job.is_final(error):
                    sentry_sdk.capture_exception(error)
                    sentry_sdk.flush(timeout=2)
                raise


def report_lost_job(dead_letter, **kwargs):
    if dead_letter.category in ("timeout", "worker_lost", "unknown_task"):
        event = {"level": "error", "message": f"{dead_letter.job.task}: {dead_letter.category}"}
        sentry_sdk.capture_event({**event, "tags": {"job_id": dead_letter.job.pk}})
        sentry_sdk.flush(timeout=2)


@cache
def flush_at_exit(pid):
    """A child does not run the exit hooks of the process that it was forked from."""
    if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        atexit.register(flush, 2000)


class Tracing:
    def capture(self, task):
        carrier = {}
        propagate.inject(carrier)
        return {"trace": carrier}

    @contextmanager
    def wrap(self, job):
        flush_at_exit(os.getpid())
        with trace.get_tracer("jobs").start_as_current_span(
            job.task,
            context=propagate.extract(job.metadata.get("trace", {})),
            kind=trace.SpanKind.CONSUMER,
            attributes={"job.id": job.id, "job.attempt": job.attempt},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Exception as error:
                span.set_status(trace.StatusCode.ERROR, type(error).__name__)
                span.set_attribute("job.final", job.is_final(error))
                raise
