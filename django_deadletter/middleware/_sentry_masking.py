"""Masks a job's secrets in what the SDK sends from inside its handler: events, logs and spans."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from sentry_sdk.utils import safe_repr

from ..client.context import CurrentJob, from_secrets, job_here
from ..payloads.redaction import MASK, Redactor

# The parts of an event, a log and a span that can hold text from a project's code.
_TEXTS = {
    *("exception", "threads", "stacktrace", "breadcrumbs", "message", "logentry", "extra", "tags"),
    *("contexts", "user", "request", "spans", "fingerprint", "name", "body", "attributes"),
}
# The SDK's own values. A short secret, or the pattern of a card number, could match one by chance.
_KEPT = {"trace_id", "span_id", "parent_span_id", "timestamp", "start_timestamp", "lineno"}
_DEEPEST = 12


def mask_event(job: CurrentJob, event: Any, hint: Any) -> Any:
    redactor = from_secrets(job, _redactor)  # Each query of the handler may come here.
    return event | {part: _masked(event[part], redactor) for part in _TEXTS & event.keys()}


def mask_logs_and_spans(options: dict[str, Any]) -> None:
    """Put the masking before a client's own callbacks, because no scope's processor sees these."""
    for name in "before_send_log", "before_send_span":
        if not isinstance(options.get(name), _BeforeSend):
            options[name] = _BeforeSend(options.get(name))


class _BeforeSend(NamedTuple):
    projects_own: Callable[[Any, Any], Any] | None

    def __call__(self, item: Any, hint: Any) -> Any:
        if job := job_here():
            item = mask_event(job, item, hint)
        return self.projects_own(item, hint) if self.projects_own else item


def _redactor(job: CurrentJob) -> Redactor:
    return job._redactor()


def _masked(value: Any, redactor: Redactor, depth: int = 0) -> Any:
    if value is None or isinstance(value, bool | datetime):
        return value
    if depth > _DEEPEST:
        return MASK
    if isinstance(value, dict):
        # A frame's variables are dropped whole, as they hold secrets that no job was told of.
        return {
            name: _masked_item(name, item, redactor, depth + 1)
            for name, item in value.items()
            if not (name == "vars" and "lineno" in value)
        }
    if isinstance(value, list | tuple):
        return [_masked(item, redactor, depth + 1) for item in value]
    if isinstance(value, int | float):
        return MASK if redactor.is_echoed_in(str(value)) else value
    return redactor.text(value if isinstance(value, str) else safe_repr(value))


def _masked_item(name: Any, item: Any, redactor: Redactor, depth: int) -> Any:
    if name in _KEPT:
        return item
    return MASK if redactor.hides(str(name)) else _masked(item, redactor, depth)
