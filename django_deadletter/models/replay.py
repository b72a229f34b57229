from django.db import models
from django.db.models import Q
from django.db.models.functions import Now
from django.utils.translation import gettext_lazy as _

from .base import InstantField, Model
from .deadletter import DeadLetter


class Replay(Model):
    """A person's decision to run dead letters again."""

    actor = models.TextField(_("by"))
    reason = models.TextField(_("reason"))
    created_at = InstantField(_("confirmed"), db_default=Now())
    start_at = InstantField(_("starts"), db_default=Now())
    finished_at = InstantField(_("finished"), null=True)

    class Meta(Model.Meta):
        verbose_name = _("replay")
        verbose_name_plural = _("replays")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return f"#{self.pk}"


class ReplayItem(Model):
    """One dead letter's part in a replay."""

    class State(models.TextChoices):
        WAITING = "waiting", _("Waiting")
        RELEASED = "released", _("Running again")
        SUCCEEDED = "succeeded", _("Succeeded")
        FAILED_SAME = "failed_same", _("Failed the same way")
        FAILED_NEW = "failed_new", _("Failed in a new way")
        BLOCKED = "blocked", _("Blocked")

    replay = models.ForeignKey(Replay, models.CASCADE, related_name="items")
    letter = models.ForeignKey(DeadLetter, models.CASCADE, related_name="replay_items")
    state = models.CharField(_("state"), max_length=16, choices=State)

    class Meta(Model.Meta):
        constraints = [
            models.UniqueConstraint(
                name="deadletter_one_replay_at_a_time",
                fields=["letter"],
                condition=Q(state__in=["waiting", "released"]),
            )
        ]

    def __str__(self) -> str:
        return f"{self.replay_id}/{self.letter_id}"
