"""Template tags for what maintenance carries out: how far it is, and whether anything runs it."""

from typing import Any

from django import template

from ..models import AuditEvent
from ..policy import sources
from ..services import roles
from ..services.bulk import decisions
from ..services.verdicts import Cause
from ..store.status import stalls

register = template.Library()


@register.inclusion_tag("django_deadletter/parts/unattended.html")
def warn_if_unattended(alive: bool | None = None) -> dict[str, bool]:
    """Warn if no worker is alive. A project with a bridge may run only `deadletter reap`."""
    alive = bool(stalls.live_workers()) if alive is None else alive
    has_bridge = bool(sources.registered)
    is_reaped = not alive and has_bridge and stalls.was_reaped_lately()
    return {"alive": alive, "has_bridge": has_bridge, "is_reaped": is_reaped}


@register.inclusion_tag("django_deadletter/parts/bulk_progress.html", takes_context=True)
def bulk_progress(context: Any, event: AuditEvent) -> dict[str, Any]:
    """Show how far the workers are with a decision, and what they have left out."""
    user, bulk = context["request"].user, event.bulk
    # The dead letters that were left out are no subjects, so `ACCESS` has not been asked of them.
    is_told = event.actor_id == str(user.pk) or roles.whole_tasks(user, roles.VIEW) is None
    left_out = [
        (Cause(cause).label, count, ids if is_told and cause != Cause.GONE else [])
        for cause, (count, ids) in (bulk.left_out.items() if bulk else ())
    ]
    return {"request": context["request"], "event": event, "bulk": bulk, "left_out": left_out}


@register.inclusion_tag("django_deadletter/parts/bulk_under_way.html", takes_context=True)
def bulk_under_way(context: Any, warn: bool = False) -> dict[str, Any]:
    """List the unfinished decisions, whose dead letters look as if nobody had decided."""
    user = context["request"].user
    events, may_follow = decisions.under_way(user), roles.may(user, "view_auditevent")
    return {"request": context["request"], "events": events, "may_follow": may_follow, "warn": warn}
