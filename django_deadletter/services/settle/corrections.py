"""Correct an earlier answer about an effect, or supply its missing result."""

from django.db.models import F, Q, QuerySet
from django.db.models.functions import Now
from django.utils.translation import gettext as _

from ...models import AuditEvent, DeadLetter, Effect, Job
from ...policy.definitions import find_definition
from ...store import db, journals
from ...store.audit import Actor
from ...store.dead_letters import letter_effects, replays
from .. import auditing, roles, verdicts
from ..exceptions import Refused
from ..verdicts import Letters
from . import effects_in_doubt
from .effects_in_doubt import BadAnswer


def correctable(letter: DeadLetter) -> QuerySet[Effect]:
    """Return the effects that a person settled, that lack a result, or that were only refused."""
    job = Job.objects.only("task", "key_digest", "key_scope").get(pk=letter.job_id)
    recorded = journals.of_job(job, find_definition(job.task).names)
    done = Q(state=Effect.State.DONE) & (Q(result="") | Q(was_in_doubt=True))
    # A step that failed was rolled back, so there is nothing to know about it.
    refused = Q(kind=Effect.Kind.EFFECT) & ~Q(refusal="")
    return recorded.filter(
        Q(settled_at__isnull=False) | done | refused,
        kind__in=[Effect.Kind.EFFECT, Effect.Kind.STEP, Effect.Kind.EVENT],
        undo_job=None,
    )


def letter_to_correct(letters: Letters, name: str) -> DeadLetter | None:
    """Return the dead letter, if `letters` is a single one whose effect `name` is correctable."""
    chosen = list(letters[:2])
    return (
        chosen[0]
        if len(chosen) == 1 and correctable(chosen[0]).filter(name=name).exists()
        else None
    )


def correct(
    letter: DeadLetter,
    name: str,
    *,
    happened: bool | None,
    user: roles.User,
    reason: str,
    result: str = "",
    revision: int | None = None,
) -> AuditEvent:
    """
    Correct what is recorded about an effect. This replays nothing.

    `revision` is the dead letter's revision that the person was looking at.
    """
    roles.require(user, roles.SETTLE, [letter.pk])
    reason = auditing.checked_reason(reason, [letter.pk])
    result = effects_in_doubt.checked_answer(happened, result, [letter.job_id])
    state = Effect.State.DONE if happened else Effect.State.NOT_PERFORMED
    with db.transaction():
        replays.lock_open([letter.pk])
        letter_effects.lock(row := replays.letters([letter.pk]), name)
        (verdict,) = verdicts.for_settle(row)
        if verdict.cause or revision not in (None, verdict.revision):
            cause = verdict.cause.label if verdict.cause else _("It has changed since you looked")
            raise Refused(_("Nothing was corrected. %(cause)s.") % {"cause": cause})
        if not (found := list(correctable(letter).filter(name=name))):
            raise Refused(_("Only a person's answer or a missing result can be corrected."))
        if not happened and not all(e.was_in_doubt or e.refusal for e in found):
            raise BadAnswer(_("A worker saw it happen. Only its result can be given."))
        if not result and all(effect.state == state and not effect.refusal for effect in found):
            raise BadAnswer(_("That is what is recorded already."))
        note = f"corrected by {Actor.of(user).name}"
        letter_effects.settle([effect.pk for effect in found], state, result, note)
        row.update(corrected_at=Now(), revision=F("revision") + 1)
        details = {"effect": name, "happened": happened, "with_result": bool(result)}
        return auditing.record_for_letter(
            AuditEvent.Action.SETTLE, letter, user, reason, **details, is_correction=True
        )
