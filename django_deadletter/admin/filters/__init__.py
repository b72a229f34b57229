"""The lists' filters, and which of them each list has."""

from typing import Any

from django.db.models import DateTimeField
from django.utils.translation import gettext_lazy as _

from ...core.text import one_line
from ...errors import Category
from ...models import DeadLetter, Job, Member, ReplayItem
from ...monitoring import groups
from ...monitoring.inspection import search
from ...store import tags
from ...store.sets import ids_of, one_of
from .base import Filter, other_parameters
from .linked import AttemptsFilter, GatherFilter, ParentFilter, ReplayFilter
from .times import TimeFilter
from .values import (
    ChoiceFilter,
    ErrorTypeFilter,
    GroupFilter,
    NameFilter,
    StateFilter,
    TagFilter,
    ValueFilter,
)

__all__ = [
    "OF_JOBS",
    "OF_LETTERS",
    "ChoiceFilter",
    "DeadLetter",
    "Filter",
    "Job",
    "Member",
    "ReplayItem",
    "StateFilter",
    "for_field",
    "groups",
    "ids_of",
    "one_line",
    "one_of",
    "other_parameters",
    "search",
    "tags",
]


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
