"""
Preview, then confirm. A preview only reads.

A confirmation checks the permission and the reason, judges the dead letters again under a lock,
and writes its audit entry in the same transaction as the change.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models.functions import Now
from django.utils import timezone
from django.utils.translation import gettext as _

from ..core.conf import config
from ..core.text import one_line, storable
from ..models import AuditEvent, Job, Replay
from ..models.base import as_aware, as_local
from ..models.deadletter import LetterState
from ..payloads.redaction import Redactor
from ..store import audit, db, replays
from ..store.sets import ids_of
from . import redacted, roles, verdicts, visibility
from .plans import Plan
from .selection import Selection
from .verdicts import Cause, Letters, Verdict

REASON_LIMIT = 2000
_FEW = 20
# Further ahead, it is a slip of the finger that would hide dead letters for years.
_MOST_DAYS_AHEAD = 366


class Refused(ValueError):
    """It cannot be done as it was asked for. Nothing was written."""


class BadReason(Refused):
    """The reason is missing or too long."""


class StalePlan(Refused):
    """What would run is no longer what was shown."""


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


def preview_replay(letters: Letters, user: roles.User | None = None) -> Plan:
    """With a user, what the ACCESS hook keeps from them is blocked."""
    plan = Plan(verdicts.for_replay(letters))
    if plan.is_bulk:
        plan = narrowed(plan.verdicts, letters, user, roles.BULK_REPLAY)
    # What is left of many may be one.
    return plan if plan.is_bulk else narrowed(plan.verdicts, letters, user, roles.REPLAY)


def preview_dismissal(letters: Letters, user: roles.User | None = None) -> Plan:
    return narrowed(verdicts.for_dismissal(letters), letters, user, roles.DISMISS)


def narrowed(
    judged: list[Verdict], letters: Letters, user: roles.User | None, permission: str
) -> Plan:
    if user and config().ACCESS:
        visibility.hide_entries(user, judged)
        with db.for_large_joins():
            outside = set(ids_of(roles.outside(user, permission, letters)))
        for verdict in judged:
            if verdict.letter in outside and verdict.cause in verdicts.UNBLOCKED:
                verdict.cause = Cause.NOT_PERMITTED
    return Plan(judged)


def review_replay(selection: Selection) -> Plan:
    """What has become of an earlier preview."""
    return Plan(verdicts.for_replay(replays.around(selection), selection))


def review_dismissal(selection: Selection) -> Plan:
    return Plan(verdicts.for_dismissal(replays.around(selection), selection))


def replay(
    selection: Selection,
    *,
    user: roles.User,
    reason: str,
    force: bool = False,
    now: bool = False,
    at: datetime | None = None,
    shown: str | None = None,
) -> Receipt:
    """
    `force` includes those that need a choice. `now` skips the delay of a bulk replay.

    `shown` is the digest of what the user agreed to. With it, either all of that runs or none.
    """
    bulk = len(selection) > 1
    roles.require(user, roles.to_replay(bulk), selection)
    reason = checked_reason(reason, selection)
    delay = checked_delay(bulk, now, at)
    with db.transaction():
        replays.lock_open(selection)
        plan = review_replay(selection)
        chosen, left_out = plan.chosen(force), plan.left_out(force)
        if not (done := chosen.verdicts):
            return Receipt(done, left_out)
        if shown is not None and shown != chosen.digest:
            raise StalePlan(
                _("Nothing was replayed, because things have changed since you looked.")
            )
        ids = [verdict.letter for verdict in done]
        after_delay = Now() + timedelta(seconds=delay) if delay else Now()
        made = replays.create(
            ids,
            state=Replay.State.AWAITING_APPROVAL if chosen.needs_approval else Replay.State.RUNNING,
            is_bulk=bulk,
            actor=actor_name(user),
            actor_id=str(user.pk),
            reason=reason,
            start_at=as_local(as_aware(at, timezone.get_current_timezone())) if at else after_delay,
        )
        replays.note_choice([v.letter for v in done if v.cause is Cause.OVERTAKEN], Cause.OVERTAKEN)
        if not (bulk or delay or chosen.needs_approval):
            replays.release(ids)
        details = {"replay": made.pk, "forced": len(done) - len(plan.ready)}
        event = record(AuditEvent.Action.REPLAY, done, user, reason, details)
    return Receipt(done, left_out, event, made, delay)


def checked_delay(bulk: bool, now: bool, at: datetime | None) -> float:
    """Seconds until a replay would start."""
    if at is None:
        return config().BULK_REPLAY_DELAY if bulk and not now else 0.0
    if now:
        raise Refused(_("Start either now or at a time."))
    delay = as_aware(at, timezone.get_current_timezone()).timestamp() - db.now()
    if delay <= 0:
        raise Refused(_("That time has passed."))
    if delay > timedelta(days=_MOST_DAYS_AHEAD).total_seconds():
        raise Refused(_("Start within %(days)s days.") % {"days": _MOST_DAYS_AHEAD})
    return delay


def dismiss(selection: Selection, *, user: roles.User, reason: str) -> Receipt:
    """Close dead letters. Their jobs stay dead."""
    return close(selection, LetterState.DISMISSED, AuditEvent.Action.DISMISS, user, reason)


def close(
    selection: Selection,
    state: LetterState,
    action: AuditEvent.Action,
    user: roles.User,
    reason: str,
) -> Receipt:
    roles.require(user, roles.DISMISS, selection)
    reason = checked_reason(reason, selection)
    with db.transaction():
        replays.lock_open(selection)
        plan = review_dismissal(selection)
        replays.move(plan.selection, LetterState.OPEN, state)
        return receipt_for(action, plan, user, reason)


def receipt_for(action: AuditEvent.Action, plan: Plan, user: roles.User, reason: str) -> Receipt:
    """Audit what was just done to those that were ready."""
    event = record(action, plan.ready, user, reason, {}) if plan.ready else None
    return Receipt(plan.ready, plan.blocked, event)


def checked_reason(reason: str, letter_ids: Collection[int] = ()) -> str:
    """Scrubbed, also of these dead letters' own secrets where they are few."""
    reason = reason.replace("\r\n", "\n").strip()
    if not any(char.isprintable() and not char.isspace() for char in reason):
        raise BadReason(_("Give a reason. It goes into the audit log."))
    if len(reason) > REASON_LIMIT:
        raise BadReason(_("Keep the reason to %(limit)s characters.") % {"limit": REASON_LIMIT})
    # People paste the very key that they have just rotated. Escapes can only lengthen the text.
    if len(letter_ids) <= _FEW:
        for job in Job.objects.filter(dead_letter__in=list(letter_ids)):
            reason = redacted.opened(job)[1].text(reason)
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
