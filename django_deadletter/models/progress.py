"""How far handlers say that they have come."""

from django.db import models

from .base import InstantField, Model


class JobProgress(Model):
    """A job's latest `set_progress`. It is no column of `Job`, whose row a handler may lock."""

    # It is a plain id, because a foreign key's check would lock the job's row.
    job_id = models.BigIntegerField(primary_key=True)
    done = models.FloatField()
    total = models.FloatField(null=True)
    # It was redacted before it was stored.
    note = models.TextField()
    written_at = InstantField()

    def __str__(self) -> str:
        return f"progress of job {self.job_id}"
