"""Actions on the rows that their address names. An address that names none means none."""

from copy import copy
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ERROR_FLAG, IGNORED_PARAMS, PAGE_VAR, SEARCH_VAR
from django.db.models import QuerySet
from django.http import HttpResponse, HttpResponseRedirect, QueryDict
from django.utils.translation import gettext

from ...monitoring.inspection import search
from ...services import selection
from ...services.selection import Selection
from .. import lists
from ..base import KEPT
from .base import ConsoleAction

_NARROW_NOTHING = {*IGNORED_PARAMS, PAGE_VAR, ERROR_FLAG} - {SEARCH_VAR}


class ScopedAction(ConsoleAction):
    """
    An action on any number of a list's rows: a preview first, and then its confirmation.

    Its address names one row by `12/<name>/`, ticked rows by `?scope=12,13`, or a list's matches by
    that list's filters. All of an unfiltered list takes `?scope=list`.
    """

    routes = ("{name}/", "<object_id>/{name}/")

    def preview(self, rows: QuerySet[Any]) -> HttpResponse:
        """Show what would happen, with a signed selection for `post` to confirm."""
        raise NotImplementedError

    @cached_property
    def chosen(self) -> Selection:
        """What the preview offered. This raises `BadSignature` for a form without its preview."""
        return selection.unsign(self.posted("selection"), self.name)

    def refuse_preview(self) -> HttpResponse:
        problem = gettext("That preview is not valid, so nothing was done.")
        return self.leave(problem, messages.ERROR)

    @property
    def list_url(self) -> str:
        if self.object_id or not self._filters:
            return super().list_url
        return f"{self._page('changelist')}?{self._filters.urlencode()}"

    @property
    def back_url(self) -> str:
        if self.object_id.isdecimal():
            return self.url(f"{self.admin.opts.model_name}_change", self.object_id)
        return self.list_url

    def open_from_menu(self) -> HttpResponse:
        """Redirect a choice in the list's menu to the address that names its rows."""
        self.check_permission()
        filters = self.request.GET.urlencode()
        if self.posted("select_across") == "1":
            query = [filters, "scope=list"]
        else:
            # The filters are only the way back, so that they never stand in for the ticked rows.
            ticked = ",".join(self.request.POST.getlist(ACTION_CHECKBOX_NAME))
            query = [
                urlencode({"scope": ticked}, safe=","),
                filters and urlencode({KEPT: filters}),
            ]
        return HttpResponseRedirect(f"{self._page(self.name)}?{'&'.join(filter(None, query))}")

    def get(self, error: str = "") -> HttpResponse:
        try:
            rows = self._rows()
        except IncorrectLookupParameters:
            problem = gettext("That filter is not valid.")
            return self.leave(problem, messages.ERROR, self._page("changelist"))
        if rows is None:
            text = gettext("No %(rows)s were chosen. Choose them in this list.")
            return self.leave(
                text % {"rows": self.admin.opts.verbose_name_plural}, messages.WARNING
            )
        return self.preview(rows)

    @cached_property
    def _filters(self) -> QueryDict:
        filters = self.request.GET.copy()
        for name in "scope", KEPT:
            filters.pop(name, None)
        return filters

    def _rows(self) -> QuerySet[Any] | None:
        """Return the rows that the address names, or raise `IncorrectLookupParameters`."""
        scope, filters = self.request.GET.get("scope"), self._filters
        if self.object_id:
            row = self.admin.find(self.request, self.object_id)
            return self.admin.get_queryset(self.request).filter(pk=row.pk)
        narrows = any(filters.get(name, "").strip() for name in filters.keys() - _NARROW_NOTHING)
        if scope == "list" or (scope is None and narrows):
            of_list = copy(self.request)
            of_list.GET = filters  # type: ignore[assignment]
            return lists.matches(self.admin, of_list)
        if not scope:
            return None
        try:
            ticked = [search.read_id(text) for text in scope.split(",")]
        except ValueError as error:
            raise IncorrectLookupParameters(error) from None
        # One that has left the list since it was ticked stays, so the preview says who took it.
        return self.admin.get_queryset(self.request).filter(pk__in=ticked)

    def _page(self, name: str) -> str:
        return self.admin.url(f"{self.admin.opts.model_name}_{name}")
