"""The list of pauses and tripped breakers."""

from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from ...models import DeadLetter, Key
from ...monitoring import trends, waits
from ...services import pausing, roles
from ..actions.pauses import PauseAction, ResumeAction
from ..base import ReadOnlyAdmin

_A_PAGE = 50


def listed(request: HttpRequest, page: str | None = None) -> dict[str, Any]:
    """
    Return the context of parts/pauses.html.

    People's pauses go first, because a breaker for each tenant can make thousands.
    """
    user = request.user
    holds = sorted(waits.holds(user), key=lambda hold: hold.kind == "breaker")
    shown = Paginator(holds, _A_PAGE).get_page(page)
    rows = [(h, bool(pausing.permitted(user, Key.Kind(h.key.kind), [h.name]))) for h in shown]
    return {"holds": rows, "holds_page": shown}


class PauseAdmin(ReadOnlyAdmin):
    list_display_links = []
    view_permission = roles.VIEW
    console_actions = [PauseAction, ResumeAction]

    def get_urls(self) -> list[URLPattern]:
        page = path("", self.guarded(self.pauses), name="django_deadletter_pause_changelist")
        return [page, *self.action_urls()]

    def pauses(self, request: HttpRequest) -> HttpResponse:
        stopping = roles.within(request.user, roles.VIEW, waits.stopping_letters())
        first: list[DeadLetter] = list(stopping.order_by("died_at")[:_A_PAGE])
        context = {
            **listed(request, request.GET.get("page")),
            "now": trends.now(),
            "stopping": first,
            "stopped": stopping.count(),
            "may_pause": PauseAction.is_allowed(request.user),
        }
        return self.page(request, "flow/pauses.html", _("Pauses"), context)
