"""Django's list, with only the filters that the console offers, and quick on a million rows."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, cast

from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.templatetags import admin_list
from django.contrib.admin.views.main import ORDER_VAR, PAGE_VAR, SEARCH_VAR, ChangeList
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import escape, strip_tags
from django.utils.safestring import mark_safe
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from ..core.text import one_line, storable
from ..monitoring.inspection import search
from ..store import db
from . import filters


class Chip(NamedTuple):
    """One value that narrows a list, as it is shown above the list."""

    title: Any
    label: Any
    # The list's query without it.
    without: str
    # Why the value cannot be used.
    problem: str = ""


class ClampingPaginator(Paginator):  # type: ignore[type-arg]
    def validate_number(self, number: Any) -> int:
        # A list shrinks while people work on it, and Django would drop its filters.
        return max(1, min(int(number), self.num_pages))


class ConsoleChangeList(ChangeList):
    model_admin: Any
    is_parallel = False
    # Whether more rows match than are listed.
    is_cut_short = False

    def __init__(self, request: HttpRequest, *args: Any) -> None:
        # Django would drop a search that holds a NUL, and a preview would then match everything.
        cleaned = request.GET.copy()
        for name, texts in request.GET.lists():
            cleaned.setlist(
                name, [search.clean(t) if name == "q" else storable(t, 2000) for t in texts]
            )
        request.GET = cleaned  # type: ignore[assignment]
        self._given = cleaned
        self.kept_by_search = filters.other_parameters(request, SEARCH_VAR)
        super().__init__(request, *args)

    def get_filters(self, request: HttpRequest) -> Any:
        # Django lets a URL filter on any column, and ?payload__contains= would spell out secrets.
        # So what the filters leave of the parameters never reaches a query.
        self._unknown: Any = self.get_filters_params()
        kinds: Any = self.list_filter
        kinds = (filters.for_field(self.model, k) if isinstance(k, str) else k for k in kinds)
        specs = [kind(request, self._unknown, self.model, self.model_admin) for kind in kinds]
        if not self.search_fields and self.query:
            self._unknown[SEARCH_VAR] = [self.query]
        self.is_valid = not (self._unknown or any(spec.problems for spec in specs))
        return specs, True, {}, False, bool(self.get_filters_params())

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Any]:
        rows: QuerySet[Any] = super().get_queryset(request, exclude_parameters)
        # To drop a bad filter, as Django does, would widen the list and its "Replay all".
        return rows if self.is_valid else rows.none()

    @cached_property
    def chips(self) -> list[Chip]:
        """Everything that narrows the list, and every value that it could not read."""
        chips = []
        for spec in cast(list[filters.Filter], self.filter_specs):
            for name in spec.parameters:
                title, lifted = spec.title_of(name), spec.everything
                for text, value in spec.given.get(name, {}).items():
                    if value != lifted:
                        label = spec.label(self, name, value)
                        chips.append(Chip(title, label, self._without(name, text, lifted)))
                for text, problem in spec.problems.get(name, {}).items():
                    chips.append(Chip(title, one_line(text), self._without(name, text), problem))
        if self.query and self.search_fields:
            chips.append(Chip(_("search"), self.query, self.get_query_string({SEARCH_VAR: None})))
        for name, texts in self._unknown.items():
            without, problem = (
                self.get_query_string({name: None}),
                _("This list has no such filter."),
            )
            chips.append(Chip(one_line(name), one_line(", ".join(texts)), without, problem))
        return chips

    def _without(self, name: str, text: str, otherwise: str | None = None) -> str:
        rest: Any = [other for other in self._given.getlist(name) if other != text]
        return self.get_query_string({name: rest or otherwise})

    @cached_property
    def headers(self) -> list[Any]:
        return list(admin_list.result_headers(self))

    def rows(self) -> Iterator[list[str]]:
        """Yield each row's cells. A cell names its column, for a list too narrow for a table."""
        labels = [capfirst(strip_tags(header["text"])) for header in self.headers]
        for row in self.result_list:
            cells = zip(admin_list.items_for_result(self, row, None), labels, strict=True)
            # Each begins with "<td" or "<th".
            yield [mark_safe(f'{c[:3]} data-label="{escape(name)}"{c[3:]}') for c, name in cells]

    def pages(self) -> Iterator[tuple[Any, str]]:
        """Yield the page numbers to show, each with its query unless it is this page or a gap."""
        if self.multi_page and not (self.show_all and self.can_show_all):
            for page in self.paginator.get_elided_page_range(self.page_num):
                is_link = isinstance(page, int) and page != self.page_num
                yield page, self.get_query_string({PAGE_VAR: page}) if is_link else ""

    def get_results(self, request: HttpRequest) -> None:
        # A preview or an export takes all of `queryset`, and would count it for nothing.
        if getattr(request, "wants_all_matches", False):
            return
        with db.for_large_joins(self.is_parallel):
            super().get_results(request)
            if ORDER_VAR in self.params:
                len(self.result_list)  # Read now, because a sort goes through every row too.
        self.page_num = self.paginator.validate_number(self.page_num)


def matches(admin: Any, request: HttpRequest) -> QuerySet[Any]:
    """Return every row that the URL's filters match, or raise `IncorrectLookupParameters`."""
    request.wants_all_matches = True  # type: ignore[attr-defined]
    changelist = admin.get_changelist_instance(request)
    if not changelist.is_valid:
        raise IncorrectLookupParameters
    rows: QuerySet[Any] = changelist.queryset
    return rows
