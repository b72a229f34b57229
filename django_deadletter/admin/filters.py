"""The lists' filters. They offer the commonest values, and a box for typing any other."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import reduce
from operator import or_
from typing import Any, ClassVar

from django.contrib import admin
from django.db.models import Count, DateTimeField, Q, QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core.text import one_line
from ..errors import Category
from ..models import DeadLetter, Job, Member, ReplayItem
from ..monitoring import groups
from ..monitoring.inspection import search
from ..store import tags
from ..store.sets import ids_of, one_of

_OFFERED = 6
_SUGGESTED = 50
_MOST_COMBINATIONS = 2000
_LONGEST_LABEL = 70


class Filter(admin.ListFilter):
    """
    A filter that queries only when it is drawn, so a preview or an export pays nothing for it.

    If it has a value that it cannot read, it matches nothing.
    """

    # Its part of the sidebar. With None, only other pages' links set it.
    template: Any = "django_deadletter/parts/filter.html"
    parameters: ClassVar[list[str]]
    # The value that applies when the address has none, and the value that lifts it.
    default: ClassVar[str] = ""
    everything: ClassVar[str | None] = None

    def __init__(self, request: HttpRequest, params: Any, model: Any, model_admin: Any) -> None:
        super().__init__(request, params, model, model_admin)
        # By parameter and then by text, what was read, and what is wrong with the rest.
        self.given: dict[str, dict[str, Any]] = {}
        self.problems: dict[str, dict[str, str]] = {}
        for name in self.parameters:
            for text in params.pop(name, [self.default] if self.default else []):
                try:
                    if (value := self.read(name, text)) is not None:
                        self.given.setdefault(name, {})[text] = value
                except ValueError as error:
                    self.problems.setdefault(name, {})[text] = str(error)
        self.kept = other_parameters(request, *self.parameters)

    def read(self, name: str, text: str) -> Any:
        """Return a parameter's value, or None if it is blank. Raise `ValueError` with advice."""
        return text

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        raise NotImplementedError

    def title_of(self, name: str) -> Any:
        return self.title

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        """Return a value as a chip shows it."""
        return value

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.problems:
            return queryset.none()
        return self.matching(queryset) if self.given else queryset

    def has_output(self) -> bool:
        return True

    def expected_parameters(self) -> list[Any]:
        return self.parameters

    def choice(self, changelist: Any, label: Any, selected: bool, **chosen: Any) -> dict[str, Any]:
        rest = changelist.get_query_string({**dict.fromkeys(self.parameters), **chosen})
        return {"display": label, "selected": selected, "query_string": rest}


def other_parameters(request: HttpRequest, *own: str) -> list[tuple[str, str]]:
    """Return the parameters that a form has to send along, so that the other filters stay."""
    given = ((name, text) for name, texts in request.GET.lists() for text in texts)
    return [(name, text) for name, text in given if name not in (*own, "p", "e")]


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
        return _read_choice(self.options, text)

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


def _read_choice(options: dict[str, Any], text: str) -> str:
    for value, label in options.items():
        if text.strip().casefold() in (value, str(label).casefold()):
            return value
    listed = ", ".join(map(str, options.values()))
    raise ValueError(gettext("Choose one of these: %(choices)s.") % {"choices": listed})


def _read_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise ValueError(gettext("Give a whole number."))
    return int(text)


class StateFilter(ChoiceFilter):
    """A filter by state that starts with the open dead letters, because they are the work."""

    title = _("state")
    parameters = ["state"]
    column = "state"
    options = {**dict(DeadLetter.State.choices), "all": _("All")}
    default, everything = "open", "all"


class TimeFilter(Filter):
    template = "django_deadletter/parts/time_filter.html"

    def read(self, name: str, text: str) -> Any:
        try:
            return search.read_time(text) if text.strip() else None
        except ValueError:
            raise ValueError(gettext("Give a time such as 2030-01-31 14:00.")) from None

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows.filter(
            Q(*((n, at) for n, given in self.given.items() for at in given.values()))
        )

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        text = gettext("from %(time)s") if name.endswith("gte") else gettext("before %(time)s")
        return text % {"time": _local(value).isoformat(" ", "seconds")}

    @property
    def fields(self) -> list[tuple[str, Any, str]]:
        """The form's two fields, each with its name, its label and its value."""
        fields = []
        for name, label in zip(self.parameters, (_("From"), _("Before")), strict=True):
            at = next(iter(self.given.get(name, {}).values()), None)
            fields.append((name, label, _local(at).isoformat("T", "seconds") if at else ""))
        return fields

    def choices(self, changelist: Any) -> Iterator[Any]:
        yield self.choice(changelist, _("Any time"), not (self.given or self.problems))
        now = timezone.now().replace(microsecond=0)
        for hours, label in (
            (1, _("Past hour")),
            (24, _("Past 24 hours")),
            (168, _("Past 7 days")),
        ):
            since = (now - timedelta(hours=hours)).isoformat()
            yield self.choice(changelist, label, False, **{self.parameters[0]: since})


def _local(at: datetime) -> datetime:
    return timezone.make_naive(at) if at.tzinfo else at


class AttemptsFilter(Filter):
    title = _("attempts")
    template = None
    parameters = ["attempts__gt"]

    def read(self, name: str, text: str) -> Any:
        return _read_number(text)

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows.filter(attempts__gt=max(self.given["attempts__gt"].values()))

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        return gettext("more than %(count)s") % {"count": value}


class ParentFilter(Filter):
    title = _("enqueued by job")
    template = None
    parameters = ["parent"]

    def read(self, name: str, text: str) -> Any:
        return _read_number(text)

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows.filter(parent__in=self.given["parent"].values())


class GatherFilter(Filter):
    """A filter by gather, with which a parent's page links to its members."""

    title = _("member of gather")
    template = None
    parameters = ["gather"]

    def read(self, name: str, text: str) -> Any:
        return _read_number(text)

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        members = Member.objects.filter(gather_id__in=self.given["gather"].values())
        column = "pk" if rows.model is Job else "job_id"
        return rows.filter(one_of(column, ids_of(members, "job_id")))


class ReplayFilter(Filter):
    """A filter by replay and outcome, with which a replay's page links to its dead letters."""

    title = _("replay")
    template = None
    parameters = ["replay_items__replay", "replay_items__state"]

    def read(self, name: str, text: str) -> Any:
        if name.endswith("state"):
            return _read_choice(dict(ReplayItem.State.choices), text)
        return _read_number(text)

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        items = ReplayItem.objects.all()
        for name, given in self.given.items():
            items = items.filter(Q((f"{name.partition('__')[2]}__in", list(given.values()))))
        return rows.filter(pk__in=items.values("letter"))

    def title_of(self, name: str) -> Any:
        return _("outcome of the replay") if name.endswith("state") else self.title

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        return ReplayItem.State(value).label if name.endswith("state") else value


def by(column: str, title: Any, kind: type[Filter] = ValueFilter, **attributes: Any) -> Any:
    """Return a filter class for one column."""
    own = {"parameters": [column], "title": title, "column": column}
    return type(kind.__name__, (kind,), own | attributes)


def for_field(model: Any, name: str) -> Any:
    """Return the filter class for a name in `list_filter`: a column of times, or of choices."""
    field = model._meta.get_field(name)
    if isinstance(field, DateTimeField):
        return by(name, field.verbose_name, TimeFilter, parameters=[f"{name}__gte", f"{name}__lt"])
    options, parameters = dict(field.flatchoices), [f"{name}__exact"]
    return by(name, field.verbose_name, ChoiceFilter, parameters=parameters, options=options)


_FEW = ("task", "category", "error_type", "fingerprint", "environment", "queue", "source", "owner")

OF_LETTERS = [
    StateFilter,
    by("task", _("task"), NameFilter, counted_with=_FEW),
    by(
        "category",
        _("category"),
        ChoiceFilter,
        parameters=["category__exact"],
        options=dict(Category.choices),
        counted_with=_FEW,
    ),
    by("reason", _("reason"), counted_with=("reason",)),
    by("error_type", _("error type"), ErrorTypeFilter, counted_with=_FEW),
    TagFilter,
    "died_at",
    by("fingerprint", _("failure group"), GroupFilter, counted_with=_FEW),
    by("owner", _("owner"), counted_with=_FEW),
    by("environment", _("environment"), counted_with=_FEW),
    by("queue", _("queue"), counted_with=_FEW),
    by("source", _("source"), counted_with=_FEW),
    ReplayFilter,
    GatherFilter,
]
# Counting the values of a million jobs would take too long.
OF_JOBS = [
    "state",
    by("task", _("task"), NameFilter),
    by("queue", _("queue")),
    TagFilter,
    "enqueued_at",
    by("worker", _("worker"), template=None),
    AttemptsFilter,
    ParentFilter,
    GatherFilter,
    by("request_id", _("request id"), template=None),
]
