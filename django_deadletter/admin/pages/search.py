"""One search over jobs in every state, dead letters and the effects still kept."""

from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from ...monitoring.inspection import arguments, findings, search
from ...store import db
from ..base import ReadOnlyAdmin

_KEYS_A_PAGE = 25


def search_page(admin: ReadOnlyAdmin, request: HttpRequest) -> HttpResponse:
    query = search.clean(request.GET.get("q", ""))
    context = {"query": query, "is_search": True, **(_find(request, query) if query else {})}
    return admin.page(request, "search.html", _("Search"), context)


@db.for_large_joins()
def _find(request: HttpRequest, query: str) -> dict[str, Any]:
    found = findings.Findings(request.user, query)
    page = Paginator(found.ranked, _KEYS_A_PAGE).get_page(request.GET.get("page"))
    found.fill(list(page))
    limits = {"jobs": search.MANY, "letters": findings.MOST_LETTERS}
    return {"found": found, "page": page, "most": limits | {"arguments": arguments.MOST_COMPARED}}
