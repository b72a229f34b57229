"""Django's list, with only the filters that the console offers, and quick on a million rows."""

from collections.abc import Callable
from typing import Any

from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ORDER_VAR, ChangeList
from django.core.paginator import Paginator
from django.db.models import DateTimeField, QuerySet
from django.http import HttpRequest

from ..core.text import storable
from ..monitoring.inspection import search
from ..store import db

# By parameter of the address, a function that raises `ValueError` for a bad value.
Lookups = dict[str, Callable[[str], object]]


class ClampingPaginator(Paginator):  # type: ignore[type-arg]
    def validate_number(self, number: Any) -> int:
        # A list shrinks while people work on it, and Django would drop its filters.
        return max(1, min(int(number), self.num_pages))


class ConsoleChangeList(ChangeList):
    model_admin: Any

    def __init__(self, request: HttpRequest, *args: Any) -> None:
        # Django would drop a search that holds a NUL, and a preview would then match everything.
        cleaned = request.GET.copy()
        for name, texts in request.GET.lists():
            cleaned.setlist(
                name, [search.clean(t) if name == "q" else storable(t, 2000) for t in texts]
            )
        request.GET = cleaned  # type: ignore[assignment]
        super().__init__(request, *args)

    def get_filters(self, request: HttpRequest) -> Any:
        # Django lets a URL filter on any column, and ?payload__contains= would spell out secrets.
        offered: Lookups = dict(self.model_admin.linked_lookups)
        for spec in self.list_filter:
            offered |= _lookups_of(spec, self.model)
        given: Any = self.get_filters_params()
        try:
            for name, texts in given.items():
                for text in texts:
                    offered[name](text)
        except (KeyError, ValueError) as error:
            raise IncorrectLookupParameters(error) from None
        return super().get_filters(request)

    def get_results(self, request: HttpRequest) -> None:
        # A preview or an export takes all of `queryset`, and would count it for nothing.
        if getattr(request, "wants_all_matches", False):
            return
        with db.for_large_joins():
            super().get_results(request)
            if ORDER_VAR in self.params:
                len(self.result_list)  # Read now, because a sort goes through every row too.
        self.page_num = self.paginator.validate_number(self.page_num)


def matches(admin: Any, request: HttpRequest) -> QuerySet[Any]:
    """Return every row that the URL's filters match, or raise `IncorrectLookupParameters`."""
    request.wants_all_matches = True  # type: ignore[attr-defined]
    rows: QuerySet[Any] = admin.get_changelist_instance(request).queryset
    return rows


def _lookups_of(spec: Any, model: Any) -> Lookups:
    if isinstance(spec, str):  # One of Django's own, for a column of choices or of times.
        if isinstance(model._meta.get_field(spec), DateTimeField):
            return dict.fromkeys([f"{spec}__gte", f"{spec}__lt"], search.read_time)
        return {f"{spec}__exact": str}
    return dict.fromkeys(getattr(spec, "parameters", None) or [spec.parameter_name], str)
