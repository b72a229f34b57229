"""Cancel a job, or run it before its time."""

from typing import Any, ClassVar

from django.contrib import messages
from django.http import HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...models import Job
from ...services import job_controls, roles
from ...services.exceptions import BadReason, Refused
from .base import RowAction


class JobAction(RowAction):
    """An action on one unfinished job, with a service's preview in sentences above its form."""

    row_name = "job"
    template = "flow/job.html"
    permission = roles.CONTROL
    preview: ClassVar["staticmethod[[Job], list[str]]"]
    act: ClassVar["staticmethod[..., Job]"]

    @classmethod
    def is_offered(cls, user: Any, row: Job) -> bool:
        if row.finished_at or row.cancel:
            return False
        return roles.covers(user, cls.permission, Job.objects.filter(pk=row.pk), "pk")

    def check_permission(self) -> None:
        super().check_permission()
        roles.require_for_job(self.user, self.permission, self.row.pk)

    def get(self, error: str = "") -> HttpResponse:
        return self.render(self.template, error=error, told=self.preview(self.row))

    def post(self) -> HttpResponse:
        # If the job has ended meanwhile, say that before asking for a better reason.
        self.preview(self.row)
        return self.leave(
            _outcome(self.act(self.row, user=self.user, reason=self.posted("reason")))
        )

    def refused(self, error: Refused) -> HttpResponse:
        if isinstance(error, BadReason):
            return self.get(str(error))
        return self.leave(error, messages.WARNING)


class CancelJobAction(JobAction):
    name = "cancel"
    title = _("Cancel the job")
    preview = staticmethod(job_controls.preview_cancel)
    act = staticmethod(job_controls.cancel)


class RunNowAction(JobAction):
    name = "run_now"
    title = _("Run the job now")
    preview = staticmethod(job_controls.preview_run_now)
    act = staticmethod(job_controls.run_now)


def _outcome(job: Job) -> str:
    if job.state == Job.State.RUNNING:
        return gettext("The cancellation is recorded.")
    if job.state == Job.State.DEAD:
        return gettext("The job was cancelled, and has an open dead letter.")
    return gettext("The job was cancelled.") if job.finished_at else gettext("The job was queued.")
