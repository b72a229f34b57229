from typing import Any

from django.contrib import admin
from django.db.models import Count, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Now
from django.http import HttpRequest
from django.utils.text import Truncator
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..models import Replay, ReplayItem
from ..replay.verdicts import Cause
from .base import ReadOnlyAdmin, badge

_BLOCKED_SHOWN = 100


def _count(**filters: str) -> Subquery:
    # A subquery, so that only the replays on the page are counted.
    items = ReplayItem.objects.filter(replay=OuterRef("pk"), **filters)
    return Subquery(items.values("replay").annotate(count=Count("*")).values("count"))


class ReplayAdmin(ReadOnlyAdmin):
    list_display = ["number", "short_reason", "actor", "status", "succeeded", "created_at"]
    list_display_links = ["number", "short_reason"]
    list_filter = ["created_at"]
    detail_template = "replay.html"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Replay]:
        replays: QuerySet[Replay] = super().get_queryset(request)
        return replays.annotate(
            started=Q(start_at__lte=Now()), total=_count(), successes=_count(state="succeeded")
        )

    @admin.display(description=_("reason"))
    def short_reason(self, replay: Replay) -> str:
        return Truncator(replay.reason).chars(100)

    @admin.display(description=_("state"))
    def status(self, replay: Any) -> str:
        if replay.finished_at:
            return badge("finished", gettext("Finished"))
        if replay.started:
            return badge("running", gettext("Running"))
        return badge("scheduled", gettext("Scheduled"))

    @admin.display(description=_("succeeded"))
    def succeeded(self, replay: Any) -> str:
        counts = {"part": replay.successes or 0, "total": replay.total or 0}
        return gettext("%(part)s of %(total)s") % counts

    def detail_context(self, request: HttpRequest, obj: Replay) -> dict[str, Any]:
        items = ReplayItem.objects.filter(replay=obj)
        counts = dict(items.values_list("state").annotate(count=Count("*")))
        blocked = items.filter(state=ReplayItem.State.BLOCKED).order_by("pk")[:_BLOCKED_SHOWN]
        return {
            "replay": obj,
            "status": self.status(obj),
            "outcomes": [(s, counts[s.value]) for s in ReplayItem.State if s.value in counts],
            "blocked": [(item, Cause(item.cause).label) for item in blocked],
        }
