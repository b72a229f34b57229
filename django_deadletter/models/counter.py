from django.db import models

from .base import Model


class Tally(Model):
    """What one transaction added to the counters. Maintenance folds these into the oldest row."""

    # JSON: a list of [name, label values..., amount].
    counts = models.TextField()

    def __str__(self) -> str:
        return str(self.pk)
