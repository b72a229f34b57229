"""The audit log, whose rows can be added but never changed or deleted."""

from typing import Any, ClassVar, NoReturn, Self

from django.db import models
from django.db.models.functions import Now
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from .base import InstantField, M, Model, PrimaryManager, database
from .bulk import BulkDecision
from .replay import Replay


def _refuse() -> NoReturn:
    raise TypeError("The audit log cannot be changed or deleted.")


class _AppendOnlyQuerySet(models.QuerySet[M]):
    def update(self, **kwargs: Any) -> NoReturn:
        _refuse()

    def delete(self) -> NoReturn:
        _refuse()

    def bulk_create(self, *args: Any, **kwargs: Any) -> list[M]:
        if kwargs.get("update_conflicts"):
            _refuse()
        return super().bulk_create(*args, **kwargs)


class _AppendOnlyManager(PrimaryManager[M]):
    def get_queryset(self) -> models.QuerySet[M]:
        return _AppendOnlyQuerySet(self.model, using=self._db or database())


class _AppendOnly(Model):
    objects: ClassVar[PrimaryManager[Self]] = _AppendOnlyManager()

    class Meta(Model.Meta):
        abstract = True

    def save(self, **kwargs: Any) -> None:
        if self.pk is not None:
            _refuse()
        super().save(**kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse()


class AuditEvent(_AppendOnly):
    """
    An entry that says who did what, and why.

    It has no foreign keys, because it outlives users and jobs.
    """

    class Action(models.TextChoices):
        REPLAY = "replay", _("Replay requested")
        DISMISS = "dismiss", _("Dismissed")
        SETTLE = "settle", _("Settled")
        SEND_EVENT = "send_event", _("Event supplied")
        UNDO = "undo", _("Undone and closed")
        RESOLVE = "resolve", _("Resolved by hand")
        REOPEN = "reopen", _("Reopened")
        EDIT = "edit", _("Edited")
        REVEAL = "reveal", _("Revealed")
        ASSIGN = "assign", _("Assigned")
        NOTE = "note", _("Noted")
        APPROVE = "approve", _("Approved")
        PAUSE_REPLAY = "pause_replay", _("Replay paused")
        RESUME_REPLAY = "resume_replay", _("Replay resumed")
        CANCEL_REPLAY = "cancel_replay", _("Replay cancelled")
        PAUSE_QUEUE = "pause_queue", _("Queue paused")
        RESUME_QUEUE = "resume_queue", _("Queue resumed")
        PAUSE_TASK = "pause_task", _("Task paused")
        RESUME_TASK = "resume_task", _("Task resumed")
        PAUSE_SERVICE = "pause_service", _("Service paused")
        RESUME_SERVICE = "resume_service", _("Service resumed")
        RESET_BREAKER = "reset_breaker", _("Breaker reset")
        CANCEL_JOB = "cancel_job", _("Cancelled")
        RUN_NOW = "run_now", _("Brought forward")
        ADD_SCHEDULE = "add_schedule", _("Schedule added")
        EDIT_SCHEDULE = "edit_schedule", _("Schedule edited")
        STOP_SCHEDULE = "stop_schedule", _("Schedule switched off")
        START_SCHEDULE = "start_schedule", _("Schedule switched on")
        RUN_SCHEDULE = "run_schedule", _("Schedule run by hand")
        DELETE_SCHEDULE = "delete_schedule", _("Schedule deleted")
        ERASE = "erase", _("Erased")
        PRUNE = "prune", _("Pruned while open")

    # These take effect at once, even where the workers have yet to add their subjects.
    IMMEDIATE = (Action.APPROVE, Action.PAUSE_REPLAY, Action.RESUME_REPLAY)

    at = InstantField(_("time"), db_default=Now(), db_index=True)
    actor = models.TextField(_("who"))
    # The user's id is kept too, because a name can be changed or given to someone else.
    actor_id = models.TextField(_("user id"))
    action = models.CharField(_("action"), max_length=32, choices=Action)
    reason = models.TextField(_("reason"))
    count = models.IntegerField(_("dead letters"))
    # What only this kind of action has, such as the id of a replay.
    details = models.JSONField(_("details"), default=dict)

    # For an entry that requested a replay: that replay, once `audit.with_replays` has read it.
    replay: Replay | None = None
    # Likewise, for an entry that the workers carry out: how far they have come.
    bulk: BulkDecision | None = None

    class Meta(Model.Meta):
        verbose_name = _("audit entry")
        verbose_name_plural = _("audit entries")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return f"{self._meta.verbose_name} {self.pk}"

    @property
    def label(self) -> str:
        """What was done. A replay is only "requested" unless it is known to have gone ahead."""
        if self.replay and not self.replay.standstill:
            return gettext("Replayed")
        if self.details.get("declined"):
            return gettext("Replay declined")
        return self.get_action_display()

    @property
    def caveat(self) -> str:
        """Why not all that the label says has happened, or nothing if it has."""
        standstill = self.replay.standstill if self.replay else ""
        shortfall = self.bulk.shortfall if self.bulk and self.action not in self.IMMEDIATE else ""
        return ", ".join(filter(None, (standstill, shortfall)))

    @property
    def summary(self) -> str:
        text = _("%(action)s by %(actor)s") % {"action": self.label, "actor": self.actor}
        return f"{text} ({self.caveat})" if self.caveat else text

    @property
    def tasks(self) -> dict[str, int]:
        """How many dead letters of each task it has changed."""
        counts: dict[str, int] = self.bulk.tasks if self.bulk else self.details.get("tasks", {})
        return counts


class AuditSubject(_AppendOnly):
    """What an audit entry is about: a dead letter, a job, a task or, with none of them, a queue."""

    # There is no constraint: subjects are written with their entry, and the database would check
    # each of thousands separately.
    event = models.ForeignKey(
        AuditEvent, models.PROTECT, related_name="subjects", db_constraint=False
    )
    letter_id = models.BigIntegerField(db_index=True, null=True)
    job_id = models.BigIntegerField(db_index=True, null=True)
    task = models.TextField()

    def __str__(self) -> str:
        return f"{self.event_id}/{self.letter_id}"
