"""Close dead letters without running them. `casework.reopen` undoes that."""

from ..models import AuditEvent
from ..models.deadletter import LetterState
from ..store import db
from ..store.dead_letters import replays
from . import auditing, plans, roles, verdicts
from .plans import Plan, Receipt
from .selection import Selection
from .verdicts import Letters


def preview(letters: Letters, user: roles.User | None = None) -> Plan:
    return plans.for_user(verdicts.for_dismissal(letters), letters, user, roles.DISMISS)


def review(selection: Selection) -> Plan:
    """Return what has become of an earlier preview."""
    return Plan(verdicts.for_dismissal(replays.around(selection), selection))


def dismiss(selection: Selection, *, user: roles.User, reason: str) -> Receipt:
    """Close dead letters as dismissed. Their jobs stay dead."""
    return _close(selection, LetterState.DISMISSED, AuditEvent.Action.DISMISS, user, reason)


def resolve(selection: Selection, *, user: roles.User, reason: str) -> Receipt:
    """Close dead letters whose work was done some other way."""
    return _close(selection, LetterState.RESOLVED, AuditEvent.Action.RESOLVE, user, reason)


def _close(
    selection: Selection,
    state: LetterState,
    action: AuditEvent.Action,
    user: roles.User,
    reason: str,
) -> Receipt:
    roles.require(user, roles.DISMISS, selection)
    reason = auditing.checked_reason(reason, selection)
    with db.transaction():
        replays.lock_open(selection)
        plan = review(selection)
        replays.move(plan.selection, LetterState.OPEN, state)
        return auditing.receipt_for(action, plan, user, reason)
