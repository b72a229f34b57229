"""The keys, limits and pauses that jobs wait for at the gate."""

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now
from django.utils.translation import gettext_lazy as _

from .base import InstantField, Model


class Key(Model):
    """
    Something that jobs wait for at the gate. It names jobs by plain ids, as it outlives them.

    Each kind has a class in `store.gate.rules`, which says what it does and which columns it uses.
    Times in floats are the database's, in seconds since the epoch.
    """

    class Kind(models.TextChoices):
        IDEMPOTENCY = "idempotency", _("Idempotency key")
        ORDERING = "ordering", _("Ordering key")
        # A concurrency limit, a rate limit and a breaker, for one concurrency key or a whole task.
        LIMIT = "limit", _("Limit")
        TASK_PAUSE = "task_pause", _("Paused task")
        QUEUE_PAUSE = "queue_pause", _("Paused queue")
        SERVICE_PAUSE = "service_pause", _("Paused service")
        # A service's concurrency limit and rate limit, and the wait that it has asked for.
        SERVICE_LIMIT = "service_limit", _("Service's limit")
        # The breaker that a task has if it sets none, and that of a service.
        OUTAGE = "outage", _("Outage")
        SERVICE_OUTAGE = "service_outage", _("Service's outage")

    kind = models.CharField(max_length=16, choices=Kind, db_default=Kind.IDEMPOTENCY)
    digest = models.CharField(max_length=64)
    # The name of its task, its queue or its service.
    task = models.TextField()
    # The ids of the jobs that have passed it and not yet released it.
    holders = models.JSONField(default=list)
    # For an idempotency key, the job that succeeded with it.
    succeeded_by = models.BigIntegerField(null=True)
    # For an idempotency key, the arguments that it was used with: a `KeyUse`, encrypted.
    arguments = models.TextField(db_default="")
    # For an ordering key, the highest id of the jobs that it has let through. For a breaker, the
    # job that failed last.
    last_job = models.BigIntegerField(null=True)

    # For a limit: `records.Limits` as JSON, and when the code that they came from was running.
    limits = models.TextField(db_default="")
    limits_at = models.FloatField(db_default=0)
    # For a rate limit, the recent starts: a list of [until when they count, how many].
    starts = models.JSONField(default=list)
    # For a breaker, the failures in a row. For an idempotency key, the deaths of its jobs.
    failures = models.IntegerField(db_default=0)
    # For a breaker, the rest of what it knows: a `BreakerState` as JSON.
    breaker = models.TextField(db_default="")
    # The `fair_digest` of the job that it woke last.
    last_turn = models.TextField(db_default="")

    # Paused, by a person or a breaker: since when, until when or until the next probe, and why.
    paused_at = models.FloatField(null=True)
    paused_until = models.FloatField(null=True)
    note = models.TextField(db_default="")

    # When maintenance checks it next. Null while no job waits for it.
    check_at = models.FloatField(null=True)
    used_at = InstantField(db_default=Now())

    class Meta(Model.Meta):
        constraints = [
            models.UniqueConstraint(name="deadletter_key_once", fields=["digest", "task"])
        ]
        indexes = [
            models.Index(
                name="deadletter_key_age_by_task",
                fields=["task", "used_at"],
                condition=Q(kind__in=["idempotency", "ordering", "limit"]),
            ),
            # These two have the few keys that can stand in the way of a replay.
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
            models.Index(
                name="deadletter_key_failing",
                fields=["task"],
                condition=Q(failures__gt=0, kind="outage"),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.task} {self.digest[:12]}"

    @property
    def scope(self) -> str:
        """What `task` names: a "task", a "queue" or a "service"."""
        return scope_of(self.kind)


BREAKERS = (Key.Kind.LIMIT, Key.Kind.OUTAGE, Key.Kind.SERVICE_OUTAGE)
PAUSES = {
    "queue": Key.Kind.QUEUE_PAUSE,
    "task": Key.Kind.TASK_PAUSE,
    "service": Key.Kind.SERVICE_PAUSE,
}


def scope_of(kind: str) -> str:
    return next((scope for scope in PAUSES if kind.startswith(scope)), "task")


class Pause(Key):
    """A proxy that lists the pauses in the admin's index."""

    class Meta(Model.Meta):
        proxy = True
        verbose_name = _("pause")
        verbose_name_plural = _("pauses")
