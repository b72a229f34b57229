from django.db import models
from django.db.models.functions import Now

from .base import InstantField, Model


class Key(Model):
    """An idempotency key of one task. It names jobs by plain ids, because it outlives them."""

    digest = models.CharField(max_length=64)
    task = models.TextField()
    held_by = models.BigIntegerField(null=True)
    succeeded_by = models.BigIntegerField(null=True)
    used_at = InstantField(db_default=Now())

    class Meta(Model.Meta):
        constraints = [
            models.UniqueConstraint(name="deadletter_key_once", fields=["digest", "task"])
        ]

    def __str__(self) -> str:
        return f"{self.task} {self.digest[:12]}"
