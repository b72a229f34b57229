"""Dead letters, and the groups of those that failed in the same way."""

import re
from hashlib import sha256

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now
from django.utils.translation import gettext_lazy as _

from ..errors import Category
from .base import InstantField, Model
from .job import OWN_SOURCE, Attempt, Job


class LetterState(models.TextChoices):
    OPEN = "open", _("Open")
    REPLAYING = "replaying", _("Replaying")
    RESOLVED = "resolved", _("Resolved")
    DISMISSED = "dismissed", _("Dismissed")


UNCLOSED = ("open", "replaying")
CLOSED = (LetterState.RESOLVED, LetterState.DISMISSED)


class DeadLetter(Model):
    """The record of a job that needs a person. Its columns describe the latest death."""

    State = LetterState

    job = models.OneToOneField(Job, models.PROTECT, related_name="dead_letter")
    state = models.CharField(_("state"), max_length=16, choices=LetterState)
    # Grows with every change, so that a preview can tell that it has gone stale.
    revision = models.IntegerField(db_default=0)

    # Copied from the job and its last attempt, so that lists and previews need no join.
    task = models.TextField(_("task"))
    queue = models.TextField(_("queue"))
    source = models.CharField(_("source"), max_length=32, db_default=OWN_SOURCE)
    idempotency_key = models.TextField(_("idempotency key"), db_default="")
    key_digest = models.CharField(max_length=64, db_default="")
    key_scope = models.TextField(db_default="")
    category = models.CharField(_("category"), max_length=16, choices=Category)
    reason = models.TextField(_("reason"))
    error_type = models.TextField(_("error type"))
    fingerprint = models.CharField(_("fingerprint"), max_length=16)
    code_version = models.TextField(_("code version"))
    environment = models.TextField(_("environment"))
    owner = models.TextField(_("owner"))

    created_at = InstantField(_("first died"), db_default=Now())
    died_at = InstantField(_("time of death"), db_default=Now())
    state_changed_at = InstantField(_("state changed"), db_default=Now())
    # When a person last changed its job's arguments.
    edited_at = InstantField(_("edited"), null=True)
    # When a person last gave one of its job's effects a result.
    corrected_at = InstantField(null=True)

    class Meta(Model.Meta):
        verbose_name = _("dead letter")
        verbose_name_plural = _("dead letters")
        default_permissions = ("view",)
        permissions = [
            ("replay_deadletter", "Can replay one dead letter"),
            ("bulk_replay_deadletter", "Can replay dead letters in bulk"),
            ("dismiss_deadletter", "Can dismiss dead letters"),
            ("control_deadletter", "Can pause queues and tasks, and cancel or hurry jobs"),
            ("edit_deadletter", "Can edit a job before its replay"),
            ("reveal_deadletter", "Can reveal a job's secrets"),
            ("approve_deadletter", "Can approve another person's replay"),
            ("settle_deadletter", "Can record whether an effect in doubt happened"),
            ("erase_deadletter", "Can erase a finished job's data"),
        ]
        indexes = [
            models.Index(name="deadletter_letter_state", fields=["state", "died_at"]),
            models.Index(name="deadletter_letter_died", fields=["died_at"]),
            models.Index(
                name="deadletter_closed_by_task",
                fields=["task", "state_changed_at"],
                condition=Q(state__in=["resolved", "dismissed"]),
            ),
            models.Index(name="deadletter_letter_group", fields=["fingerprint", "state"]),
        ]
        constraints = [
            models.CheckConstraint(
                name="deadletter_letter_known_state", condition=Q(state__in=LetterState.values)
            )
        ]

    def __str__(self) -> str:
        return f"{self.task} #{self.pk}"

    @property
    def is_fixed(self) -> bool:
        """Whether its arguments were edited after its latest death."""
        return bool(self.edited_at and self.edited_at > self.died_at)

    @property
    def first_error(self) -> Attempt | None:
        return Attempt.objects.filter(job_id=self.job_id).first()

    @property
    def last_error(self) -> Attempt | None:
        return Attempt.objects.filter(job_id=self.job_id).last()


_FRAME = re.compile(r'(?m)^  File "(.*)", line \d+, in (.*)$')
_LIBRARY_PATH = re.compile(
    "/(django_deadletter|django/tasks|django_tasks|asgiref|asyncio|concurrent/futures)/"
)


def stack_signature(task: str, category: str, error_type: str, traceback: str) -> str | None:
    """Return a digest of a stored traceback, or None if none of its frames is in this package."""
    frames = _FRAME.findall(traceback.rpartition("Traceback (most recent call last):")[2])
    if not any("/django_deadletter/" in path for path, _name in frames):
        return None
    places = (f"{p.rpartition('/')[2]} {name}" for p, name in frames if not _LIBRARY_PATH.search(p))
    parts = task, category, error_type, *dict.fromkeys(places)
    return sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]


class FailureGroup(Model):
    """The dead letters with one fingerprint. Its counts include those that have been pruned."""

    fingerprint = models.CharField(_("fingerprint"), max_length=16, primary_key=True)
    task = models.TextField(_("task"))
    category = models.CharField(_("category"), max_length=16, choices=Category)
    error_type = models.TextField(_("error type"))
    # The reason of the latest death.
    reason = models.TextField(_("reason"))
    owner = models.TextField(_("owner"))

    deaths = models.BigIntegerField(_("deaths"))
    first_code_version = models.TextField(_("first seen in"))
    first_seen_at = InstantField(_("first seen"), db_default=Now())
    last_seen_at = InstantField(_("last seen"), db_default=Now())
    # When it last came back after all its dead letters had been closed.
    regressed_at = InstantField(_("came back"), null=True)
    # The `stack_signature` of a group that release 0.1.0 stored, whose fingerprint included this
    # package's frames. A death with that signature joins the group.
    signature = models.CharField(max_length=16, null=True)  # noqa: DJ001

    class Meta(Model.Meta):
        verbose_name = _("failure group")
        verbose_name_plural = _("failure groups")
        indexes = [
            models.Index(
                name="deadletter_group_signature",
                fields=["signature"],
                condition=Q(signature__isnull=False),
            )
        ]

    def __str__(self) -> str:
        return self.fingerprint


class Overview(FailureGroup):
    """A proxy that lists the overview in the admin's index, which shows nothing but models."""

    class Meta(Model.Meta):
        proxy = True
        verbose_name = verbose_name_plural = _("overview")
