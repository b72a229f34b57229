"""Which effects of some dead letters are in doubt, and which of those a person may settle now."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from django.db.models import Q
from msgspec.structs import replace

from ...models import DeadLetter, Effect, Job
from ...store import db, letter_effects, replays
from ...store.sets import id_set
from .. import decisions, roles, verdicts
from ..plans import Plan
from ..selection import Selection
from ..verdicts import Cause, Letters, Verdict


@dataclass(frozen=True)
class Doubt:
    """One effect name. Each verdict's `revision` is how often that effect has been started."""

    name: str
    plan: Plan


def preview(letters: Letters, user: roles.User | None = None) -> list[Doubt]:
    """The commonest first. Dead letters with nothing in doubt are in none of them."""
    by_name = defaultdict(list)
    letters = letter_effects.in_doubt(letters)
    for verdict in decisions.narrowed(judge(letters), letters, user, roles.SETTLE).verdicts:
        for name in dict.fromkeys(effect.name for effect in verdict.effects if effect.in_doubt):
            by_name[name].append(_about(name, verdict))
    found = (Doubt(name, Plan(group)) for name, group in by_name.items())
    return sorted(found, key=lambda doubt: -len(doubt.plan.verdicts))


def review(selection: Selection, name: str) -> Doubt:
    """What has become of an earlier preview."""
    judged = [_about(name, verdict) for verdict in judge(replays.letters(selection))]
    for verdict in judged:
        if not verdict.effects:
            verdict.cause = Cause.NOT_IN_DOUBT
        elif verdict.revision != selection[verdict.letter]:
            verdict.cause = Cause.STARTED_AGAIN
    return Doubt(name, Plan(judged))


def evidence(chosen: Sequence[Verdict]) -> Iterator[tuple[Verdict, DeadLetter, Effect]]:
    """With the rows that hold the error, the provider key and the time, to look each one up by."""
    letters = {letter.pk: letter for letter in replays.letters([v.letter for v in chosen])}
    ids = id_set(effect.id for verdict in chosen for effect in verdict.effects)
    effects = {effect.pk: effect for effect in Effect.objects.filter(pk__in=ids).defer("result")}
    return ((v, letters[v.letter], effects[e.id]) for v in chosen for e in v.effects)


@db.for_large_joins()
def judge(letters: Letters) -> list[Verdict]:
    """Whether a person may change the effects of each now."""
    judged, recorded = verdicts.for_dismissal(letters), letter_effects.read(letters)
    # A job that only waits for its first turn is no obstacle: it needs the answer too.
    at_work = Q(state=Job.State.RUNNING) | Q(has_effects=True)
    busy = dict(verdicts.unfinished_with_key(letters.order_by(), at_work))
    for verdict in judged:
        verdict.effects = recorded.get(verdict.letter, ())
        if verdict.cause is None and verdict.letter in busy:
            verdict.cause, verdict.other_job = Cause.EFFECT_IN_USE, busy[verdict.letter]
    return judged


def _about(name: str, verdict: Verdict) -> Verdict:
    # After a rename there may be one for each name of the task.
    named = [effect for effect in verdict.effects if effect.name == name]
    starts = sum(effect.starts for effect in named)
    return replace(verdict, revision=starts, effects=[e for e in named if e.in_doubt])
