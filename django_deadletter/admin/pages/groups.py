"""What the overview and a failure group's own page show of a group."""

from datetime import datetime
from functools import partial
from typing import Any

from django.db.models import OuterRef, Subquery
from django.http import Http404
from django.utils.translation import gettext_lazy as _

from ...models import Attempt, DeadLetter
from ...monitoring import groups
from ...monitoring.inspection import tracebacks
from ...services.verdicts import Letters
from ..base import task_name
from . import charts
from .charts import Link

_COMMONEST = 5
_LATEST = 10
_BREAKDOWNS = {
    "reason": _("Reason"),
    "environment": _("Environment"),
    "queue": _("Queue"),
    "owner": _("Owner"),
}


def rows(found: list[groups.Group]) -> list[dict[str, Any]]:
    last = Attempt.objects.filter(job=OuterRef("job")).order_by("-number").values("traceback")[:1]
    examples = DeadLetter.objects.filter(pk__in=[group.example.pk for group in found])
    traceback_of = dict(examples.values_list("pk", Subquery(last)))
    return [
        {
            "group": group,
            "task": task_name(group.example.task),
            "place": tracebacks.place(traceback_of.get(group.example.pk) or "", group.example.task),
            "line": charts.trend_line(group.trend),
            "recent": sum(group.trend),
        }
        for group in found
    ]


def page(visible: Letters, fingerprint: str, now: datetime, link: Link) -> dict[str, Any]:
    # PostgreSQL refuses to compare with a NUL.
    if not fingerprint.isprintable():
        raise Http404
    letters = visible.filter(fingerprint=fingerprint)
    found = groups.describe(letters, list(groups.ranked(letters, cleared=True)), now)
    if not found:
        raise Http404
    (group,) = found
    link = partial(link, fingerprint=fingerprint)
    # The details are about the work that is left, while there is any.
    state = DeadLetter.State.OPEN.value if group.open else "all"
    detailed = letters.filter(state=state) if group.open else letters
    breakdowns = {
        label: [
            (value, count, link(state=state, **{column: value}))
            for value, count in groups.commonest(detailed, column, _COMMONEST)
        ]
        for column, label in _BREAKDOWNS.items()
    }
    error = group.example.last_error
    return {
        **rows(found)[0],
        "charts": charts.deaths(letters, now, link),
        "breakdowns": breakdowns,
        "last_error": error,
        "traceback": error and tracebacks.parts(error.traceback, group.example.task),
        "latest": detailed.order_by("-died_at", "-pk")[:_LATEST],
        "latest_url": link(state=state),
    }
