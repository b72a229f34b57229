"""The state of alerts, and the queue of those to send."""

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from .base import InstantField, Model

# The channel of the `job_dead` signal. The others carry alerts.
JOB_DEAD = "job_dead"


class Watch(Model):
    """What people were last told about one subject, so that only one worker sends each alert."""

    topic = models.CharField(max_length=32)
    subject = models.TextField()
    # For a subject that counts something: the count then, and its gain since the time before.
    mark = models.BigIntegerField()
    gain = models.BigIntegerField()
    moved_at = InstantField()
    quiet_until = InstantField()

    class Meta(Model.Meta):
        constraints = [
            models.UniqueConstraint(name="deadletter_watch_once", fields=["topic", "subject"])
        ]

    def __str__(self) -> str:
        return f"{self.topic} {self.subject}"


class AlertDelivery(Model):
    """An alert, or a batch of deaths, that has yet to be sent to one channel."""

    channel = models.CharField(max_length=16)
    # JSON: the alert, or a list with each job's id and attempt.
    body = models.TextField()
    tries = models.IntegerField(db_default=0)
    due_at = InstantField(db_default=Now())
    # It is set while the delivery is being sent, so it stays set when the channel hangs.
    busy_until = InstantField(null=True)

    class Meta(Model.Meta):
        db_table = "django_deadletter_delivery"
        indexes = [
            models.Index(name="deadletter_delivery_due", fields=["channel", "due_at", "id"]),
            models.Index(
                name="deadletter_delivery_busy",
                fields=["busy_until"],
                condition=Q(busy_until__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.channel} {self.pk}"
