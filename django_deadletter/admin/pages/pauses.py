"""The list of outages, pauses, services and stopped ordering keys."""

from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from ...core.figures import interval
from ...models import Job, Key
from ...monitoring import services, trends, waits
from ...services import pausing, roles
from ...services.visibility import visible
from ..actions.pauses import PauseAction, ResumeAction
from ..base import ReadOnlyAdmin

_A_PAGE = 50
_OUTAGES_SHOWN = 5


def listed(request: HttpRequest, page: str | None = None) -> dict[str, Any]:
    """
    Return the context of parts/outages.html, parts/pauses.html and parts/stopped_keys.html.

    People's pauses go first, because a breaker for each tenant can make thousands.
    """
    user = request.user
    holds = sorted(waits.holds(user), key=lambda hold: hold.kind == "breaker")
    shown = Paginator(holds, _A_PAGE).get_page(page)
    outages = sorted((hold for hold in holds if hold.outage), key=lambda hold: -hold.waiting)

    def with_permission(hold: waits.Hold) -> tuple[waits.Hold, bool]:
        return hold, bool(pausing.permitted(user, Key.Kind(hold.key.kind), [hold.name]))

    stopped, stopped_count = waits.stopped_keys(user, _A_PAGE)
    return {
        "outages": [*map(with_permission, outages[:_OUTAGES_SHOWN])],
        "holds": [*map(with_permission, shown)],
        "holds_page": shown,
        "stopped_keys": stopped,
        "stopped_count": stopped_count,
        "is_narrowed": roles.whole_tasks(user, roles.VIEW) is not None,
    }


def _services(user: Any) -> list[dict[str, Any]]:
    """Return the rows of parts/services.html."""
    holds = [hold for hold in waits.InForce().holds if hold.key.scope == "service"]
    rows = []
    for service in services.stats(visible(user, Job.objects.all())):
        own = [hold for hold in holds if hold.name == service.name]
        is_paused = any(hold.kind == "service" for hold in own)
        may_pause = pausing.permitted(user, Key.Kind.SERVICE_PAUSE, [service.name])
        starts, period = service.limits.rate_limit or (0, 0.0)
        rate = {"starts": starts, "period": period and interval(period)}
        rows.append(
            {"service": service, "holds": own, "may_pause": may_pause and not is_paused, **rate}
        )
    return rows


class PauseAdmin(ReadOnlyAdmin):
    list_display_links = []
    view_permission = roles.VIEW
    console_actions = [PauseAction, ResumeAction]

    def get_urls(self) -> list[URLPattern]:
        page = path("", self.guarded(self.pauses), name="django_deadletter_pause_changelist")
        return [page, *self.action_urls()]

    def pauses(self, request: HttpRequest) -> HttpResponse:
        context = {
            **listed(request, request.GET.get("page")),
            "services": _services(request.user),
            "now": trends.now(),
            "may_pause": pausing.may_pause_anything(request.user),
        }
        return self.page(request, "flow/pauses.html", _("Pauses"), context)
