"""Workers' leases, and the record of those that were lost."""

from datetime import datetime
from typing import ClassVar

from django.db import models
from django.db.models.functions import Now
from django.utils.translation import gettext_lazy as _

from ..core.timings import Timings
from .base import InstantField, Model, PrimaryManager
from .job import OWN_SOURCE


class OwnWorkers(PrimaryManager["Worker"]):
    def get_queryset(self) -> models.QuerySet["Worker"]:
        return super().get_queryset().filter(source=OWN_SOURCE)


class Worker(Model):
    """The lease of one run of `runworker`. It covers all the jobs that the worker holds."""

    class State(models.TextChoices):
        ALIVE = "alive", _("Alive")
        # It has missed two heartbeats, and its lease still holds.
        LATE = "late", _("Late")
        # Its lease has ended, so the next reaper takes its jobs back.
        LOST = "lost", _("Lost")

    name = models.TextField(_("name"), primary_key=True)
    # Another source's process has a lease of its own for each job, and serves none of our queues.
    source = models.CharField(max_length=32, db_default=OWN_SOURCE)
    code_version = models.TextField(_("code version"))
    started_at = InstantField(_("started"))
    heartbeat_at = InstantField(_("last heartbeat"))
    # When it last got through after being cut off from the database.
    recovered_at = InstantField(null=True)
    # The worker's own LEASE, which a reaper with other settings goes by.
    lease = models.FloatField(_("lease"))
    # An empty list means every queue.
    queues = models.JSONField(_("queues"), default=list)
    # A `records.SlotState` for each slot, as it was at the last heartbeat.
    slots = models.JSONField(_("slots"), default=list)

    # It leaves out the leases of other sources, which only `store` deals with.
    objects: ClassVar[OwnWorkers] = OwnWorkers()

    class Meta(Model.Meta):
        verbose_name = _("worker")
        verbose_name_plural = _("workers")

    def __str__(self) -> str:
        return self.name

    def state_at(self, now: datetime) -> State:
        silent_for = now.timestamp() - self.heartbeat_at.timestamp()
        if silent_for > self.lease:
            return self.State.LOST
        is_late = silent_for > Timings(self.lease, 0).heartbeat_late
        return self.State.LATE if is_late else self.State.ALIVE


class LostWorker(Model):
    """A worker whose ended lease a reaper has removed. It names its jobs by plain ids."""

    name = models.TextField()
    code_version = models.TextField()
    started_at = InstantField()
    heartbeat_at = InstantField()
    reaped_at = InstantField(db_default=Now())
    # The jobs that were taken back from it.
    jobs = models.JSONField(default=list)

    def __str__(self) -> str:
        return self.name
