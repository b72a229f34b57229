"""
Let a form that is sent twice act once.

Every action writes an audit entry in the transaction of its change. That entry carries the form's
key, so a second one with the same key can be refused, and its whole transaction with it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta

from django.db.models.functions import Now

from ..models import AuditEvent
from . import db


class Repeated(Exception):
    """Another request has carried out this form, and wrote this audit entry."""

    def __init__(self, event: AuditEvent) -> None:
        self.event = event


@dataclass
class Submission:
    """One request that sends a form."""

    # The same for each request that sends this form with these values. Empty if that is unknown.
    key: str
    # For how long after the first request another one counts as its repeat.
    window: timedelta
    # The first audit entry that this request wrote.
    event: AuditEvent | None = None

    def recorded(self) -> AuditEvent | None:
        """Return the audit entry of the request that carried out this form, if one has."""
        recent = AuditEvent.objects.filter(at__gte=Now() - self.window)
        return recent.filter(details__form=self.key).order_by("at").first() if self.key else None


_current: ContextVar[Submission | None] = ContextVar("submission", default=None)


@contextmanager
def carrying_out(submission: Submission) -> Iterator[None]:
    token = _current.set(submission)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def noting_first_entry() -> Iterator[Submission]:
    """Learn the first audit entry of a command, which has no form and so is never a repeat."""
    with carrying_out(submission := Submission(key="", window=timedelta())):
        yield submission


def save(event: AuditEvent) -> None:
    """Save a new audit entry, or raise `Repeated` if the form at hand has one already."""
    submission = _current.get()
    if submission is None or submission.event:
        event.save()
        return
    if submission.key:
        db.lock_name(f"form {submission.key}")
        if earlier := submission.recorded():
            raise Repeated(earlier)
        event.details = {**event.details, "form": submission.key}
    event.save()
    submission.event = event
