"""The workers, what each of their slots is doing, and those that were lost."""

from datetime import datetime, timedelta
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from ...core.records import SlotState
from ...models import Job
from ...monitoring import figures, health, trends
from ...services import roles
from ...services.visibility import visible
from ...store import leases
from ...store.sets import id_set
from ..base import ReadOnlyAdmin

_LOST_A_PAGE = 25


class WorkerAdmin(ReadOnlyAdmin):
    list_display_links = []
    view_permission = roles.VIEW

    def get_urls(self) -> list[URLPattern]:
        view = self.guarded(self.workers)
        return [path("", view, name="django_deadletter_worker_changelist")]

    def workers(self, request: HttpRequest) -> HttpResponse:
        now, everyone = trends.now(), Job.objects.all()
        jobs = visible(request.user, everyone)
        statuses = figures.workers(jobs, now)
        slots = {status.worker.name: health.slots_of(status.worker) for status in statuses}
        may_view_jobs = roles.may(request.user, "view_job")
        named = jobs if may_view_jobs else jobs.none()
        ids = id_set(slot.job_id for some in slots.values() for slot in some if slot.job_id)
        shown = set(named.filter(pk__in=ids).values_list("pk", flat=True))
        lost = Paginator(leases.lost_lately(), _LOST_A_PAGE).get_page(request.GET.get("page"))
        workers = [
            (
                status,
                [
                    _row(slot, status.worker.heartbeat_at, slot.job_id in shown)
                    for slot in sorted(slots[status.worker.name], key=_child_and_thread)
                ],
            )
            for status in statuses
        ]
        context = {
            "now": now,
            "workers": workers,
            "losses": figures.losses(list(lost), named),
            "losses_page": lost,
            "may_view_jobs": may_view_jobs,
            "stalls": health.stalled_queues(),
            # A stall counts everybody's jobs.
            "sees_all": jobs is everyone,
        }
        return self.page(request, "workers.html", _("Workers"), context)


def _child_and_thread(slot: SlotState) -> tuple[str, int, str]:
    child, _dot, thread = slot.name.rpartition(".")
    return child, len(thread), thread


def _row(slot: SlotState, heartbeat_at: datetime, is_shown: bool) -> dict[str, Any]:
    waited = slot.waiting_for
    return {
        "state": slot,
        "is_shown": is_shown,
        "is_hung": health.is_hung(slot),
        "looped_at": heartbeat_at - timedelta(seconds=slot.looped_ago),
        "waiting_since": None if waited is None else heartbeat_at - timedelta(seconds=waited),
    }
