"""The pages that cancel a job, or run it now."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_post_parameters

from ..models import Job
from ..models.base import database
from ..replay import job_controls, roles, service
from .base import ReadOnlyAdmin
from .cases import Unlogged


def acting(admin: ReadOnlyAdmin, view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Guard a page whose POST calls a service, which opens its own transaction."""

    @non_atomic_requests(using=database())
    @sensitive_post_parameters()
    def guarded(request: HttpRequest, **kwargs: str) -> HttpResponse:
        if not (admin.has_view_permission(request) and roles.may(request.user, roles.CONTROL)):
            raise PermissionDenied
        return view(request, **kwargs)

    return admin.admin_site.admin_view(guarded)


def form_context(request: HttpRequest, error: str, back_url: str) -> dict[str, Any]:
    return {
        "error": error,
        "posted": {"reason": Unlogged(request.POST.get("reason", ""))},
        "reason_limit": service.REASON_LIMIT,
        "back_url": back_url,
    }


@dataclass(frozen=True)
class _Control:
    name: str
    title: Any
    preview: Callable[[Job], list[str]]
    act: Callable[..., Job]

    def url(self, admin: ReadOnlyAdmin) -> URLPattern:
        view = acting(admin, lambda request, object_id: self.answer(admin, request, object_id))
        route = f"<object_id>/{self.name.replace('_', '-')}/"
        return path(route, view, name=f"django_deadletter_job_{self.name}")

    def answer(self, admin: ReadOnlyAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
        job, error = admin.find(request, object_id), ""
        user: Any = request.user
        job_controls.require(user, job)
        back = admin.url("job_change", job.pk)
        try:
            told = self.preview(job)
            if request.method == "POST":
                after = self.act(job, user=user, reason=request.POST.get("reason", ""))
                admin.message_user(request, _outcome(after), messages.SUCCESS)
                return HttpResponseRedirect(back)
        except service.BadReason as refusal:
            error = str(refusal)
        except service.Refused as refusal:
            admin.message_user(request, str(refusal), messages.WARNING)
            return HttpResponseRedirect(back)
        context = {"job": job, "told": told, **form_context(request, error, back)}
        parents = [(admin.title_of(job), back)]
        return admin.page(request, "flow/job.html", str(self.title), context, parents)


def _outcome(job: Job) -> str:
    if job.state == Job.State.RUNNING:
        return gettext("Its worker will stop it.")
    if job.state == Job.State.DEAD:
        return gettext("The job was cancelled, and has an open dead letter.")
    return gettext("The job was cancelled.") if job.finished_at else gettext("The job was queued.")


CONTROLS = (
    _Control("cancel", _("Cancel the job"), job_controls.preview_cancel, job_controls.cancel),
    _Control("run_now", _("Run the job now"), job_controls.preview_run_now, job_controls.run_now),
)
