"""The progress of periodic tasks."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from .base import Model


class Schedule(Model):
    """
    How far a periodic task has got. It names jobs by plain ids, because it outlives them.

    Times are the database's, in seconds since the epoch.
    """

    task = models.TextField(unique=True)
    aliases = models.JSONField(default=list)
    # For the alert about a task that can no longer be loaded.
    owner = models.TextField(db_default="")
    cron = models.TextField()
    zone = models.TextField()
    every = models.FloatField()

    # A digest of the declaration in force, and of those that it replaced.
    version = models.CharField(max_length=64)
    replaced = models.JSONField(default=list)
    # When a worker with that declaration last marked it as seen.
    seen_at = models.FloatField()

    next_at = models.FloatField()
    # The last tick that got a job to run, and how many were skipped since.
    last_at = models.FloatField(null=True)
    job_id = models.BigIntegerField(null=True)
    skips = models.IntegerField(default=0)

    class Meta(Model.Meta):
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")

    def __str__(self) -> str:
        return self.task
