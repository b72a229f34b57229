"""The console. Importing it registers its pages on Django's default admin site."""

from django.contrib import admin

from ..models import AuditEvent, DeadLetter, Job, Replay, Schedule, TaskActivity, Worker
from ..models.deadletter import Overview
from ..models.key import Pause
from .pages.audit import AuditEventAdmin
from .pages.jobs import JobAdmin
from .pages.letters import DeadLetterAdmin
from .pages.overview import OverviewAdmin
from .pages.pauses import PauseAdmin
from .pages.replays import ReplayAdmin
from .pages.schedules import ScheduleAdmin
from .pages.tasks import TaskAdmin
from .pages.workers import WorkerAdmin

__all__ = ["register"]

_PAGES = {
    Overview: OverviewAdmin,
    DeadLetter: DeadLetterAdmin,
    Job: JobAdmin,
    Pause: PauseAdmin,
    Replay: ReplayAdmin,
    TaskActivity: TaskAdmin,
    Worker: WorkerAdmin,
    Schedule: ScheduleAdmin,
    AuditEvent: AuditEventAdmin,
}


def register(site: admin.AdminSite) -> None:
    """Put the console on an `AdminSite`. Its pages link to each other, so they go together."""
    for model, model_admin in _PAGES.items():
        # A project's own site may also be its default one.
        if not site.is_registered(model):
            site.register(model, model_admin)


register(admin.site)
