"""Record whether the effect that stopped a job is an earlier effect under a new name."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import msgspec
from django.db.models import F
from django.utils.translation import gettext as _

from ...execution.renames import NewEffect
from ...models import AuditEvent, DeadLetter, Effect
from ...store.dead_letters import letter_effects, replays
from ...store.sets import id_set
from .. import auditing, plans, roles, verdicts
from ..bulk import decisions
from ..exceptions import Refused
from ..plans import Plan, Receipt
from ..selection import Selection
from ..verdicts import Letters
from ..visibility import visible


@dataclass(frozen=True)
class Question:
    """The dead letters that were stopped at one new effect, with the same earlier ones gone."""

    new: str
    gone: tuple[str, ...]
    plan: Plan


def preview(letters: Letters, user: roles.User | None = None) -> list[Question]:
    """Return the questions that these dead letters wait on, the commonest first."""
    lost = verdicts.unanswered_renames(letters)
    letters, alike = replays.letters(lost), defaultdict(list)
    for verdict in plans.for_user(
        verdicts.for_settle(letters), letters, user, roles.SETTLE
    ).verdicts:
        gone = lost[verdict.letter]
        alike[_successor(gone[0]).name, tuple(effect.name for effect in gone)].append(verdict)
    found = (Question(new, gone, Plan(group)) for (new, gone), group in alike.items())
    return sorted(found, key=lambda question: -len(question.plan.verdicts))


def same_in_group(question: Question, letter: DeadLetter, user: roles.User) -> list[Question]:
    """Return the same question for all the open dead letters of this one's failure group."""
    group = DeadLetter.objects.filter(fingerprint=letter.fingerprint, state=DeadLetter.State.OPEN)
    asked = preview(visible(user, group), user)
    return [other for other in asked if (other.new, other.gone) == (question.new, question.gone)]


def answer(
    selection: Selection,
    new: str,
    *,
    same_as: str | None,
    user: roles.User,
    reason: str,
    wait: bool = True,
) -> Receipt:
    """
    Record that `new` is the earlier effect `same_as`, or with None that none was renamed.

    Without `wait`, a large selection is left to the workers.
    """
    roles.require(user, roles.SETTLE, selection)
    reason = auditing.checked_reason(reason, selection)
    details = {"effect": new, "same_as": same_as}
    now = partial(answer_now, selection, new, same_as)
    return decisions.decide(AuditEvent.Action.SETTLE, selection, now, user, reason, wait, **details)


def answer_now(selection: Selection, new: str, same_as: str | None) -> Plan:
    """Store the answer for those that are still ready, in the caller's transaction."""
    replays.lock_open(selection)
    lost = verdicts.unanswered_renames(letters := replays.letters(selection))
    current = verdicts.for_settle(letters)
    for verdict in current:
        gone = lost.get(verdict.letter, [])
        is_asked = gone and _successor(gone[0]).name == new
        if not is_asked or verdict.revision != selection[verdict.letter]:
            verdict.cause = verdict.cause or verdicts.Cause.CHANGED
        elif same_as is not None and same_as not in [effect.name for effect in gone]:
            raise Refused(_("No effect %(name)r is gone from the code.") % {"name": same_as})
    plan = Plan(current)
    if not plan.ready:
        return plan
    gone = [effect for verdict in plan.ready for effect in lost[verdict.letter]]
    rows = Effect.objects.filter(pk__in=id_set(effect.pk for effect in gone))
    if same_as is None:
        rows.update(named_by="")
    else:
        for effect in gone:
            if effect.name == same_as:
                letter_effects.rename(effect, **msgspec.structs.asdict(_successor(effect)))
    rows.update(successor="")
    replays.letters(plan.selection).update(revision=F("revision") + 1)
    return plan


def _successor(effect: Effect) -> NewEffect:
    return msgspec.json.decode(effect.successor, type=NewEffect)
