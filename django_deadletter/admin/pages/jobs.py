"""The list of jobs, and the page of one job."""

from collections.abc import Mapping
from typing import Any

from django.contrib import admin, messages
from django.db.models import F, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...client.progress import get_progress
from ...core.figures import number
from ...models import DeadLetter, Job, Key
from ...models.job import TERMINAL
from ...monitoring import waits
from ...monitoring.inspection import next_steps, search
from ...services import pausing, redacted, roles, visibility
from ...store.sets import one_of
from .. import filters, lists
from ..actions.jobs import CancelJobsAction, RunNowAction
from ..base import ReadOnlyAdmin, badge, task_name, time_cell
from ..job_details import job_context

# The most jobs in a list that depends on tags. To count and sort all, it would join whole tables.
MOST_LISTED = 10_000
_ONLY_OLDEST = _("More jobs match. Only the oldest %(count)s are listed and sorted. Add a filter.")
_ONLY_NEWEST = _("More jobs match. Only the newest %(count)s are listed and sorted. Add a filter.")


class _JobChangeList(lists.ConsoleChangeList):
    is_parallel = True

    @property
    def only_ended(self) -> bool:
        (states,) = (s.values for s in self.filter_specs if isinstance(s, filters.ChoiceFilter))
        return bool(states) and set(states) <= set(TERMINAL)

    def get_results(self, request: HttpRequest) -> None:
        # A preview takes every match, listed or not.
        if getattr(request, "wants_all_matches", False):
            return
        if roles.whole_tasks(request.user, roles.VIEW) is not None or "tag" in self.params:
            with visibility.reading_all_jobs(request.user):
                self._keep_to_the_first(request)
        # A million whole rows would be slow to sort.
        listed = ("task", "state", "queue", "attempts", "reason", "enqueued_at")
        self.queryset = self.queryset.only(*listed)
        super().get_results(request)

    def _keep_to_the_first(self, request: HttpRequest) -> None:
        """List only the newest matches, or the oldest if the order asks for those."""
        order = self.queryset.query.order_by
        is_oldest = order[0] in ("pk", "enqueued_at")
        matches = self.queryset.order_by("pk" if is_oldest else "-pk").values_list("pk", flat=True)
        if len(ids := list(matches[: MOST_LISTED + 1])) > MOST_LISTED:
            self.is_cut_short = True
            text = (_ONLY_OLDEST if is_oldest else _ONLY_NEWEST) % {"count": number(MOST_LISTED)}
            self.model_admin.message_user(request, text, messages.WARNING)
        self.queryset = Job.objects.filter(one_of("pk", ids[:MOST_LISTED])).order_by(*order)


class JobAdmin(ReadOnlyAdmin):
    list_display = [
        "number",
        "task_name",
        "state_badge",
        "queue",
        "attempts",
        "reason",
        "enqueued",
    ]
    list_filter = filters.OF_JOBS
    search_fields = ["reason"]
    search_help_text = _("Narrow this list by an id, a key, a reason, a tag or a task.")
    change_list_template = "django_deadletter/jobs.html"
    detail_template = "job.html"
    console_actions = [CancelJobsAction, RunNowAction]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return super().get_queryset(request).defer(*redacted.LARGE_FIELDS)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[lists.ConsoleChangeList]:
        return _JobChangeList

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Job], search_term: str
    ) -> tuple[QuerySet[Job], bool]:
        if not search_term:
            return queryset, False
        ids = search.Search(search_term).jobs(queryset, search.LISTED)
        if len(ids) > search.LISTED:
            text = gettext("More than %(count)s jobs match, and only some are listed. Add a word.")
            self.message_user(request, text % {"count": number(search.LISTED)}, messages.WARNING)
        return queryset.filter(one_of("pk", ids[: search.LISTED])), False

    @admin.display(description=_("task"), ordering="task")
    def task_name(self, job: Job) -> str:
        return task_name(job.task)

    @admin.display(description=_("state"), ordering="state")
    def state_badge(self, job: Job) -> str:
        return badge(job.state, job.get_state_display())

    @admin.display(description=_("enqueued"), ordering="enqueued_at")
    def enqueued(self, job: Job) -> str:
        return time_cell(job.enqueued_at)

    def detail_context(self, request: HttpRequest, obj: Job) -> dict[str, Any]:
        obj.refresh_from_db(fields=redacted.LARGE_FIELDS)
        key = Key.objects.filter(pk=obj.blocked_on).first() if obj.blocked_on else None
        return {
            **job_context(request, obj),
            "letter": DeadLetter.objects.filter(job=obj).first(),
            "next_step": next_steps.for_job(obj, key),
            "ahead": waits.ahead(obj, key),
            "progress": get_progress(obj.pk),
            "is_paused": bool(waits.InForce().on_job(obj)),
            "last_start": _last_start(obj),
            "may": self.offered_actions(request, obj),
            "may_pause": pausing.permitted(request.user, Key.Kind.TASK_PAUSE, [obj.task]),
        }


def _last_start(job: Job) -> Mapping[str, Any] | None:
    """Return when and where a job last ran. Until it runs, its fields may be of a mere claim."""
    if not job.finished_at and job.state not in (Job.State.RUNNING, Job.State.WAITING):
        return job.history.values("worker", at=F("started_at")).last()
    return {"worker": job.worker, "at": job.attempted_at} if job.attempted_at else None
