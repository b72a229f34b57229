from django.db import models
from django.db.models import Q
from django.db.models.functions import Now
from django.utils.translation import gettext_lazy as _

from .base import InstantField, Model


class Key(Model):
    """
    Something that jobs wait for at the gate. It names jobs by plain ids, because it outlives them.

    Times in floats are the database's, in seconds since the epoch.
    """

    class Kind(models.TextChoices):
        IDEMPOTENCY = "idempotency", _("Idempotency key")
        ORDERING = "ordering", _("Ordering key")
        # A concurrency limit, a rate limit and a breaker, for one concurrency key or a whole task.
        LIMIT = "limit", _("Limit")
        TASK_PAUSE = "task_pause", _("Paused task")
        QUEUE_PAUSE = "queue_pause", _("Paused queue")

    kind = models.CharField(max_length=16, choices=Kind, db_default=Kind.IDEMPOTENCY)
    digest = models.CharField(max_length=64)
    # For a paused queue, the queue.
    task = models.TextField()
    holders = models.JSONField(default=list)
    succeeded_by = models.BigIntegerField(null=True)
    # For an idempotency key, the arguments that it was used with: a `KeyUse`, encrypted.
    arguments = models.TextField(db_default="")
    # For an ordering key, the highest id of the jobs that it has let through.
    last_job = models.BigIntegerField(null=True)

    # `records.Limits` as JSON, and when the code that they came from was running.
    limits = models.TextField(db_default="")
    limits_at = models.FloatField(db_default=0)
    # For the rate: [until when they count, how many starts].
    starts = models.JSONField(default=list)
    # For a breaker, those in a row. For an idempotency key, the deaths of its jobs.
    failures = models.IntegerField(db_default=0)

    # Paused, by a person or a breaker: since when, until when or until the next probe, and why.
    paused_at = models.FloatField(null=True)
    paused_until = models.FloatField(null=True)
    note = models.TextField(db_default="")

    # When maintenance looks at it next. Null while no job waits for it.
    check_at = models.FloatField(null=True)
    used_at = InstantField(db_default=Now())

    class Meta(Model.Meta):
        constraints = [
            models.UniqueConstraint(name="deadletter_key_once", fields=["digest", "task"])
        ]
        indexes = [
            models.Index(name="deadletter_key_age", fields=["used_at"]),
            # The few that can stand in the way of a replay.
            models.Index(
                name="deadletter_key_overtaken",
                fields=["digest"],
                condition=Q(failures__gt=0, succeeded_by__isnull=False),
            ),
            models.Index(
                name="deadletter_key_died_again", fields=["digest"], condition=Q(failures__gt=1)
            ),
            models.Index(
                name="deadletter_key_due", fields=["check_at"], condition=Q(check_at__isnull=False)
            ),
            models.Index(
                name="deadletter_key_paused", fields=["kind"], condition=Q(paused_at__isnull=False)
            ),
        ]

    def __str__(self) -> str:
        return f"{self.task} {self.digest[:12]}"


class Pause(Key):
    """Gives the pauses their line in the admin's index."""

    class Meta(Model.Meta):
        proxy = True
        verbose_name = _("pause")
        verbose_name_plural = _("pauses")
