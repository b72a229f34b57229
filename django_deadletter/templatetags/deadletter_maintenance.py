"""A template tag that warns when no process would carry a replay out."""

from django import template

from ..policy import sources
from ..store.status import stalls

register = template.Library()


@register.inclusion_tag("django_deadletter/parts/unattended.html")
def warn_if_unattended(alive: bool | None = None) -> dict[str, bool]:
    """Warn if no worker is alive. A project with a bridge may run only `deadletter reap`."""
    alive = bool(stalls.live_workers()) if alive is None else alive
    has_bridge = bool(sources.registered)
    is_reaped = not alive and has_bridge and stalls.was_reaped_lately()
    return {"alive": alive, "has_bridge": has_bridge, "is_reaped": is_reaped}
