"""The pages that cancel a job, or run it now."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..models import Job
from ..services import job_controls, roles
from ..services.exceptions import BadReason, Refused
from .base import ReadOnlyAdmin


@dataclass(frozen=True)
class _Control:
    name: str
    title: Any
    preview: Callable[[Job], list[str]]
    act: Callable[..., Job]

    def url(self, admin: ReadOnlyAdmin) -> URLPattern:
        view = admin.guarded(partial(self.answer, admin), roles.CONTROL)
        route = f"<object_id>/{self.name.replace('_', '-')}/"
        return path(route, view, name=f"django_deadletter_job_{self.name}")

    def answer(self, admin: ReadOnlyAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
        job, error = admin.find(request, object_id), ""
        user: Any = request.user
        roles.require_for_job(user, roles.CONTROL, job.pk)
        back = admin.url("job_change", job.pk)
        try:
            told = self.preview(job)
            if request.method == "POST":
                after = self.act(job, user=user, reason=request.POST.get("reason", ""))
                admin.message_user(request, _outcome(after), messages.SUCCESS)
                return HttpResponseRedirect(back)
        except BadReason as refusal:
            error = str(refusal)
        except Refused as refusal:
            admin.message_user(request, str(refusal), messages.WARNING)
            return HttpResponseRedirect(back)
        context = {"job": job, "told": told, "error": error, "back_url": back}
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
