"""Preview a replay, and confirm it. `driver` then releases the jobs of a bulk or delayed one."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models.functions import Now
from django.utils import timezone
from django.utils.translation import gettext as _
from msgspec import Struct

from ...core.conf import config
from ...models import AuditEvent, BulkDecision, Replay
from ...models.base import as_aware, as_local
from ...policy.definitions import find_definition
from ...store import db
from ...store.audit import Actor
from ...store.dead_letters import replays
from .. import auditing, plans, roles, verdicts
from ..bulk import decisions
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


class Terms(Struct):
    """What a second confirmation showed, so that it can be accepted without checking all again."""

    digest: str
    # The selected dead letters that would not run.
    left_out: list[int]
    # How many need a choice, and by cause those whose risk is not just their error.
    forced: int
    risks: dict[str, list[int]]
    # By task, the options that its risk and its approval follow from.
    policies: dict[str, str]

    @classmethod
    def of(cls, runs: Plan, selection: Selection) -> "Terms":
        risks: dict[str, list[int]] = {}
        for verdict in runs.needs_choice:
            if verdict.cause and verdict.cause is not Cause.NOT_RETRYABLE:
                risks.setdefault(verdict.cause.value, []).append(verdict.letter)
        left_out = sorted(selection.keys() - [verdict.letter for verdict in runs.verdicts])
        policies = _policies(task.name for task in runs.tasks)
        return cls(runs.digest, left_out, len(runs.needs_choice), risks, policies)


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
    bulk = _is_bulk(selection)
    reason, delay = _checked(selection, user, reason, now, at)
    with db.transaction():
        replays.lock_open(selection)
        plan = review(selection)
        chosen, left_out = plan.chosen(force), plan.left_out(force)
        if not (done := chosen.verdicts):
            return Receipt(done, left_out)
        if shown is not None and shown != chosen.digest:
            raise _stale()
        made = _create(_first_state(chosen.needs_approval), bulk, user, reason, at, delay)
        _add(made.pk, done)
        if not (bulk or delay or chosen.needs_approval):
            replays.release([verdict.letter for verdict in done])
        details = {"replay": made.pk, "forced": len(done) - len(plan.ready)}
        event = auditing.record(AuditEvent.Action.REPLAY, done, user, reason, details)
    return Receipt(done, left_out, event, made, delay)


def replay_in_batches(
    selection: Selection,
    terms: Terms,
    *,
    user: roles.User,
    reason: str,
    force: bool = False,
    now: bool = False,
    at: datetime | None = None,
) -> Receipt:
    """Confirm a replay of a large selection. The workers then `prepare` it."""
    reason, delay = _checked(selection, user, reason, now, at)
    runs = dict(selection)
    for letter in terms.left_out:
        del runs[letter]
    if _policies(terms.policies) != terms.policies or replays.have_changed(runs):
        raise _stale()
    needs_approval = any(find_definition(task).policy.needs_approval for task in terms.policies)
    choices = {"force": force, "risks": terms.risks, "then": _first_state(needs_approval)}
    with db.transaction():
        made = _create(Replay.State.PREPARING, True, user, reason, at, delay)
        details = {"replay": made.pk, "forced": terms.forced}
        stored = decisions.store(AuditEvent.Action.REPLAY, runs, user, reason, details, choices)
    return Receipt([], [], stored.event, made, delay)


def prepare(decision: BulkDecision, batch: Selection) -> Receipt | None:
    """
    Add a batch to a replay, and let the replay go on after the last. None if it was cancelled.

    A dead letter is left out if it has changed, is blocked, or has a risk that nobody accepted.
    """
    preparing = Replay.objects.filter(pk=decision.replay_id or 0, state=Replay.State.PREPARING)
    if (made := preparing.select_for_update(no_key=True).first()) is None:
        return None
    replays.lock_open(batch)
    risks = {cause: set(ids) for cause, ids in decision.choices["risks"].items()}
    accepted = (None, Cause.NOT_RETRYABLE) if decision.choices["force"] else (None,)
    receipt = Receipt([], [])
    for verdict in review(batch).verdicts:
        is_accepted = verdict.cause in accepted or verdict.letter in risks.get(verdict.cause, ())
        (receipt.done if is_accepted else receipt.left_out).append(verdict)
    _add(made.pk, receipt.done)
    if decision.reached + len(batch) == decision.total:
        replays.set_state(made.pk, decision.choices["then"])
    return receipt


def _create(
    state: str, bulk: bool, user: roles.User, reason: str, at: datetime | None, delay: float
) -> Replay:
    actor, after_delay = Actor.of(user), Now() + timedelta(seconds=delay) if delay else Now()
    made = Replay.objects.create(
        state=state,
        is_bulk=bulk,
        actor=actor.name,
        actor_id=actor.id,
        reason=reason,
        start_at=as_local(as_aware(at, timezone.get_current_timezone())) if at else after_delay,
    )
    made.refresh_from_db()
    return made


def _add(replay_id: int, done: list[Verdict]) -> None:
    replays.add_items(replay_id, [verdict.letter for verdict in done])
    replays.note_choice([v.letter for v in done if v.cause is Cause.OVERTAKEN], Cause.OVERTAKEN)


def _first_state(needs_approval: bool) -> str:
    return Replay.State.AWAITING_APPROVAL if needs_approval else Replay.State.RUNNING


def _policies(tasks: Iterable[str]) -> dict[str, str]:
    found = {task: find_definition(task).policy for task in tasks}
    return {task: repr((p.side_effects, p.needs_approval)) for task, p in found.items()}


def _stale() -> StalePlan:
    return StalePlan(_("Nothing was replayed, because things have changed since you looked."))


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
