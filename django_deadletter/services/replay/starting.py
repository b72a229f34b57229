"""Preview a replay, and confirm it. `driver` then releases the jobs of a bulk or delayed one."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models.functions import Now
from django.utils import timezone
from django.utils.translation import gettext as _

from ...core.conf import config
from ...models import AuditEvent, Replay
from ...models.base import as_aware, as_local
from ...store import db
from ...store.audit import Actor
from ...store.dead_letters import replays
from .. import auditing, plans, roles, verdicts
from ..exceptions import Refused, StalePlan
from ..plans import Plan, Receipt
from ..selection import Selection
from ..verdicts import Cause, Letters, Verdict

# A later start is probably a typing mistake, and would hide dead letters for years.
_MOST_DAYS_AHEAD = 366


@dataclass(frozen=True)
class SecondConfirmation:
    """What a person agrees to before several jobs run again. `replay` takes `runs.digest`."""

    runs: Plan
    left_out: list[Verdict]
    # As it would be stored.
    reason: str
    # Seconds until the replay would start.
    delay: float


def preview(letters: Letters, user: roles.User | None = None) -> Plan:
    """Return the plan of a replay. With a user, what the ACCESS hook keeps from them is blocked."""
    plan = Plan(verdicts.for_replay(letters))
    if plan.is_bulk:
        plan = plans.for_user(plan.verdicts, letters, user, roles.BULK_REPLAY)
    # If only one dead letter is left, it needs the permission for a single replay.
    return plan if plan.is_bulk else plans.for_user(plan.verdicts, letters, user, roles.REPLAY)


def review(selection: Selection) -> Plan:
    """Return what has become of an earlier preview."""
    return Plan(verdicts.for_replay(replays.around(selection), selection))


def second_confirmation(
    selection: Selection,
    *,
    user: roles.User,
    reason: str,
    force: bool = False,
    now: bool = False,
    at: datetime | None = None,
) -> SecondConfirmation | None:
    """
    Return what to ask a person before `replay` with these arguments, or None if once is enough.

    Several dead letters need it, because their preview mixes what would run with what would not.
    """
    if not _is_bulk(selection):
        return None
    reason, delay = _checked(selection, user, reason, now, at)
    plan = review(selection)
    return SecondConfirmation(plan.chosen(force), plan.left_out(force), reason, delay)


def require(user: roles.User, selection: Selection) -> None:
    """Raise `PermissionDenied` unless the user may replay all of this selection."""
    roles.require(user, roles.to_replay(_is_bulk(selection)), selection)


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
    Confirm a replay of the selected dead letters.

    `force` includes those that need a choice. `now` skips the delay of a bulk replay. `shown` is
    the digest of the plan that the user agreed to: with it, either all of that plan runs or none.
    """
    bulk, actor = _is_bulk(selection), Actor.of(user)
    reason, delay = _checked(selection, user, reason, now, at)
    with db.transaction():
        replays.lock_open(selection)
        plan = review(selection)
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
            actor=actor.name,
            actor_id=actor.id,
            reason=reason,
            start_at=as_local(as_aware(at, timezone.get_current_timezone())) if at else after_delay,
        )
        replays.note_choice([v.letter for v in done if v.cause is Cause.OVERTAKEN], Cause.OVERTAKEN)
        if not (bulk or delay or chosen.needs_approval):
            replays.release(ids)
        details = {"replay": made.pk, "forced": len(done) - len(plan.ready)}
        event = auditing.record(AuditEvent.Action.REPLAY, done, user, reason, details)
    return Receipt(done, left_out, event, made, delay)


def _is_bulk(selection: Selection) -> bool:
    return len(selection) > 1


def _checked(
    selection: Selection, user: roles.User, reason: str, now: bool, at: datetime | None
) -> tuple[str, float]:
    """Check a request to replay, and return its reason and its delay."""
    require(user, selection)
    return auditing.checked_reason(reason, selection), checked_delay(_is_bulk(selection), now, at)


def checked_delay(bulk: bool, now: bool, at: datetime | None) -> float:
    """Return the seconds until a replay would start, or refuse its start time."""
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
