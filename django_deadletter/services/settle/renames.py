"""A person's word on whether the effect that stopped a job is an earlier one, renamed."""

from collections import defaultdict
from dataclasses import dataclass

import msgspec
from django.db.models import F
from django.utils.translation import gettext as _

from ...execution.renames import NewEffect
from ...models import AuditEvent, Effect
from ...store import db, letter_effects, replays
from ...store.sets import id_set
from .. import decisions, roles, verdicts
from ..decisions import Receipt, Refused
from ..plans import Plan
from ..selection import Selection
from ..verdicts import Letters
from . import doubts


@dataclass(frozen=True)
class Question:
    """The dead letters that were stopped at one new effect, with the same earlier ones gone."""

    new: str
    gone: tuple[str, ...]
    plan: Plan


def preview(letters: Letters, user: roles.User | None = None) -> list[Question]:
    """The commonest first."""
    lost = verdicts.unanswered_renames(letters)
    letters, alike = replays.letters(lost), defaultdict(list)
    for verdict in decisions.narrowed(doubts.judge(letters), letters, user, roles.SETTLE).verdicts:
        gone = lost[verdict.letter]
        alike[_successor(gone[0]).name, tuple(effect.name for effect in gone)].append(verdict)
    found = (Question(new, gone, Plan(group)) for (new, gone), group in alike.items())
    return sorted(found, key=lambda question: -len(question.plan.verdicts))


def answer(
    selection: Selection, new: str, *, same_as: str | None, user: roles.User, reason: str
) -> Receipt:
    """`same_as` is the earlier effect that `new` is. None says that none of them was renamed."""
    roles.require(user, roles.SETTLE, selection)
    reason = decisions.checked_reason(reason, selection)
    with db.transaction():
        replays.lock_open(selection)
        lost = verdicts.unanswered_renames(letters := replays.letters(selection))
        judged = doubts.judge(letters)
        for verdict in judged:
            gone = lost.get(verdict.letter, [])
            is_asked = gone and _successor(gone[0]).name == new
            if not is_asked or verdict.revision != selection[verdict.letter]:
                verdict.cause = verdict.cause or verdicts.Cause.CHANGED
            elif same_as is not None and same_as not in [effect.name for effect in gone]:
                raise Refused(_("No effect %(name)r is gone from the code.") % {"name": same_as})
        plan = Plan(judged)
        if not plan.ready:
            return Receipt([], plan.blocked)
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
        details = {"effect": new, "same_as": same_as}
        event = decisions.record(AuditEvent.Action.SETTLE, plan.ready, user, reason, details)
    return Receipt(plan.ready, plan.blocked, event)


def _successor(effect: Effect) -> NewEffect:
    return msgspec.json.decode(effect.successor, type=NewEffect)
