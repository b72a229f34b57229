"""The reason that a decision needs, and the audit entry that it writes."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from django.utils.text import Truncator
from django.utils.translation import gettext as _

from ..core.text import storable
from ..models import AuditEvent, DeadLetter, Job
from ..payloads.redaction import MASK, Redactor
from ..store import audit
from ..store.audit import Actor
from ..store.sets import id_set
from . import redacted, roles
from .exceptions import BadReason
from .plans import Plan, Receipt
from .verdicts import Verdict

REASON_LIMIT = 2000
# With more dead letters than this, decrypting each one's secrets would take too long.
_MOST_DECRYPTED = 20


def checked_reason(reason: str, letter_ids: Collection[int] = ()) -> str:
    """
    Return the reason without secrets, or raise `BadReason`.

    People paste the very key that they have just rotated, so these dead letters' own secrets are
    masked too, unless there are many dead letters.
    """
    reason = str(reason or "").replace("\r\n", "\n").strip()
    if not any(char.isprintable() and not char.isspace() for char in reason):
        raise BadReason(_("Give a reason. It goes into the audit log."))
    if len(reason) > REASON_LIMIT:
        raise BadReason(_("Keep the reason to %(limit)s characters.") % {"limit": REASON_LIMIT})
    if len(letter_ids) <= _MOST_DECRYPTED:
        for job in Job.objects.filter(dead_letter__in=list(letter_ids)):
            reason = redacted.opened(job)[1].text(reason)
    # Escapes can only lengthen the text.
    return storable(Redactor().text(reason), 8 * REASON_LIMIT)


def without_secrets_of(job_ids: Collection[int], reason: str) -> str:
    """Return a reason without these jobs' secrets, which a cancellation is about to erase."""
    jobs = Job.objects.filter(pk__in=id_set(job_ids)).only("task", *redacted.ARGUMENT_FIELDS)
    for job in jobs.iterator(chunk_size=10):  # A payload can be large.
        reason = redacted.opened(job)[1].text(reason)
    return reason


def masking(typed: str, stored: str) -> str:
    """Return what to tell a person if part of their text was masked, or else ""."""
    if stored.count(MASK) <= typed.count(MASK):
        return ""
    start = max(0, stored.index(MASK) - 80)
    text = ("…" if start else "") + Truncator(stored[start:]).chars(300)
    return _("Part of what you wrote looked like a secret, so it reads: “%(text)s”") % {
        "text": text
    }


def record(
    action: AuditEvent.Action,
    done: list[Verdict],
    user: roles.User,
    reason: str,
    details: dict[str, Any],
) -> AuditEvent:
    """Write one audit entry about all the dead letters in `done`."""
    return audit.record(
        action,
        [verdict.letter for verdict in done],
        actor=Actor.of(user),
        reason=reason,
        details={**details, "tasks": Counter(verdict.task for verdict in done)},
    )


def receipt_for(
    action: AuditEvent.Action, plan: Plan, user: roles.User, reason: str, **details: Any
) -> Receipt:
    """Audit what was just done to the plan's ready dead letters, and return the receipt."""
    event = record(action, plan.ready, user, reason, details) if plan.ready else None
    return Receipt(plan.ready, plan.blocked, event)


def record_for_letter(
    action: AuditEvent.Action, letter: DeadLetter, user: roles.User, reason: str, **details: Any
) -> AuditEvent:
    subject = Verdict(letter.pk, letter.job_id, letter.revision, letter.task)
    return record(action, [subject], user, reason, details)
