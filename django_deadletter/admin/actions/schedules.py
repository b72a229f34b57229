"""Add, edit, switch off and on, run and delete a named schedule."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse, HttpResponseRedirect
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core.figures import interval
from ...core.text import as_json
from ...models import AuditEvent, Schedule
from ...policy.annotations import signature_of
from ...policy.names import find_task
from ...policy.schedules import Timetable, timetable
from ...services import roles, scheduling
from ...services.exceptions import Refused
from ..base import Unlogged
from .base import ConsoleAction

_UNITS = {1: _("seconds"), 60: _("minutes"), 3600: _("hours"), 86400: _("days")}


def as_times(ticks: Iterable[float], zone: str) -> list[str]:
    """Return ticks as text, in the schedule's own time zone if it has one."""
    where = ZoneInfo(zone) if zone else timezone.get_current_timezone()
    moments = (datetime.fromtimestamp(tick, UTC).astimezone(where) for tick in ticks)
    return [f"{moment:%a %Y-%m-%d %H:%M:%S %Z}" for moment in moments]


class _Typing(ConsoleAction):
    """The form that adds or edits a schedule. Its Preview button shows the next runs."""

    template = "schedules/form.html"
    permission = roles.SCHEDULE

    def initial(self) -> dict[str, Any]:
        """Return the fields' values before anything is typed."""
        raise NotImplementedError

    def draft(self, ticks: Timetable, arguments: dict[str, Any]) -> scheduling.Draft:
        raise NotImplementedError

    def save(self, draft: scheduling.Draft) -> HttpResponse:
        raise NotImplementedError

    def get(self, error: str = "", **context: Any) -> HttpResponse:
        typed = self.request.POST.dict() if self.keeps_typing() else self.initial()
        return self.render(
            self.template,
            error=error,
            typed={name: Unlogged(value) for name, value in typed.items()},
            units=[(str(seconds), label) for seconds, label in _UNITS.items()],
            zones=sorted(available_timezones()),
            default_zone=settings.TIME_ZONE,
            **context,
        )

    def keeps_typing(self) -> bool:
        return self.request.method == "POST"

    def post(self) -> HttpResponse:
        draft = self.draft(self._timetable(), self._arguments())
        if "preview" in self.request.POST:
            return self.get(runs=as_times(draft.next_runs, draft.timetable.zone))
        return self.save(draft)

    def _timetable(self) -> Timetable:
        cron, every, zone = (self.posted(name).strip() for name in ("cron", "every", "timezone"))
        if bool(cron) == bool(every):
            raise Refused(gettext("Give either a cron expression or an interval."))
        try:
            seconds = float(every) * int(self.posted("unit")) if every else None
        except ValueError:
            raise Refused(gettext("The interval is not a number.")) from None
        try:
            return timetable(
                {"cron": cron or None, "every": seconds, "timezone": (cron and zone) or None}
            )
        except ValueError as error:
            raise Refused(str(error)) from None

    def _arguments(self) -> dict[str, Any]:
        try:
            arguments = json.loads(self.posted("arguments").strip() or "{}")
        except (ValueError, RecursionError) as error:
            text = gettext("The arguments are not JSON: %(error)s")
            raise Refused(text % {"error": error}) from None
        if not isinstance(arguments, dict):
            raise Refused(gettext('The arguments are a JSON object, such as {"shop_id": 7}.'))
        return arguments


class AddAction(_Typing):
    name = "new"
    title = _("Add a schedule")
    routes = ("{name}/",)

    def get(self, error: str = "", **context: Any) -> HttpResponse:
        if not (names := scheduling.tasks_for(self.user)):
            text = gettext("SCHEDULABLE_TASKS has no task that you may schedule.")
            return self.leave(text, messages.WARNING)
        return super().get(error, tasks=[(name, _parameters(name)) for name in names], **context)

    def initial(self) -> dict[str, Any]:
        return {"unit": "60"}

    def draft(self, ticks: Timetable, arguments: dict[str, Any]) -> scheduling.Draft:
        name, task = self.posted("name"), self.posted("task").strip()
        if not task:
            raise Refused(gettext("Choose a task."))
        return scheduling.draft_new(name, task, ticks, arguments, user=self.user)

    def save(self, draft: scheduling.Draft) -> HttpResponse:
        row = scheduling.add(draft, user=self.user, reason=self.posted("reason"))
        text = gettext("%(name)s was added.") % {"name": row.name}
        return self.leave(text, url=self.url("schedule_change", row.pk))

    def repeated(self, event: AuditEvent) -> HttpResponse:
        row = Schedule.objects.filter(name=event.details["schedule"]).first()
        return HttpResponseRedirect(self.url("schedule_change", row.pk) if row else self.list_url)


def _parameters(name: str) -> str:
    task = find_task(name)
    return ", ".join(list(signature_of(task.func).parameters)[task.takes_context :])


class _OnSchedule(ConsoleAction):
    """An action on one named schedule, which may have been deleted since its form was opened."""

    template = "schedules/confirm.html"
    permission = roles.SCHEDULE
    explanation: Any = ""

    @cached_property
    def found(self) -> Schedule | None:
        row: Schedule | None = self.admin.get_object(self.request, self.object_id)
        return row if row and row.name else None

    @property
    def row(self) -> Schedule:
        if self.found is None:
            raise _NoForm(gettext("That schedule no longer exists."))
        return self.found

    @classmethod
    def is_offered(cls, user: Any, row: Schedule) -> bool:
        return bool(row.name) and scheduling.may_schedule(user, row.task)

    def check_permission(self) -> None:
        super().check_permission()
        if self.found and scheduling.is_schedulable(self.found.task):
            scheduling.require(self.user, self.found.task)

    def version(self) -> str | None:
        return self.row.version

    @property
    def back_url(self) -> str:
        return self.url("schedule_change", self.found.pk) if self.found else self.list_url

    def render(self, template: str, **context: Any) -> HttpResponse:
        row = self.row
        try:
            scheduling.require(self.user, row.task)
        except Refused as error:
            raise _NoForm(str(error)) from None
        about = {
            "schedule": row,
            "every": interval(row.every),
            "arguments": as_json(scheduling.shown_arguments(row)),
            "explanation": self.explanation,
            "parents": [(row.name, self.back_url)],
        }
        return super().render(template, **about, **context)

    def refused(self, error: Refused) -> HttpResponse:
        vars(self).pop("found", None)  # It is read again, because it may have changed.
        try:
            return self.get(str(error))
        except _NoForm as gone:
            return self.leave(gone, messages.WARNING)


class _NoForm(Refused):
    """The schedule is gone, or only code may change it."""


class EditAction(_Typing, _OnSchedule):
    name = "edit"
    title = _("Edit the schedule")

    def initial(self) -> dict[str, Any]:
        row = self.row
        unit = max(seconds for seconds in _UNITS if seconds == 1 or row.every % seconds == 0)
        return {
            "cron": row.cron,
            "timezone": row.zone,
            "every": f"{row.every / unit:.15g}" if row.every else "",
            "unit": str(unit if row.every else 60),
            "arguments": as_json(scheduling.shown_arguments(row), indent=2),
        }

    def get(self, error: str = "", **context: Any) -> HttpResponse:
        if not error:
            context.setdefault("runs", as_times(scheduling.next_runs(self.row), self.row.zone))
        return super().get(error, **context)

    def keeps_typing(self) -> bool:
        # After someone else's change, the form shows that, so that it is not undone unseen.
        return super().keeps_typing() and self.posted("seen") == self.version()

    def draft(self, ticks: Timetable, arguments: dict[str, Any]) -> scheduling.Draft:
        return scheduling.draft_edit(self.row, ticks, arguments, user=self.user)

    def save(self, draft: scheduling.Draft) -> HttpResponse:
        scheduling.edit(self.row, draft, user=self.user, reason=self.posted("reason"))
        return self.leave(gettext("%(name)s was saved.") % {"name": draft.name})


class SwitchOffAction(_OnSchedule):
    name = "switch_off"
    title = _("Switch off")
    explanation = _(
        "It gets no more jobs until someone switches it on, even if code sets it again. "
        "A job that it has enqueued already still runs."
    )

    def post(self) -> HttpResponse:
        scheduling.switch(self.row, False, user=self.user, reason=self.posted("reason"))
        return self.leave(gettext("%(name)s is off.") % {"name": self.row.name})


class SwitchOnAction(_OnSchedule):
    name = "switch_on"
    title = _("Switch on")
    explanation = _("It goes on from its next tick. Those that it missed while off are not run.")

    def get(self, error: str = "") -> HttpResponse:
        runs = as_times(scheduling.next_runs(self.row), self.row.zone)
        return self.render(self.template, error=error, runs=runs)

    def post(self) -> HttpResponse:
        scheduling.switch(self.row, True, user=self.user, reason=self.posted("reason"))
        return self.leave(gettext("%(name)s is on.") % {"name": self.row.name})


class RunAction(_OnSchedule):
    name = "run_now"
    title = _("Run now")
    explanation = _("One more job is enqueued now. The next tick stays where it is.")

    def post(self) -> HttpResponse:
        job_id = scheduling.run_now(self.row, user=self.user, reason=self.posted("reason"))
        return self.leave(gettext("Job %(id)s was enqueued.") % {"id": job_id})


class DeleteAction(_OnSchedule):
    name = "delete"
    title = _("Delete the schedule")
    explanation = _(
        "Its jobs stay. If code sets it again, it comes back: to prevent that, switch it off."
    )

    def post(self) -> HttpResponse:
        scheduling.delete(self.row, user=self.user, reason=self.posted("reason"))
        text = gettext("%(name)s was deleted.") % {"name": self.row.name}
        return self.leave(text, url=self.list_url)

    def repeated(self, event: AuditEvent) -> HttpResponse:
        return HttpResponseRedirect(self.list_url)
