"""Reopen a dead letter, assign its owner, leave a note on it or reveal its arguments."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables

from ..core.text import one_line
from ..models import AuditEvent, DeadLetter, Job
from ..models.deadletter import CLOSED, LetterState
from ..payloads.redaction import MASK, Redactor
from ..store import db
from ..store.dead_letters import casework, replays
from . import auditing, plans, redacted, roles, verdicts
from .bulk import decisions
from .exceptions import Refused
from .plans import Plan, Receipt
from .selection import Selection
from .verdicts import Letters

OWNER_LIMIT = 200


@dataclass(frozen=True)
class Revealed:
    arguments: dict[str, Any] = field(repr=False)
    # The arguments as they were enqueued. None if nobody has edited them.
    original: dict[str, Any] | None = field(repr=False)
    # False where secrets were erased as the job ended, or cannot be decrypted.
    is_complete: bool


def preview_reopening(letters: Letters, user: roles.User | None = None) -> Plan:
    return plans.for_user(verdicts.for_reopening(letters), letters, user, roles.DISMISS)


def review_reopening(selection: Selection) -> Plan:
    """Return what has become of an earlier preview."""
    return Plan(verdicts.for_reopening(replays.around(selection), selection))


def reopen(selection: Selection, *, user: roles.User, reason: str, wait: bool = True) -> Receipt:
    """Open closed dead letters again. Without `wait`, a large selection is left to the workers."""
    roles.require(user, roles.DISMISS, selection)
    reason = auditing.checked_reason(reason, selection)
    now = partial(reopen_now, selection)
    return decisions.decide(AuditEvent.Action.REOPEN, selection, now, user, reason, wait)


def reopen_now(selection: Selection) -> Plan:
    """Reopen those that are still ready, in the caller's transaction."""
    casework.lock_closed(selection)
    plan = review_reopening(selection)
    for state in CLOSED:
        replays.move(plan.selection, state, LetterState.OPEN)
    return plan


def assign(letter: DeadLetter, owner: str, *, user: roles.User) -> AuditEvent:
    """Set a dead letter's owner, which is any text, such as a team's name. Empty is nobody."""
    roles.require(user, roles.DISMISS, [letter.pk])
    if len(owner := owner.strip()) > OWNER_LIMIT or one_line(owner, OWNER_LIMIT) != owner:
        text = _("An owner is one line of at most %(limit)s characters.")
        raise Refused(text % {"limit": OWNER_LIMIT})
    # Like the `owner` of a policy, an address here is meant to be read.
    if MASK in (scrubbed := Redactor().text(owner)):
        owner = scrubbed
    with db.transaction():
        change = {"field": "(owner)", "old": casework.assign(letter.pk, owner), "new": owner}
        return auditing.record_for_letter(
            AuditEvent.Action.ASSIGN, letter, user, "", changes=[change]
        )


def note(letter: DeadLetter, text: str, *, user: roles.User) -> AuditEvent:
    roles.require(user, roles.DISMISS, [letter.pk])
    if not text.strip():
        raise Refused(_("Write a note."))
    text = auditing.checked_reason(text, [letter.pk])
    with db.transaction():
        return auditing.record_for_letter(AuditEvent.Action.NOTE, letter, user, text)


@sensitive_variables()
def reveal(letter: DeadLetter, *, user: roles.User, reason: str) -> Revealed:
    """Return the arguments with nothing masked, once the audit entry has been written."""
    roles.require(user, roles.REVEAL, [letter.pk])
    reason = auditing.checked_reason(reason, [letter.pk])
    with db.transaction():
        event = auditing.record_for_letter(AuditEvent.Action.REVEAL, letter, user, reason)
    return revealed_by(event)


@sensitive_variables()
def revealed_by(event: AuditEvent) -> Revealed:
    """Return the arguments that an audit entry says were revealed."""
    versions = redacted.opened(Job.objects.get(pk__in=event.subjects.values("job_id")))[0]
    named = [arguments.by_name() for arguments in versions]
    is_complete = all(arguments.is_complete for arguments in versions)
    return Revealed(named[0], named[1] if len(named) > 1 else None, is_complete)
