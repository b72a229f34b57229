"""The rows behind the metrics' counters."""

from django.db import models

from .base import Model


class CounterBatch(Model):
    """What one transaction added to the counters. Maintenance folds these into the oldest row."""

    # JSON: a list of [name, label values..., amount].
    counts = models.TextField()

    class Meta(Model.Meta):
        db_table = "django_deadletter_tally"

    def __str__(self) -> str:
        return str(self.pk)
