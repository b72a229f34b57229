"""Which dead letters the address of a bulk action names. An address that names none means none."""

from copy import copy
from dataclasses import dataclass
from typing import Self

from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ERROR_FLAG, IGNORED_PARAMS, PAGE_VAR, SEARCH_VAR
from django.http import HttpRequest, QueryDict

from ...monitoring.inspection import search
from ...services.verdicts import Letters
from .. import lists
from ..base import KEPT, ReadOnlyAdmin

_NARROW_NOTHING = {*IGNORED_PARAMS, PAGE_VAR, ERROR_FLAG, KEPT} - {SEARCH_VAR}


@dataclass(frozen=True)
class Scope:
    # The query of the list that the person came from.
    filters: QueryDict
    # The parameter `scope`: "list" for all that the list shows, or the ids of the ticked rows.
    # Without it, a filter that narrows the list stands for its matches.
    named: str | None

    @classmethod
    def of_address(cls, request: HttpRequest) -> Self:
        filters = request.GET.copy()
        filters.pop("scope", None)
        return cls(filters, request.GET.get("scope"))

    @classmethod
    def of_menu(cls, request: HttpRequest) -> Self:
        """Return the scope of a choice in the list's "Action" menu."""
        ticked = ",".join(request.POST.getlist(ACTION_CHECKBOX_NAME))
        return cls(request.GET, ticked if request.POST.get("select_across", "0") == "0" else "list")

    @property
    def is_explicit(self) -> bool:
        if self.named is not None:
            return bool(self.named)
        return any(
            self.filters.get(name, "").strip() for name in self.filters.keys() - _NARROW_NOTHING
        )

    @property
    def query(self) -> str:
        """The scope as the end of an address."""
        query = self.filters.copy()
        if self.named is not None:
            query["scope"] = self.named
        return f"?{query.urlencode(safe=',')}".removesuffix("?")

    def letters(self, admin: ReadOnlyAdmin, request: HttpRequest) -> Letters:
        """Return the dead letters, or raise `IncorrectLookupParameters`."""
        if self.named in (None, "list"):
            of_list = copy(request)
            of_list.GET = self.filters  # type: ignore[assignment]
            return lists.matches(admin, of_list)
        try:
            ticked = [search.read_id(text) for text in str(self.named).split(",")]
        except ValueError as error:
            raise IncorrectLookupParameters(error) from None
        return admin.get_queryset(request).filter(pk__in=ticked)
