"""Filters with no place in the sidebar, which other pages' links set."""

from typing import Any

from django.db.models import Q, QuerySet
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...models import Job, Member, ReplayItem
from ...store.sets import ids_of, one_of
from .base import Filter, read_choice, read_number


class AttemptsFilter(Filter):
    title = _("attempts")
    template = None
    parameters = ["attempts__gt"]

    def read(self, name: str, text: str) -> Any:
        return read_number(text)

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows.filter(attempts__gt=max(self.given["attempts__gt"].values()))

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        return gettext("more than %(count)s") % {"count": value}


class ParentFilter(Filter):
    title = _("enqueued by job")
    template = None
    parameters = ["parent"]

    def read(self, name: str, text: str) -> Any:
        return read_number(text)

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows.filter(parent__in=self.given["parent"].values())


class GatherFilter(Filter):
    """A filter by gather, with which a parent's page links to its members."""

    title = _("member of gather")
    template = None
    parameters = ["gather"]

    def read(self, name: str, text: str) -> Any:
        return read_number(text)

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
            return read_choice(dict(ReplayItem.State.choices), text)
        return read_number(text)

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        items = ReplayItem.objects.all()
        for name, given in self.given.items():
            items = items.filter(Q((f"{name.partition('__')[2]}__in", list(given.values()))))
        return rows.filter(pk__in=items.values("letter"))

    def title_of(self, name: str) -> Any:
        return _("outcome of the replay") if name.endswith("state") else self.title

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        return ReplayItem.State(value).label if name.endswith("state") else value
