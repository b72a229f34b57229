"""Schedules, and how far each has got."""

from django.db import models
from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from ..policy.schedules import Timetable
from .base import Model


class Schedule(Model):
    """
    A schedule and its progress. It names jobs by plain ids, because it outlives them.

    One that a task declares has no name, and its row follows the code. One that was set at run time
    has a name, and its row is all there is. Times are the database's, in seconds since the epoch.
    """

    name = models.TextField(null=True, unique=True)  # noqa: DJ001
    task = models.TextField()
    aliases = models.JSONField(default=list)
    # For the alert about a task that can no longer be loaded.
    owner = models.TextField(db_default="")
    cron = models.TextField()
    zone = models.TextField()
    every = models.FloatField()
    anchor = models.FloatField(db_default=0.0, default=0.0)

    # A named schedule's arguments, stored as a job's are, and the task's version when it was set.
    payload = models.TextField(db_default="", default="")
    secrets = models.TextField(db_default="", default="")
    task_version = models.IntegerField(db_default=1, default=1)
    # What `Task.using` was given.
    using = models.JSONField(default=dict, null=True)
    is_on = models.BooleanField(db_default=True, default=True)
    # None is no limit.
    runs_left = models.IntegerField(null=True)

    # A digest of the declaration in force, and of those that it replaced. A named schedule gets a
    # random version at each change.
    version = models.CharField(max_length=64)
    replaced = models.JSONField(default=list)
    # When a worker with that declaration last marked it as seen.
    # A named schedule is marked only while its tick cannot be enqueued, and `problem` says why.
    seen_at = models.FloatField(null=True)
    problem = models.TextField(db_default="", default="")

    next_at = models.FloatField()
    # When the ticker next has to look at a named schedule. None if it is off or has no runs left.
    check_at = models.FloatField(null=True)
    # The last tick that got a job to run, and how many were skipped since.
    last_at = models.FloatField(null=True)
    job_id = models.BigIntegerField(null=True)
    skips = models.IntegerField(default=0)

    class Meta(Model.Meta):
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        permissions = [("schedule_deadletter", "Can add, edit, switch, run and delete schedules")]
        constraints = [
            models.UniqueConstraint(
                name="deadletter_schedule_declared", fields=["task"], condition=Q(name__isnull=True)
            )
        ]
        indexes = [
            models.Index(name="deadletter_schedule_task", fields=["task", "id"]),
            models.Index(
                name="deadletter_schedule_due",
                fields=["check_at"],
                condition=Q(check_at__isnull=False),
            ),
            models.Index(
                name="deadletter_schedule_seen",
                fields=["seen_at"],
                condition=Q(seen_at__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return self.name or self.task

    @property
    def timetable(self) -> Timetable:
        return Timetable(self.cron, self.every, self.zone, anchor=self.anchor)

    @property
    def is_running(self) -> bool:
        """Whether it has ticks to come."""
        return self.is_on and self.runs_left != 0
