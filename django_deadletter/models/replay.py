"""Replays, their items, and the pace at which their jobs are released."""

from django.db import models
from django.db.models import Case, Q, When
from django.db.models.functions import Now
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from .base import InstantField, Model, as_aware
from .deadletter import DeadLetter

UNENDED = ("waiting", "released")


class Replay(Model):
    """A person's decision to run dead letters again."""

    class State(models.TextChoices):
        # The workers are still adding its items, and none is released until they have.
        PREPARING = "preparing", _("Being prepared")
        AWAITING_APPROVAL = "awaiting_approval", _("Awaiting approval")
        # A replay is also running while it waits for `start_at`.
        RUNNING = "running", _("Running")
        PAUSED = "paused", _("Paused")
        HALTED = "halted", _("Halted")
        FINISHED = "finished", _("Finished")
        CANCELLED = "cancelled", _("Cancelled")

    state = models.CharField(_("state"), max_length=24, choices=State, db_default="running")
    state_changed_at = InstantField(_("state changed"), db_default=Now())
    is_bulk = models.BooleanField(db_default=True)
    # When it last halted: how many first attempts had failed, and how many had been made.
    halt_failed = models.IntegerField(db_default=0)
    halt_tried = models.IntegerField(db_default=0)

    actor = models.TextField(_("by"))
    actor_id = models.TextField(db_default="")
    approver = models.TextField(_("approved by"), db_default="")
    reason = models.TextField(_("reason"))
    created_at = InstantField(_("confirmed"), db_default=Now())
    start_at = InstantField(_("starts"), db_default=Now())
    # When the last of its jobs had ended, whether or not it was cancelled.
    finished_at = InstantField(_("finished"), null=True)

    # `store.dead_letters.replays.with_progress` reads these.
    has_started: bool
    has_released: bool

    class Meta(Model.Meta):
        verbose_name = _("replay")
        verbose_name_plural = _("replays")
        default_permissions = ("view",)
        indexes = [
            models.Index(
                name="deadletter_replay_unfinished",
                fields=["start_at"],
                condition=Q(finished_at__isnull=True),
            )
        ]

    def __str__(self) -> str:
        return f"{self._meta.verbose_name} {self.pk}"

    @property
    def standstill(self) -> str:
        """Why its jobs have not all been run again, or nothing if it has gone ahead."""
        if self.state == self.State.RUNNING and not self.has_started:
            start = timezone.localtime(as_aware(self.start_at))
            return gettext("set for %(time)s") % {"time": f"{start:%Y-%m-%d %H:%M:%S}"}
        if self.state == self.State.RUNNING:
            return "" if self.has_released else gettext("waiting for a worker")
        if self.state == self.State.FINISHED:
            return "" if self.has_released else gettext("blocked")
        if self.state == self.State.CANCELLED and not self.has_released:
            return gettext("cancelled before it ran")
        return self.get_state_display().lower()


class ReplayItem(Model):
    """One dead letter's part in a replay."""

    class State(models.TextChoices):
        WAITING = "waiting", _("Waiting")
        RELEASED = "released", _("Running again")
        SUCCEEDED = "succeeded", _("Succeeded")
        FAILED_SAME = "failed_same", _("Failed the same way")
        FAILED_NEW = "failed_new", _("Failed in a new way")
        BLOCKED = "blocked", _("Blocked")
        CANCELLED = "cancelled", _("Cancelled")

    # Items are made from rows that are locked, and the database would check each one by itself.
    replay = models.ForeignKey(
        Replay, models.CASCADE, related_name="items", db_index=False, db_constraint=False
    )
    letter = models.ForeignKey(
        DeadLetter, models.CASCADE, related_name="replay_items", db_index=False, db_constraint=False
    )
    state = models.CharField(_("state"), max_length=16, choices=State)
    # Copied from the dead letter, so that pacing needs no join.
    task = models.TextField(_("task"))
    released_at = InstantField(null=True)
    # Whether its first attempt failed, however the job ends.
    was_retried = models.BooleanField(db_default=False)
    # Why it was blocked when its turn came: a verdict's cause, and the job that it names. Until
    # then, the cause that a person accepted.
    cause = models.CharField(max_length=32, db_default="")
    other_job = models.BigIntegerField(null=True)

    class Meta(Model.Meta):
        # There are few indexes, because a person waits while each gets an entry for every item.
        indexes = [
            models.Index(name="deadletter_item_state", fields=["replay", "state", "task", "id"]),
            models.Index(
                name="deadletter_item_released",
                fields=["replay", "released_at"],
                condition=Q(released_at__isnull=False),
            ),
        ]
        constraints = [
            # Ended items have a null, which never clashes. So it also finds a dead letter's items.
            models.UniqueConstraint(
                "letter",
                Case(When(state__in=UNENDED, then=1)),
                name="deadletter_one_replay_at_a_time",
            )
        ]

    def __str__(self) -> str:
        return f"{self.replay_id}/{self.letter_id}"


class ReplayPace(Model):
    """How much of a task's `replay_rate` is spent, by all replays and workers together."""

    task = models.TextField(unique=True)
    # Each release moves it on by 1 / rate, never past now. In the database's epoch seconds.
    spent_until = models.FloatField(db_default=0)

    def __str__(self) -> str:
        return self.task
