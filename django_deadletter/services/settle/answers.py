"""A person's word on whether an effect in doubt happened. `doubts` has the preview."""

import json
from collections.abc import Sequence
from typing import NoReturn

from django.utils.translation import gettext as _

from ...errors import UnknownTask
from ...models import AuditEvent, Effect, Job
from ...payloads import encoding
from ...payloads.arguments import Arguments
from ...store import db, letter_effects, replays
from .. import decisions, roles
from ..decisions import Receipt
from ..selection import Selection
from . import doubts


class BadAnswer(decisions.Refused):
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
    jobs = replays.letters(selection).values_list("job_id", flat=True)
    result = checked_answer(happened, result, list(jobs[:2]))
    reason = decisions.checked_reason(reason, selection)
    with db.transaction():
        replays.lock_open(selection)
        letter_effects.lock(replays.letters(selection), name)
        doubt = doubts.review(selection, name)
        if not (ready := doubt.plan.ready):
            return Receipt([], doubt.plan.blocked)
        letter_effects.settle(
            {effect.id for verdict in ready for effect in verdict.effects},
            Effect.State.DONE if happened else Effect.State.NOT_PERFORMED,
            result,
            f"settled by {decisions.actor_name(user)}",
        )
        # Not the result itself: the log is kept for years, and cannot be corrected.
        details = {"effect": name, "happened": happened, "with_result": bool(result)}
        event = decisions.record(AuditEvent.Action.SETTLE, ready, user, reason, details)
    return Receipt(ready, doubt.plan.blocked, event)


def checked_answer(happened: bool | None, result: str, job_ids: Sequence[int]) -> str:
    """The text to store for a result that a person has typed, or nothing if they gave none."""
    if not isinstance(happened, bool):
        raise BadAnswer(_("Say whether it happened."))
    if (result := result.strip()) and not (happened and len(job_ids) <= 1):
        raise BadAnswer(_("A result can only be given for one job, whose effect happened."))
    return _protected(_checked_result(result), job_ids[0]) if result and job_ids else ""


def _checked_result(text: str) -> str:
    try:
        return encoding.dump(json.loads(text, parse_constant=_not_json), "JSON")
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
