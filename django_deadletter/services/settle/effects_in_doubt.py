"""Find the effects in doubt of some dead letters, and record whether one of them happened."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from django.utils.translation import gettext as _
from msgspec.structs import replace

from ...errors import UnknownTask
from ...models import AuditEvent, DeadLetter, Effect, Job
from ...payloads import encoding
from ...payloads.arguments import Arguments
from ...store.audit import Actor
from ...store.dead_letters import letter_effects, replays
from ...store.sets import id_set
from .. import auditing, plans, roles, verdicts
from ..bulk import decisions
from ..exceptions import Refused
from ..plans import Plan, Receipt
from ..selection import Selection
from ..verdicts import Cause, Letters, Verdict


class BadAnswer(Refused):
    """The answer is missing, or its result cannot be kept. Nothing was written."""


@dataclass(frozen=True)
class EffectPlan:
    """
    The dead letters that have an effect of this name in doubt.

    Each verdict's `revision` is how often that effect has been started.
    """

    name: str
    plan: Plan


def preview(letters: Letters, user: roles.User | None = None) -> list[EffectPlan]:
    """Return a plan for each name of an effect in doubt, the commonest first."""
    by_name = defaultdict(list)
    for verdict in plans.for_user(
        verdicts.for_settle(letters), letters, user, roles.SETTLE
    ).verdicts:
        if len(verdict.effects) == 1:
            # Most have one effect, and then the verdict needs no copy.
            if (only := verdict.effects[0]).in_doubt:
                verdict.revision = only.starts
                by_name[only.name].append(verdict)
            continue
        for name in dict.fromkeys(effect.name for effect in verdict.effects if effect.in_doubt):
            by_name[name].append(_for_effect(name, verdict))
    found = (EffectPlan(name, Plan(group)) for name, group in by_name.items())
    return sorted(found, key=lambda effect: -len(effect.plan.verdicts))


def review(selection: Selection, name: str) -> EffectPlan:
    """Return what has become of an earlier preview."""
    found = [
        _for_effect(name, verdict) for verdict in verdicts.for_settle(replays.letters(selection))
    ]
    for verdict in found:
        if not verdict.effects:
            verdict.cause = Cause.NOT_IN_DOUBT
        elif verdict.revision != selection[verdict.letter]:
            verdict.cause = Cause.STARTED_AGAIN
    return EffectPlan(name, Plan(found))


def evidence(chosen: Sequence[Verdict]) -> Iterator[tuple[Verdict, DeadLetter, Effect]]:
    """
    Return each verdict with its dead letter and its effect.

    These hold the error, the provider key and the time, by which a person looks the effect up.
    """
    letters = {letter.pk: letter for letter in replays.letters([v.letter for v in chosen])}
    ids = id_set(effect.id for verdict in chosen for effect in verdict.effects)
    effects = {effect.pk: effect for effect in Effect.objects.filter(pk__in=ids).defer("result")}
    return ((v, letters[v.letter], effects[e.id]) for v in chosen for e in v.effects)


def settle(
    selection: Selection,
    name: str,
    *,
    happened: bool | None,
    user: roles.User,
    reason: str,
    result: str = "",
    wait: bool = True,
) -> Receipt:
    """
    Record whether an effect happened. This replays nothing.

    `result` is the JSON text of what `effect()` will return. Without `wait`, a large selection is
    left to the workers.
    """
    roles.require(user, roles.SETTLE, selection)
    jobs = replays.letters(selection).values_list("job_id", flat=True)
    result = checked_answer(happened, result, list(jobs[:2]))
    reason = auditing.checked_reason(reason, selection)
    # The result itself stays out, because the log is kept for years and cannot be corrected.
    details = {"effect": name, "happened": happened, "with_result": bool(result)}
    now = partial(settle_now, selection, name, bool(happened), Actor.of(user).name, result)
    wait = wait or bool(result)
    return decisions.decide(AuditEvent.Action.SETTLE, selection, now, user, reason, wait, **details)


def settle_now(selection: Selection, name: str, happened: bool, by: str, result: str = "") -> Plan:
    """Store the answer for those that are still ready, in the caller's transaction."""
    replays.lock_open(selection)
    letter_effects.lock(replays.letters(selection), name)
    plan = review(selection, name).plan
    if effects := {effect.id for verdict in plan.ready for effect in verdict.effects}:
        state = Effect.State.DONE if happened else Effect.State.NOT_PERFORMED
        letter_effects.settle(effects, state, result, f"settled by {by}")
    return plan


def checked_answer(happened: bool | None, result: str, job_ids: Sequence[int]) -> str:
    """Return the text to store for a result that a person has typed, or "" if they gave none."""
    if not isinstance(happened, bool):
        raise BadAnswer(_("Say whether it happened."))
    if (result := result.strip()) and not (happened and len(job_ids) <= 1):
        raise BadAnswer(_("A result can only be given for one job, whose effect happened."))
    return typed_json(result, job_ids[0], _("The result")) if result and job_ids else ""


def typed_json(text: str, job_id: int, what: str) -> str:
    """Return the text to store for JSON that a person has typed for a job, or raise `BadAnswer`."""
    try:
        checked = encoding.dump(json.loads(text, parse_constant=_not_json), "JSON")
    except json.JSONDecodeError as error:
        problem = _("%(what)s is not valid JSON, which has text in double quotes. %(error)s")
        raise BadAnswer(problem % {"what": what, "error": error}) from None
    except (ValueError, RecursionError) as error:
        problem = _("%(what)s is not valid. %(error)s") % {"what": what, "error": error}
        raise BadAnswer(problem) from None
    return _protected(checked, job_id)


def _for_effect(name: str, verdict: Verdict) -> Verdict:
    """Return a copy of a verdict that is about the effects with this name alone."""
    # After a rename there may be one for each name of the task.
    named = [effect for effect in verdict.effects if effect.name == name]
    starts = sum(effect.starts for effect in named)
    return replace(verdict, revision=starts, effects=[e for e in named if e.in_doubt])


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}.")


def _protected(result: str, job_id: int) -> str:
    """Return the result with the job's secrets in it encrypted."""
    stored = Job.objects.values_list("payload", "secrets").get(pk=job_id)
    try:
        return Arguments.load(*stored).protect(result)
    except (UnknownTask, TypeError, ValueError):
        problem = _(
            "The job's arguments cannot be read, so a secret in the result would be missed."
        )
        raise BadAnswer(problem) from None
