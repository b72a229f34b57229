"""The event that a dead job waited for in vain: whether it has come since, and supplying it."""

from dataclasses import dataclass
from datetime import datetime

from django.db.models import F, QuerySet
from django.utils.translation import gettext as _

from ..errors import Category
from ..models import AuditEvent, DeadLetter, Effect, Event, Job
from ..store import db, entries, events
from ..store.dead_letters import replays
from . import auditing, roles
from .exceptions import Refused
from .settle import effects_in_doubt


@dataclass(frozen=True)
class Awaited:
    # The event's name as people may see it.
    name: str
    digest: str
    # None while it has not come.
    sent_at: datetime | None

    def other_jobs(self) -> QuerySet[Job]:
        """Return the jobs that wait for it now, and that it would wake."""
        waits = Effect.objects.filter(state=Effect.State.WAITING, event=self.digest)
        return Job.objects.filter(pk__in=waits.values("job_id"), finished_at=None)


def awaited(letter: DeadLetter) -> Awaited | None:
    """Return the event that an open dead letter's job died of, if a replay would still take it."""
    if (letter.category, letter.state) != (Category.WAIT_EXPIRED, DeadLetter.State.OPEN):
        return None
    waits = entries.reopenable([letter.job_id]).filter(kind=Effect.Kind.EVENT)
    if not (wait := waits.first()) or not (wait.event and wait.event_name):
        return None
    sent_at = Event.objects.filter(digest=wait.event).values_list("sent_at", flat=True).first()
    return Awaited(wait.event_name, wait.event, sent_at)


def supply(letter: DeadLetter, value: str, *, user: roles.User, reason: str) -> AuditEvent:
    """Send that event, with a value that a person typed as JSON, or none. This replays nothing."""
    roles.require(user, roles.SETTLE, [letter.pk])
    reason = auditing.checked_reason(reason, [letter.pk])
    text = effects_in_doubt.typed_json(value.strip() or "null", letter.job_id, _("The value"))
    with db.transaction():
        replays.lock_open([letter.pk])
        current = (row := replays.letters([letter.pk])).first()
        if not current or current.revision != letter.revision or not (event := awaited(current)):
            raise Refused(_("Nothing was sent, because a replay would not wait for an event."))
        if not roles.covers(user, roles.SETTLE, event.other_jobs(), "pk"):
            raise Refused(_("Nothing was sent, because jobs outside your permission wait for it."))
        if not events.send(event.digest, text):
            raise Refused(_("The event has come meanwhile, and its own value stays."))
        row.update(revision=F("revision") + 1)
        # The value stays out, because the log is kept for years and cannot be corrected.
        return auditing.record_for_letter(
            AuditEvent.Action.SEND_EVENT, letter, user, reason, with_value=text != "null"
        )
