"""The rows behind the metrics' counters, and the history of each task."""

from django.db import models
from django.db.models.functions import Now
from django.utils.translation import gettext_lazy as _

from .base import InstantField, Model


class CounterBatch(Model):
    """What one transaction added to the counters. Maintenance folds these into the oldest row."""

    # JSON: a list of [name, label values..., amount].
    counts = models.TextField()
    # It is null once a fold has added the counts to `TaskActivity`.
    added_at = InstantField(null=True, db_default=Now())

    class Meta(Model.Meta):
        db_table = "django_deadletter_tally"

    def __str__(self) -> str:
        return str(self.pk)


class TaskActivity(Model):
    """The attempts of one task that ended in one period, which is one bar of a chart."""

    # The period's length, and its start in seconds since the epoch.
    seconds = models.IntegerField()
    start = models.BigIntegerField()
    task = models.TextField()
    expires_at = InstantField()

    succeeded = models.BigIntegerField(default=0)
    skipped = models.BigIntegerField(default=0)
    failed = models.BigIntegerField(default=0)
    # The failed attempts that left their job dead.
    dead = models.BigIntegerField(default=0)
    # Histograms as JSON: the number of attempts by each bucket's upper bound.
    waits = models.TextField(default="{}")
    runs = models.TextField(default="{}")

    class Meta(Model.Meta):
        # The admin's index lists the Tasks page under this name.
        verbose_name = _("task")
        verbose_name_plural = _("tasks")
        indexes = [models.Index(name="deadletter_activity_expiry", fields=["expires_at"])]
        constraints = [
            models.UniqueConstraint(
                name="deadletter_activity_period", fields=["seconds", "start", "task"]
            )
        ]

    def __str__(self) -> str:
        return self.task


class BacklogPeak(Model):
    """The largest sample of each task's backlog in one period. No row means no sample."""

    # As in `TaskActivity`.
    seconds = models.IntegerField()
    start = models.BigIntegerField()
    expires_at = InstantField()
    # For each task that had a backlog: its size, and how many of those jobs were blocked.
    by_task = models.JSONField(default=dict)

    class Meta(Model.Meta):
        constraints = [
            models.UniqueConstraint(name="deadletter_backlog_period", fields=["seconds", "start"])
        ]

    def __str__(self) -> str:
        return f"{self.start}+{self.seconds}"
