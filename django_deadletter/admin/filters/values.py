"""Filters that offer a column's commonest values, and a box for typing any other."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any, ClassVar

from django.db.models import Count, Q, QuerySet
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core.text import one_line
from ...models import DeadLetter, Job
from ...monitoring import groups
from ...monitoring.inspection import search
from ...store import tags
from .base import Filter, read_choice

_OFFERED = 6
_SUGGESTED = 50
_MOST_COMBINATIONS = 2000
_LONGEST_LABEL = 70


class ValueFilter(Filter):
    """A filter by the values of one column. A repeated parameter means any of them."""

    column: ClassVar[str]
    # The columns that are counted in one query with it. With None, values can only be typed.
    counted_with: ClassVar[tuple[str, ...] | None] = None

    @property
    def values(self) -> list[Any]:
        return list(self.given.get(self.parameters[0], {}).values())

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows.filter(reduce(or_, (self._match(rows.model, text) for text in self.values)))

    def _match(self, model: Any, text: str) -> Q:
        exact, shown = Q((self.column, text)), self.shown_as(text.strip())
        # A stored value means itself alone, even if it is also how another one is shown.
        if shown == exact or model.objects.filter(exact).exists():
            return exact
        return shown

    def shown_as(self, text: str) -> Q:
        """Return the condition that the page shows a value as this text."""
        if text == gettext("None"):
            return Q((self.column, ""))
        if len(text) == _LONGEST_LABEL and text.endswith("…"):
            return Q((f"{self.column}__startswith", text[:-1]))
        return Q((self.column, text))

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        return one_line(value, _LONGEST_LABEL) or _("None")

    def choices(self, changelist: Any) -> Iterator[Any]:
        (name,), chosen = self.parameters, self.values
        counts = {} if chosen else dict(self._counts(changelist).most_common(_SUGGESTED))
        self.takes_text = not chosen and (not self.counted_with or len(counts) > _OFFERED)
        self.suggestions = list(counts) if self.takes_text else []
        # With one value there is nothing to choose, so it starts folded.
        self.is_open = bool(chosen) or len(counts) != 1
        if chosen:
            yield self.choice(changelist, _("All"), False)
        labels = {v: self.label(changelist, name, v) for v in chosen or list(counts)[:_OFFERED]}
        for value, label in labels.items():
            is_shared = list(labels.values()).count(label) > 1
            shown = value if is_shared else label
            choice = self.choice(changelist, shown, bool(chosen), **{name: value})
            yield choice | {"count": counts.get(value), "value": value}

    def _counts(self, changelist: Any) -> Counter[str]:
        counts: Counter[str] = Counter()
        for row in self._combinations(changelist):
            counts[row[self.column]] += row["count"]
        return counts

    def _combinations(self, changelist: Any) -> list[dict[str, Any]]:
        """Count the values among the matching rows. Columns with few values share one query."""
        if not (columns := self.counted_with):
            return []
        cache: dict[Any, list[Any]] = vars(changelist).setdefault("combinations", {})
        if columns not in cache:
            rows = changelist.queryset.values(*columns).annotate(count=Count("*"))
            cache[columns] = list(rows.order_by("-count", *columns)[:_MOST_COMBINATIONS])
        return cache[columns]


class NameFilter(ValueFilter):
    """A filter by a dotted name, which also takes the name without its module."""

    def shown_as(self, text: str) -> Q:
        shown = super().shown_as(text)
        return shown if "." in text else shown | Q((f"{self.column}__endswith", f".{text}"))


class ErrorTypeFilter(NameFilter):
    def label(self, changelist: Any, name: str, value: Any) -> Any:
        return super().label(changelist, name, value.rpartition(".")[2] or value)


class GroupFilter(ValueFilter):
    def shown_as(self, text: str) -> Q:
        if end := groups.LABEL_END.search(text):
            return Q(fingerprint__startswith=end[1])
        if names := re.fullmatch(r"(\w+): (\w+)", text):
            task, error = (rf"(^|\.){name}$" for name in names.groups())
            return Q(task__regex=task, error_type__regex=error)
        return Q(fingerprint=text)

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        rows: Any = (row for row in self._combinations(changelist) if row["fingerprint"] == value)
        if not (row := next(rows, None)):
            letters = changelist.root_queryset.filter(fingerprint=value).order_by()
            row = next(iter(letters.values("task", "error_type")[:1]), None)
        if not row:
            return super().label(changelist, name, value)
        return groups.label(row["task"], row["error_type"], value)


class TagFilter(ValueFilter):
    title = _("tag")
    parameters = ["tag"]

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        names = {*self.values, *map(search.clean, self.values)}
        is_job = rows.model is Job
        return rows.filter(tags.of_jobs(names) if is_job else tags.any_of(rows, names, "job_id"))


class ChoiceFilter(ValueFilter):
    """A filter by a column with choices. It takes a choice's value or its label."""

    options: ClassVar[dict[str, Any]]

    def read(self, name: str, text: str) -> Any:
        return read_choice(self.options, text)

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        if self.everything in self.values:
            return rows
        return rows.filter(Q((f"{self.column}__in", self.values)))

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        return self.options[value]

    def choices(self, changelist: Any) -> Iterator[Any]:
        (name,), chosen = self.parameters, self.values
        counts = Counter() if chosen else self._counts(changelist)
        offered = list(self.options)
        if self.counted_with:
            offered = chosen or [value for value, _count in counts.most_common()]
        self.is_open = len(counts) != 1
        if not self.everything and (chosen or not self.counted_with):
            yield self.choice(changelist, _("All"), not chosen)
        for value in offered:
            label = self.options.get(value, value)
            choice = self.choice(changelist, label, value in chosen, **{name: value})
            yield choice | {"count": counts.get(value)}


class StateFilter(ChoiceFilter):
    """A filter by state that starts with the open dead letters, because they are the work."""

    title = _("state")
    parameters = ["state"]
    column = "state"
    options = {**dict(DeadLetter.State.choices), "all": _("All")}
    default, everything = "open", "all"
