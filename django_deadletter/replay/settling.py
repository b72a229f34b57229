"""A person's word on whether an effect in doubt happened. `doubts` has the preview."""

import json
from typing import NoReturn

from django.utils.translation import gettext as _

from .. import payloads
from ..arguments import Arguments
from ..errors import UnknownTask
from ..models import AuditEvent, Effect, Job
from ..store import db, letter_effects, replays
from . import doubts, roles, service
from .selection import Selection
from .service import Receipt


class BadAnswer(ValueError):
    """The answer is missing, or its result cannot be kept. Nothing was written."""


def settle(
    selection: Selection,
    name: str,
    *,
    happened: bool | None,
    user: roles.User,
    reason: str,
    result: str = "",
) -> Receipt:
    """`result` is the JSON text of what `effect()` will return. It replays nothing."""
    roles.require(user, roles.SETTLE, selection)
    if not isinstance(happened, bool):
        raise BadAnswer(_("Say whether it happened."))
    reason = service.checked_reason(reason, selection)
    if (result := result.strip()) and not (happened and len(selection) <= 1):
        raise BadAnswer(_("A result can only be given for one job, whose effect happened."))
    result = result and _checked_result(result)
    with db.transaction():
        replays.lock_open(selection)
        letter_effects.lock(replays.letters(selection), name)
        doubt = doubts.review(selection, name)
        if not (ready := doubt.plan.ready):
            return Receipt([], doubt.plan.blocked)
        letter_effects.settle(
            {effect.id for verdict in ready for effect in verdict.effects},
            Effect.State.DONE if happened else Effect.State.NOT_PERFORMED,
            result and _protected(result, ready[0].job),
            f"settled by {service.actor_name(user)}",
        )
        # Not the result itself: the log is kept for years, and cannot be corrected.
        details = {"effect": name, "happened": happened, "with_result": bool(result)}
        event = service.record(AuditEvent.Action.SETTLE, ready, user, reason, details)
    return Receipt(ready, doubt.plan.blocked, event)


def _checked_result(text: str) -> str:
    try:
        return payloads.dump(json.loads(text, parse_constant=_not_json), "JSON")
    except (ValueError, RecursionError) as error:
        raise BadAnswer(_("The result is not valid. %(error)s") % {"error": error}) from None


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}.")


def _protected(result: str, job_id: int) -> str:
    stored = Job.objects.values_list("payload", "secrets").get(pk=job_id)
    try:
        return Arguments.load(*stored).protect(result)
    except (UnknownTask, TypeError, ValueError):
        problem = _(
            "The job's arguments cannot be read, so a secret in the result would be missed."
        )
        raise BadAnswer(problem) from None
