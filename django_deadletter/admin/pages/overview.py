"""The first page for whoever is on call, and the page of one failure group."""

from datetime import datetime
from functools import partial
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.http import urlencode
from django.utils.translation import gettext as _

from ...models import DeadLetter, Job, ReplayItem, Worker
from ...models.base import as_local
from ...monitoring import figures, trends
from ...monitoring.groups import describe, ranked
from ...monitoring.tasks import History, uncounted_since
from ...services import roles
from ...services.replay import progress
from ...services.verdicts import Letters
from ...services.visibility import visible
from ...store import db, leases
from ...store.activity import SPANS
from ...store.sets import ids_of, one_of
from .. import refreshing
from ..actions.dismiss import DismissAction
from ..actions.replay import ReplayAction
from ..actions.settle import SettleAction
from ..base import ReadOnlyAdmin
from . import charts, groups, pauses, tiles

_GROUPS_A_PAGE = 25
_STOPPED_SHOWN = 10
# The buttons of a failure group, which lead to the dead letters' own URLs.
_GROUP_ACTIONS = (ReplayAction, DismissAction, SettleAction)


class OverviewAdmin(ReadOnlyAdmin):
    list_display_links = []
    view_permission = roles.VIEW

    def get_urls(self) -> list[URLPattern]:
        overview = self.guarded(self.overview)
        group = self.guarded(self.group)
        return [
            path("", overview, name="django_deadletter_deadletter_overview"),
            # The name under which the admin's index looks for it.
            path("", overview, name="django_deadletter_overview_changelist"),
            path("<fingerprint>/", group, name="django_deadletter_deadletter_group"),
        ]

    @db.for_large_joins(parallel=False)
    def overview(self, request: HttpRequest) -> HttpResponse:
        letters, now = visible(request.user, DeadLetter.objects.all()), trends.now()
        jobs = visible(request.user, Job.objects.all())
        user: Any = request.user
        cleared = "cleared" in request.GET
        # A list, because counting the groups takes as long as reading them.
        rows = list(ranked(letters, cleared))
        page = Paginator(rows, _GROUPS_A_PAGE).get_page(request.GET.get("page"))
        workers = figures.workers(jobs, now)
        work_tiles, work = self._work_done(request, now)
        context = {
            **refreshing.context(request, now),
            **work,
            "tiles": self._tiles(request, letters, jobs, now, work_tiles),
            "charts": charts.deaths(letters, now, partial(self._rows, "deadletter")),
            "groups": groups.rows(describe(letters, list(page), now)),
            "page": page,
            "cleared": cleared,
            "stopped_replays": progress.stopped(user, _STOPPED_SHOWN),
            **pauses.listed(request),
            "workers": workers,
            "alive": sum(status.has_lease for status in workers),
            "late": sum(status.state == Worker.State.LATE for status in workers),
            "lost": sum(not status.has_lease for status in workers) + leases.lost_lately().count(),
            "may": self._allowed(request),
        }
        return self.page(request, "overview.html", _("Overview"), context)

    def group(self, request: HttpRequest, fingerprint: str) -> HttpResponse:
        letters, now = visible(request.user, DeadLetter.objects.all()), trends.now()
        context = groups.page(letters, fingerprint, now, partial(self._rows, "deadletter"))
        context |= {"now": now, "may": self._allowed(request)}
        return self.page(request, "group.html", _("Failure group"), context)

    def _work_done(
        self, request: HttpRequest, now: datetime
    ) -> tuple[list[tiles.Tile], dict[str, Any]]:
        """Return the tile and the charts of recent attempts, for a user who may see any."""
        hour, day = (History(request.user, SPANS[name], now) for name in ("hour", "day"))
        if not roles.may(request.user, "view_job") or hour.tasks == set():
            return [], {}
        minutes, page = hour.by_period(), self.url("taskactivity_changelist")
        last_hour = charts.attempts(_("Attempts of the last hour"), hour, minutes)
        last_day = charts.attempts(_("Attempts of the last 24 hours"), day, day.by_period())
        return [tiles.of_attempts(minutes, page)], {
            "work_charts": [last_hour | {"url": page}, last_day | {"url": f"{page}?span=day"}],
            "counts_some_tasks": hour.tasks is not None,
            "uncounted_since": uncounted_since(now),
        }

    def _tiles(
        self,
        request: HttpRequest,
        letters: Letters,
        jobs: Any,
        now: datetime,
        work: list[tiles.Tile],
    ) -> list[tiles.Tile]:
        user, page_of = request.user, partial(self.url, "deadletter_change")
        shown = list(tiles.of_letters(letters, now, partial(self._rows, "deadletter"), page_of))
        if roles.may(user, "view_replay"):
            items = ReplayItem.objects.all()
            if roles.whole_tasks(user, roles.VIEW) is not None:
                items = items.filter(one_of("letter_id", ids_of(letters)))
            shown.append(tiles.of_replays(items, now, partial(self._rows, "replay")))
        shown += work
        if roles.may(user, "view_job"):
            shown += tiles.of_jobs(jobs, partial(self._rows, "job"))
        return shown

    def _allowed(self, request: HttpRequest) -> dict[str, bool]:
        allowed = {action.name: action.is_allowed(request.user) for action in _GROUP_ACTIONS}
        return allowed | {"view_jobs": roles.may(request.user, "view_job")}

    def _rows(self, model: str, **filters: Any) -> str:
        query = {
            name: as_local(value).isoformat() if isinstance(value, datetime) else value
            for name, value in filters.items()
        }
        return f"{self.url(f'{model}_changelist')}?{urlencode(query)}".removesuffix("?")
