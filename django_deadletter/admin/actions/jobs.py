"""Cancel jobs, or run one before its time."""

from collections import Counter
from collections.abc import Sized
from typing import Any

from django.contrib import messages
from django.core.signing import BadSignature
from django.db.models import QuerySet
from django.http import HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ...models import AuditEvent, Job
from ...models.job import TERMINAL
from ...services import job_controls, roles, selection
from ...services.exceptions import BadReason, Refused
from ...services.job_controls import Cancellation
from ...store.sets import id_set
from .base import RowAction
from .scope import ScopedAction

_EXAMPLES = 5


class CancelJobsAction(ScopedAction):
    name = "cancel"
    title = _("Preview the cancellation")
    template = "flow/cancel.html"
    permission = roles.CONTROL
    menu_label = _("Cancel selected jobs…")

    @classmethod
    def is_offered(cls, user: Any, row: Job) -> bool:
        return _may_control(user, row)

    def check_permission(self) -> None:
        if self.object_id:
            job = self.admin.find(self.request, self.object_id)
            roles.require_for_job(self.user, self.permission, job.pk)
        super().check_permission()

    def preview(self, rows: QuerySet[Job]) -> HttpResponse:
        return self._render(job_controls.preview_cancellation(rows, self.user))

    def post(self) -> HttpResponse:
        try:
            chosen = self.chosen
        except BadSignature:
            return self.refuse_preview()
        try:
            done = job_controls.cancel_selection(
                chosen,
                user=self.user,
                reason=self.posted("reason"),
                with_members=bool(self.posted("members")),
            )
        except Refused as error:
            return self._render(job_controls.review_cancellation(chosen, self.user), str(error))
        causes = list(done.left_out.values())[:_EXAMPLES]
        if done.jobs:
            self._tell_outcome(done.jobs)
            if done.members:
                text = ngettext(
                    "Cancelled %(count)s member too.",
                    "Cancelled %(count)s members too.",
                    done.members,
                )
                self.tell(text % {"count": done.members})
        elif (again := job_controls.review_cancellation(chosen, self.user)).jobs:
            problem = gettext("Things have changed since the preview, so nothing was cancelled.")
            return self._render(again, " ".join([problem, *causes]))
        self._tell_left_out(len(done.left_out), *causes)
        return HttpResponseRedirect(self.back_url)

    def repeated(self, event: AuditEvent) -> HttpResponse:
        named = event.subjects.filter(job_id__in=id_set(self.chosen))
        self._tell_left_out(len(self.chosen) - named.count())
        return super().repeated(event)

    def _render(self, plan: Cancellation, error: str = "") -> HttpResponse:
        groups = [
            {"told": told, "count": len(jobs), "examples": jobs[:_EXAMPLES], "more": _more(jobs)}
            for told, jobs in plan.by_consequence().items()
        ]
        parents = []
        if self.object_id:
            parents = [(gettext("Job %(id)s") % {"id": self.object_id}, self.back_url)]
        return self.render(
            self.template,
            error=error,
            parents=parents,
            plan=plan,
            tasks=Counter(job.task for job in plan.jobs).most_common(),
            groups=groups,
            causes=list(plan.left_out.values())[:_EXAMPLES],
            more_causes=_more(plan.left_out),
            members=len(job_controls.members_to_cancel(plan.selection, self.user)),
            most=job_controls.MOST_AT_ONCE,
            selection=selection.sign(plan.selection, self.name),
        )

    def _tell_outcome(self, jobs: list[Job]) -> None:
        told = [ngettext("Cancelled %(count)s job.", "Cancelled %(count)s jobs.", len(jobs))]
        counts = {
            "count": len(jobs),
            "running": sum(job.state not in TERMINAL for job in jobs),
            "dead": sum(job.state == Job.State.DEAD for job in jobs),
        }
        if counts["running"]:
            told.append(
                ngettext(
                    "%(running)s still runs, until its worker stops it.",
                    "%(running)s still run, until their workers stop them.",
                    counts["running"],
                )
            )
        if counts["dead"]:
            told.append(
                ngettext(
                    "%(dead)s has an open dead letter.",
                    "%(dead)s have open dead letters.",
                    counts["dead"],
                )
            )
        self.tell(" ".join(told) % counts)

    def _tell_left_out(self, count: int, *causes: str) -> None:
        if count:
            text = ngettext("%(count)s job was left out.", "%(count)s jobs were left out.", count)
            self.tell(" ".join([text % {"count": count}, *causes]), messages.WARNING)


class RunNowAction(RowAction):
    name = "run_now"
    title = _("Run the job now")
    template = "flow/run_now.html"
    permission = roles.CONTROL
    row_name = "job"

    @classmethod
    def is_offered(cls, user: Any, row: Job) -> bool:
        return job_controls.waits_for_time(row) and _may_control(user, row)

    def check_permission(self) -> None:
        roles.require_for_job(self.user, self.permission, self.row.pk)

    def get(self, error: str = "") -> HttpResponse:
        return self.render(self.template, error=error, told=job_controls.preview_run_now(self.row))

    def post(self) -> HttpResponse:
        # If the job no longer waits, say that before asking for a better reason.
        job_controls.preview_run_now(self.row)
        job_controls.run_now(self.row, user=self.user, reason=self.posted("reason"))
        return self.leave(gettext("The job was queued."))

    def refused(self, error: Refused) -> HttpResponse:
        if isinstance(error, BadReason):
            return self.get(str(error))
        return self.leave(error, messages.WARNING)


def _more(rows: Sized) -> int:
    return max(0, len(rows) - _EXAMPLES)


def _may_control(user: Any, job: Job) -> bool:
    if job.finished_at or job.cancel:
        return False
    return roles.covers(user, roles.CONTROL, Job.objects.filter(pk=job.pk), "pk")
