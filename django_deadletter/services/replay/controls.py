"""Approve, pause, resume or cancel a replay that has been confirmed."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from ...errors import Category
from ...models import AuditEvent, DeadLetter, Replay
from ...store import audit, db
from ...store.audit import Actor
from ...store.dead_letters import replays
from ...store.sets import ids_of
from .. import auditing, plans, roles, verdicts
from ..bulk import decisions
from ..exceptions import Refused
from ..plans import Plan, Receipt
from ..selection import Selection
from . import progress

State = Replay.State


@dataclass(frozen=True)
class ReplayControl:
    """A change of a replay's state that a person may make, and how it is audited."""

    sources: tuple[State, ...]
    target: State
    action: AuditEvent.Action

    @property
    def needs_reason(self) -> bool:
        # Stopping is always safe, so nothing should slow it down.
        return self.target == State.RUNNING


_STOPPED = (State.PAUSED, State.HALTED)
CONTROLS = {
    "approve": ReplayControl((State.AWAITING_APPROVAL,), State.RUNNING, AuditEvent.Action.APPROVE),
    "pause": ReplayControl((State.RUNNING,), State.PAUSED, AuditEvent.Action.PAUSE_REPLAY),
    "resume": ReplayControl(_STOPPED, State.RUNNING, AuditEvent.Action.RESUME_REPLAY),
    "cancel": ReplayControl(
        (State.PREPARING, State.AWAITING_APPROVAL, State.RUNNING, *_STOPPED),
        State.CANCELLED,
        AuditEvent.Action.CANCEL_REPLAY,
    ),
}


def apply(
    replay_id: int,
    name: str,
    *,
    user: roles.User,
    reason: str = "",
    retry: Selection | None = None,
    wait: bool = True,
) -> int:
    """
    Apply the control with this name to a replay, and audit that.

    A resumption takes back the dead letters in `retry`, a selection from `failed`, unless they have
    changed since. It returns how many it took back. The state changes at once, but without
    `wait` the workers do the `follow_up` for the dead letters of a large replay.
    """
    control = CONTROLS[name]
    with db.transaction():
        # The lock waits for a worker that is releasing jobs, and then keeps all workers out.
        replay = progress.find(replay_id, Replay.objects.select_for_update(no_key=True))
        waiting = dict(replays.waiting(replay_id).values_list("letter", "task"))
        again = _still_failed(replay, retry) if retry and name == "resume" else {}
        concerned = waiting | again
        preparing = decisions.unfinished().filter(replay_id=replay_id, event__action="replay")
        to_come = [letter for each in preparing for letter in decisions.remaining(each)]
        roles.require(user, _permission(replay, name, user), [*concerned, *to_come])
        if name == "approve" and is_own(replay, user):
            raise PermissionDenied(_("Nobody approves their own replay."))
        if replay.state not in control.sources:
            state = replay.get_state_display()
            raise Refused(_("Nothing was done. The replay is: %(state)s.") % {"state": state})
        if not (waiting or to_come):
            raise Refused(_("Nothing was done. All its jobs have been released."))
        has_reason = reason.strip() or control.needs_reason
        reason = auditing.checked_reason(reason, concerned) if has_reason else ""

        actor = Actor.of(user)
        approval = {"approver": actor.name} if name == "approve" else {}
        replays.set_state(replay_id, control.target, **approval)
        if to_come:
            decisions.finish(decisions.unfinished().filter(pk__in=[each.pk for each in preparing]))
        details: dict[str, Any] = {"replay": replay_id}
        if again:
            replays.take_back(replay_id, again)
            details["retried"] = len(again)
        if name == "cancel" and _would_decline(replay, user):
            details["declined"] = True
        if not wait and decisions.is_large(concerned):
            decisions.store(control.action, dict.fromkeys(concerned, 0), user, reason, details)
        else:
            if name == "cancel":
                replays.cancel(replay_id, waiting)
            details["tasks"] = Counter(concerned.values())
            audit.record(control.action, concerned, actor=actor, reason=reason, details=details)
    return len(again)


def follow_up(event: AuditEvent, batch: Selection) -> Receipt:
    """Do a control's part for a batch of dead letters. Only a cancellation changes them."""
    if event.action == AuditEvent.Action.CANCEL_REPLAY:
        replays.cancel(event.details["replay"], batch)
    rows = replays.letters(batch).values_list("pk", "job_id", "revision", "task")
    return Receipt([verdicts.Verdict(*row) for row in rows], [])


def failed(replay: Replay, user: roles.User | None = None) -> Plan:
    """
    Return the dead letters that died again in a stopped replay, and that resuming it may take back.

    The rest need a preview of their own: they are blocked, or carry a risk or an edit that nobody
    has agreed to in this replay.
    """
    if replay.state not in _STOPPED:
        return Plan([])
    letters = replays.died_in(replay.pk).exclude(category=Category.OUTCOME_UNKNOWN)
    permission = roles.to_replay(replay.is_bulk)
    plan = plans.for_user(verdicts.for_replay(letters), letters, user, permission)
    guarded = {task.name for task in plan.tasks if task.policy.needs_approval}
    changed = set()
    if guarded:
        changes = audit.changes_to(letters.values("pk")).filter(event__at__gte=replay.created_at)
        changed = set(changes.values_list("letter_id", flat=True))
    return Plan(
        [
            verdict
            for verdict in plan.verdicts
            if verdict.cause in (None, verdicts.Cause.NOT_RETRYABLE)
            and (verdict.task not in guarded or (replay.approver and verdict.letter not in changed))
        ]
    )


def offered(replay: Replay, user: roles.User) -> list[str]:
    """Return the names of the controls that `apply` would accept from this user."""
    waiting = replays.waiting(replay.pk)
    if replay.state != State.PREPARING and not waiting.exists():
        return []

    @cache
    def covers(permission: str) -> bool:
        return roles.covers(user, permission, waiting, "letter__job_id")

    def may(name: str) -> bool:
        is_own_approval = name == "approve" and is_own(replay, user)
        return not is_own_approval and covers(_permission(replay, name, user))

    return [
        name for name, control in CONTROLS.items() if replay.state in control.sources and may(name)
    ]


def remaining(replay: Replay) -> Plan:
    """Return the plan of what a replay has yet to run, with the same checks as its preview."""
    waiting = dict.fromkeys(ids_of(replays.waiting(replay.pk), "letter"))
    return Plan(verdicts.for_replay(replays.around(waiting), waiting, DeadLetter.State.REPLAYING))


def is_own(replay: Replay, user: roles.User) -> bool:
    return Actor(replay.actor, replay.actor_id).is_(user)


def audit_entries(replay: Replay) -> QuerySet[AuditEvent]:
    """Return the audit entries of the controls that were applied to a replay."""
    actions = [control.action for control in CONTROLS.values()]
    since = AuditEvent.objects.filter(action__in=actions, at__gte=replay.created_at)
    return since.filter(details__replay=replay.pk).order_by("pk")


def _still_failed(replay: Replay, selection: Selection) -> dict[int, str]:
    """Lock the selected dead letters, and return the task of each that may still be taken back."""
    replays.lock_open(selection)
    found = failed(replay).verdicts
    return {v.letter: v.task for v in found if selection.get(v.letter) == v.revision}


def _permission(replay: Replay, name: str, user: roles.User) -> str:
    if name == "approve":
        return roles.APPROVE
    # Someone who could approve a replay may also decline it.
    if name == "cancel" and _would_decline(replay, user) and roles.may(user, roles.APPROVE):
        return roles.APPROVE
    return roles.to_replay(replay.is_bulk)


def _would_decline(replay: Replay, user: roles.User) -> bool:
    return replay.state == State.AWAITING_APPROVAL and not is_own(replay, user)
