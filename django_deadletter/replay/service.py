"""
Preview, then confirm. A preview only reads.

A confirmation checks the permission and the reason, judges the dead letters again under a lock,
and writes its audit entry in the same transaction as the change.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext as _

from ..conf import config
from ..models import AuditEvent, DeadLetter, Replay
from ..redaction import Redactor
from ..store import audit, db, replays
from ..text import one_line, storable
from . import roles, verdicts
from .plans import Plan
from .selection import Selection
from .verdicts import Letters, Verdict

REASON_LIMIT = 2000


class BadReason(ValueError):
    """The reason is missing or too long. Nothing was written."""


@dataclass(frozen=True)
class Receipt:
    done: list[Verdict]
    # Blocked since the preview, or in need of a choice that was not made.
    left_out: list[Verdict]
    # None where nothing was done.
    event: AuditEvent | None = None
    replay: Replay | None = None
    # Seconds until the replay starts.
    delay: float = 0.0


def preview_replay(letters: Letters) -> Plan:
    return Plan(verdicts.for_replay(letters))


def preview_dismissal(letters: Letters) -> Plan:
    return Plan(verdicts.for_dismissal(letters))


def review_replay(selection: Selection) -> Plan:
    """What has become of an earlier preview."""
    return Plan(verdicts.for_replay(replays.letters(selection), selection))


def review_dismissal(selection: Selection) -> Plan:
    return Plan(verdicts.for_dismissal(replays.letters(selection), selection))


def replay(
    selection: Selection, *, user: roles.User, reason: str, force: bool = False, now: bool = False
) -> Receipt:
    """`force` includes errors that are not retryable. `now` skips the delay of a bulk replay."""
    bulk = len(selection) > 1
    roles.require(user, roles.to_replay(bulk), selection)
    reason = checked_reason(reason)
    delay = config().BULK_REPLAY_DELAY if bulk and not now else 0.0
    with db.transaction():
        replays.lock_open(selection)
        plan = review_replay(selection)
        done = plan.offered if force else plan.ready
        left_out = plan.blocked if force else plan.needs_choice + plan.blocked
        if not done:
            return Receipt(done, left_out)
        ids = [verdict.letter for verdict in done]
        made = replays.create(ids, actor=actor_name(user), reason=reason, delay=delay)
        if not bulk:
            replays.release(ids)
        details = {"replay": made.pk, "forced": len(done) - len(plan.ready)}
        event = record(AuditEvent.Action.REPLAY, done, user, reason, details)
    return Receipt(done, left_out, event, made, delay)


def dismiss(selection: Selection, *, user: roles.User, reason: str) -> Receipt:
    """Close dead letters for good. Their jobs stay dead."""
    roles.require(user, roles.DISMISS, selection)
    reason = checked_reason(reason)
    with db.transaction():
        replays.lock_open(selection)
        plan = review_dismissal(selection)
        if not plan.ready:
            return Receipt([], plan.blocked)
        ids = [verdict.letter for verdict in plan.ready]
        replays.move(ids, DeadLetter.State.OPEN, DeadLetter.State.DISMISSED)
        event = record(AuditEvent.Action.DISMISS, plan.ready, user, reason, {})
    return Receipt(plan.ready, plan.blocked, event)


def checked_reason(reason: str) -> str:
    reason = reason.replace("\r\n", "\n").strip()
    if not any(char.isprintable() and not char.isspace() for char in reason):
        raise BadReason(_("Give a reason. It goes into the audit log."))
    if len(reason) > REASON_LIMIT:
        raise BadReason(_("Keep the reason to %(limit)s characters.") % {"limit": REASON_LIMIT})
    # People paste the very key that they have just rotated. Escapes can only lengthen the text.
    return storable(Redactor().text(reason), 8 * REASON_LIMIT)


def actor_name(user: roles.User) -> str:
    return one_line(str(user.get_username()), 300)


def record(
    action: AuditEvent.Action,
    done: list[Verdict],
    user: roles.User,
    reason: str,
    details: dict[str, Any],
) -> AuditEvent:
    return audit.record(
        action,
        [verdict.letter for verdict in done],
        actor=actor_name(user),
        actor_id=str(user.pk),
        reason=reason,
        details={**details, "tasks": Counter(verdict.task for verdict in done)},
    )
