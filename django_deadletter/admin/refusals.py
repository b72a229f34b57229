"""What a person is told in place of a bare 403: who may do it."""

from functools import partial
from typing import Any

from django.core.exceptions import PermissionDenied

from ..errors import Category
from ..models import DeadLetter
from ..monitoring.inspection import next_steps
from ..services import roles
from ..services.verdicts import Cause, Verdict
from ..store.dead_letters import replays


def denial(user: Any, error: PermissionDenied) -> dict[str, Any]:
    """Return the context of denied.html."""
    if not isinstance(error, roles.NotAllowed):
        return {"problem": str(error)}
    # The error's own text is left out, because it may name a task that this user may not see.
    context: dict[str, Any] = {
        "permission": error.permission,
        "is_narrowed": roles.may(user, error.permission),
    }
    # Someone with no part in the console is told no names.
    if roles.may(user, roles.VIEW):
        allows = error.allows or partial(roles.may_be_named_to, user)
        context["people"] = roles.people_who(error.permission, allows)
        context["groups"] = roles.groups_with(error.permission)
    return context


def handover(letter: DeadLetter, verdict: Verdict, may: dict[str, bool]) -> dict[str, Any]:
    """Return the context of casework/handover.html, if the next step is not this user's to take."""
    lacks_result = next_steps.lacks_result(letter) and verdict.cause
    if lacks_result or verdict.cause in (Cause.EFFECT_IN_DOUBT, Cause.EFFECT_CHANGED):
        action, permission = "settle", roles.SETTLE
    elif (letter.category, verdict.cause) == (Category.INVALID_INPUT, Cause.NOT_RETRYABLE):
        action, permission = "edit", roles.EDIT
    else:
        return {}
    if may[action] or letter.state != DeadLetter.State.OPEN:
        return {}
    one = replays.letters([letter.pk])
    people = roles.people_who(permission, lambda user: roles.covers(user, permission, one))
    return {"lacks": action, "people": people}
