"""The second person that an undo needs where a replay would. A request is a note in the log."""

from collections import defaultdict
from collections.abc import Sequence

from django.utils.translation import gettext as _

from ...models import AuditEvent, AuditSubject
from ...store.audit import Actor
from ...store.dead_letters import replays
from ...store.sets import id_set
from .. import auditing, roles
from ..verdicts import Cause, Verdict

# The key in a note's details: the checksums of what was previewed, by dead letter.
_ASKED = "asks_to_undo"


def requests(verdicts: Sequence[Verdict]) -> dict[int, list[AuditEvent]]:
    """Return by dead letter the requests to undo it, unless it has changed since."""
    notes = AuditSubject.objects.filter(
        letter_id__in=id_set(verdict.letter for verdict in verdicts),
        event__action=AuditEvent.Action.NOTE,
    )
    shown, found = {str(v.letter): v.revision for v in verdicts}, defaultdict(list)
    for note in AuditEvent.objects.filter(pk__in=notes.values("event")).order_by("pk"):
        for letter, checksum in note.details.get(_ASKED, {}).items():
            if shown.get(letter) == checksum:
                found[int(letter)].append(note)
    return found


def may_approve(user: roles.User, letter_id: int, asked: Sequence[AuditEvent]) -> bool:
    is_second = not all(is_own(request, user) for request in asked)
    return is_second and roles.covers(user, roles.APPROVE, replays.letters([letter_id]))


def is_own(request: AuditEvent, user: roles.User) -> bool:
    return Actor(request.actor, request.actor_id).is_(user)


def check(verdicts: Sequence[Verdict], user: roles.User, reason: str) -> None:
    """Block those that this user cannot approve, and record that the user has asked for them."""
    asked, new = requests(verdicts) if verdicts else {}, []
    for verdict in verdicts:
        earlier = asked.get(verdict.letter, [])
        if not may_approve(user, verdict.letter, earlier):
            verdict.cause = Cause.AWAITS_APPROVAL
            if not any(is_own(request, user) for request in earlier):
                new.append(verdict)
    if new:
        text = _("Asks for approval to undo and close: %(reason)s") % {"reason": reason}
        details = {_ASKED: {str(verdict.letter): verdict.revision for verdict in new}}
        auditing.record(AuditEvent.Action.NOTE, new, user, text, details)
