"""The list of pauses, tripped breakers and stopped ordering keys."""

from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from ...models import Key
from ...monitoring import trends, waits
from ...services import pausing, roles
from ..actions.pauses import PauseAction, ResumeAction
from ..base import ReadOnlyAdmin

_A_PAGE = 50


def listed(request: HttpRequest, page: str | None = None) -> dict[str, Any]:
    """
    Return the context of parts/pauses.html and parts/stopped_keys.html.

    People's pauses go first, because a breaker for each tenant can make thousands.
    """
    user = request.user
    holds = sorted(waits.holds(user), key=lambda hold: hold.kind == "breaker")
    shown = Paginator(holds, _A_PAGE).get_page(page)
    rows = [(h, bool(pausing.permitted(user, Key.Kind(h.key.kind), [h.name]))) for h in shown]
    stopped, stopped_count = waits.stopped_keys(user, _A_PAGE)
    return {
        "holds": rows,
        "holds_page": shown,
        "stopped_keys": stopped,
        "stopped_count": stopped_count,
        "is_narrowed": roles.whole_tasks(user, roles.VIEW) is not None,
    }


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
            "now": trends.now(),
            "may_pause": pausing.may_pause_anything(request.user),
        }
        return self.page(request, "flow/pauses.html", _("Pauses"), context)
