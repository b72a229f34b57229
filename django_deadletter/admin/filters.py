"""The lists' filters. They offer the commonest values, and a box for typing any other."""

from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, ClassVar
from urllib.parse import urlencode

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import Count, QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ..core.text import one_line
from ..errors import Category
from ..models import DeadLetter, Job
from ..monitoring.inspection.search import read_time
from ..store import tags
from .base import local_time

_OFFERED = 6
_SUGGESTED = 50
_MOST_COMBINATIONS = 2000


class StateFilter(admin.SimpleListFilter):
    """A filter by state that starts with the open dead letters, because they are the work."""

    title = _("state")
    parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [*DeadLetter.State.choices, ("all", _("All"))]

    def value(self) -> str:
        return super().value() or DeadLetter.State.OPEN

    def choices(self, changelist: Any) -> Iterator[Any]:
        choices = super().choices(changelist)
        next(choices)  # Django's "All", which here would mean "open".
        return choices

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset if self.value() == "all" else queryset.filter(state=self.value())


class _Filter(admin.ListFilter):
    """
    A filter that queries only when it is drawn, so a preview or an export pays nothing for it.
    """

    template = "django_deadletter/parts/filter.html"
    parameters: ClassVar[list[str]]

    def __init__(self, request: HttpRequest, params: Any, model: Any, model_admin: Any) -> None:
        super().__init__(request, params, model, model_admin)
        self.given: dict[str, list[str]] = {
            p: params.pop(p) for p in self.parameters if p in params
        }
        # The other filters, which its form has to send along.
        self.kept = [
            (name, value)
            for name, values in request.GET.lists()
            for value in values
            if name not in (*self.parameters, "p", "e")
        ]

    @property
    def without(self) -> str:
        return urlencode(self.kept)

    def has_output(self) -> bool:
        return True

    def expected_parameters(self) -> list[Any]:
        return self.parameters

    def choice(self, changelist: Any, label: Any, selected: bool, **chosen: str) -> dict[str, Any]:
        rest = changelist.get_query_string({**dict.fromkeys(self.parameters), **chosen})
        return {"display": label, "selected": selected, "query_string": rest}


class ValueFilter(_Filter):
    """A filter by exact values of one column. A repeated parameter means any of them."""

    column: ClassVar[str]
    # The columns that are counted in one query with it. With None, values can only be typed.
    counted_with: ClassVar[tuple[str, ...] | None]
    group_names: dict[str, str] = {}

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not self.given:
            return queryset
        return self.matching(queryset, self.given[self.parameters[0]])

    def matching(self, rows: QuerySet[Any], values: list[str]) -> QuerySet[Any]:
        return rows.filter(**{f"{self.column}__in": values})

    def choices(self, changelist: Any) -> Iterator[Any]:
        (parameter,) = self.parameters
        chosen = self.given.get(parameter, [])
        counts = {} if chosen else dict(self._counts(changelist).most_common(_SUGGESTED))
        offered = len(Category) if self.column == "category" else _OFFERED
        self.takes_text = not chosen and (not self.counted_with or len(counts) > offered)
        self.suggestions = list(counts) if self.takes_text else []
        # With one value there is nothing to choose, so it starts folded.
        self.is_open = bool(chosen) or len(counts) != 1
        if chosen:
            yield self.choice(changelist, _("All"), False)
        for value in chosen or list(counts)[:offered]:
            choice = self.choice(changelist, self._label(value), bool(chosen), **{parameter: value})
            yield choice | {"count": counts.get(value), "value": value}

    @property
    def labels(self) -> list[str]:
        """
        The chosen values, for above the list.

        They are joined, because they are removed as one.
        """
        return [", ".join(str(self._label(v)) for v in values) for values in self.given.values()]

    def _label(self, value: str) -> Any:
        if self.column == "category" and value in Category.values:
            return Category(value).label
        if self.column == "fingerprint":
            value = self.group_names.get(value, value)
        if self.column == "error_type":
            value = value.rpartition(".")[2]
        return one_line(value, 70) or _("None")

    def _counts(self, changelist: Any) -> Counter[str]:
        """Count the values among the matching rows. Columns with few values share one query."""
        counts: Counter[str] = Counter()
        if columns := self.counted_with:
            cache = vars(changelist).setdefault("combinations", {})
            if columns not in cache:
                rows = changelist.queryset.values(*columns).annotate(count=Count("*"))
                cache[columns] = list(rows.order_by("-count", *columns)[:_MOST_COMBINATIONS])
            for row in cache[columns]:
                counts[row[self.column]] += row["count"]
            if self.column == "fingerprint":
                self.group_names = {row["fingerprint"]: _group_name(row) for row in cache[columns]}
        return counts


class TagFilter(ValueFilter):
    title = _("tag")
    parameters = ["tag"]
    column = "tag"
    counted_with = None

    def matching(self, rows: QuerySet[Any], values: list[str]) -> QuerySet[Any]:
        is_job = rows.model is Job
        return rows.filter(tags.of_jobs(values) if is_job else tags.any_of(rows, values, "job_id"))


def _group_name(row: dict[str, Any]) -> str:
    return ": ".join(row[column].rpartition(".")[2] for column in ("task", "error_type"))


def by(
    parameter: str, title: Any, column: str = "", counted_with: tuple[str, ...] | None = None
) -> Any:
    """Return a `ValueFilter` class for one parameter."""
    attributes = {"parameters": [parameter], "title": title, "column": column or parameter}
    return type("ValueFilter", (ValueFilter,), attributes | {"counted_with": counted_with})


class DeathFilter(_Filter):
    title = _("time of death")
    template = "django_deadletter/parts/time_filter.html"
    parameters = ["died_at__gte", "died_at__lt"]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        try:
            self.bounds = {name: read_time(v[-1]) for name, v in self.given.items() if v[-1]}
        except ValueError as error:
            raise IncorrectLookupParameters(error) from None
        return queryset.filter(**self.bounds)

    @property
    def labels(self) -> list[str]:
        times = (self.bounds.get(name) for name in self.parameters)
        shown = (local_time(t) if t else "…" for t in times)
        return [" \N{EN DASH} ".join(shown)] if self.bounds else []

    def choices(self, changelist: Any) -> Iterator[Any]:
        yield self.choice(changelist, _("Any time"), not self.bounds)
        for hours, label in (
            (1, _("Past hour")),
            (24, _("Past 24 hours")),
            (168, _("Past 7 days")),
        ):
            since = timezone.now().replace(microsecond=0) - timedelta(hours=hours)
            yield self.choice(changelist, label, False, died_at__gte=since.isoformat())


_FEW = ("task", "category", "error_type", "fingerprint", "environment", "queue", "source", "owner")

OF_LETTERS = [
    StateFilter,
    by("task", _("task"), counted_with=_FEW),
    by("category__exact", _("category"), "category", _FEW),
    by("reason", _("reason"), counted_with=("reason",)),
    by("error_type", _("error type"), counted_with=_FEW),
    TagFilter,
    DeathFilter,
    by("fingerprint", _("failure group"), counted_with=_FEW),
    by("owner", _("owner"), counted_with=_FEW),
    by("environment", _("environment"), counted_with=_FEW),
    by("queue", _("queue"), counted_with=_FEW),
    by("source", _("source"), counted_with=_FEW),
]
# Counting the values of a million jobs would take too long.
OF_JOBS = [
    "state",
    by("task", _("task")),
    by("queue", _("queue")),
    TagFilter,
    "enqueued_at",
]
