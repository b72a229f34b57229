"""The filter by a range of times."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...monitoring.inspection import search
from .base import Filter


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
