"""Close dead letters without running them. `casework.reopen` undoes that."""

from functools import partial

from django.utils.translation import ngettext

from ..models import AuditEvent, Job, Key
from ..models.deadletter import LetterState
from ..store import db
from ..store.dead_letters import letter_effects, replays
from ..store.sets import ids_of, one_of
from . import auditing, plans, roles, verdicts
from .bulk import decisions
from .plans import Plan, Receipt
from .selection import Selection
from .verdicts import Letters


def preview(letters: Letters, user: roles.User | None = None) -> Plan:
    return plans.for_user(verdicts.for_dismissal(letters), letters, user, roles.DISMISS)


def review(selection: Selection) -> Plan:
    """Return what has become of an earlier preview."""
    return Plan(verdicts.for_dismissal(replays.around(selection), selection))


@db.for_large_joins(parallel=False)
def consequences(plan: Plan) -> list[str]:
    """Return, in sentences, what closing the ready dead letters leaves unsettled or releases."""
    told, ready = [], plan.selection
    if count := len(ready.keys() & ids_of(letter_effects.in_doubt(replays.around(ready)))):
        text = ngettext(
            "%(count)s dead letter has an effect in doubt, and closing it does not settle that. "
            "Nobody will know whether the effect happened, and a later job with the same key "
            "meets the same doubt.",
            "%(count)s dead letters have an effect in doubt, and closing them does not settle "
            "that. Nobody will know whether those effects happened, and a later job with the "
            "same key meets the same doubt.",
            count,
        )
        told.append(text % {"count": count})
    if count := _waiting_behind(plan):
        text = ngettext(
            "%(count)s later job with the same ordering key waits behind this work, and will now "
            "go on without it.",
            "%(count)s later jobs with the same ordering key wait behind this work, and will now "
            "go on without it.",
            count,
        )
        told.append(text % {"count": count})
    return told


def _waiting_behind(plan: Plan) -> int:
    """Return how many unfinished jobs have an ordering key that one of these dead jobs holds."""
    # These have an index, whereas the dead letters' jobs would have to be read one by one.
    waiting = Job.objects.filter(order_digest__gt="", finished_at=None)
    keys = Key.objects.filter(digest__in=waiting.values("order_digest"))
    jobs = {verdict.job for verdict in plan.ready}
    held = [pk for pk, holders in keys.values_list("pk", "holders") if jobs.intersection(holders)]
    if not held:
        return 0
    digests = Key.objects.filter(one_of("pk", held)).values("digest")
    return waiting.filter(order_digest__in=digests).count()


def dismiss(selection: Selection, *, user: roles.User, reason: str, wait: bool = True) -> Receipt:
    """Close dead letters as dismissed. Without `wait`, a large selection is left to the workers."""
    return _close(selection, AuditEvent.Action.DISMISS, user, reason, wait)


def resolve(selection: Selection, *, user: roles.User, reason: str, wait: bool = True) -> Receipt:
    """Close dead letters whose work was done some other way."""
    return _close(selection, AuditEvent.Action.RESOLVE, user, reason, wait)


def close_now(selection: Selection, action: str) -> Plan:
    """Close those that are still ready, in the caller's transaction. Their jobs stay dead."""
    state = LetterState.RESOLVED if action == AuditEvent.Action.RESOLVE else LetterState.DISMISSED
    replays.lock_open(selection)
    plan = review(selection)
    replays.move(plan.selection, LetterState.OPEN, state)
    return plan


def _close(
    selection: Selection, action: AuditEvent.Action, user: roles.User, reason: str, wait: bool
) -> Receipt:
    roles.require(user, roles.DISMISS, selection)
    reason = auditing.checked_reason(reason, selection)
    now = partial(close_now, selection, action)
    return decisions.decide(action, selection, now, user, reason, wait)
