"""A verdict on a dead letter, and every cause that it can give."""

from collections.abc import Mapping, Sequence

from django.db.models import (
    QuerySet,
    TextChoices,
)
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from msgspec import Struct

from ...models import AuditEvent, DeadLetter
from ...store.dead_letters.letter_effects import Recorded


class Cause(TextChoices):
    """Why a dead letter is not ready. A person may override those in CHOICES, and no others."""

    NOT_RETRYABLE = "not_retryable", _("Its error is not retryable")
    EDITED_AFTER_EFFECT = "edited_after_effect", _("It was edited after one of its effects began")
    OVERTAKEN = "overtaken", _("Later jobs with its ordering key have run")
    CHANGED = "changed", _("It has changed since the preview")
    GONE = "gone", _("It no longer exists")
    NOT_OPEN = "not_open", _("It is not open")
    NOT_PERMITTED = "not_permitted", _("Your permission does not cover it")
    TASK_GONE = "task_gone", _("Its task cannot be loaded")
    KEY_SUCCEEDED = "key_succeeded", _("Another job has succeeded with its key")
    KEY_IN_USE = "key_in_use", _("An unfinished job has its key")
    EFFECT_IN_DOUBT = "effect_in_doubt", _("One of its effects is in doubt")
    EFFECT_CHANGED = "effect_changed", _("One of its effects may have been renamed")
    KEY_REPEATED = "key_repeated", _("Another of these dead letters has its key")
    UNDONE = "undone", _("Its work has been undone")
    # These stand in the way of undoing.
    NOTHING_TO_UNDO = "nothing_to_undo", _("None of the effects that it has done has an undo task")
    RESULT_MISSING = "result_missing", _("An effect's result is missing, and has to be supplied")
    UNDO_TASK_GONE = "undo_task_gone", _("An undo task cannot be loaded")
    UNDO_DOES_NOT_FIT = "undo_does_not_fit", _("An undo task cannot take its effect's result")
    AWAITS_APPROVAL = "awaits_approval", _("It waits for a second person's approval")
    # These stand in the way of settling an effect.
    NOT_IN_DOUBT = "not_in_doubt", _("Its effect is no longer in doubt")
    STARTED_AGAIN = "started_again", _("Its effect was started again after the preview")
    EFFECT_IN_USE = "effect_in_use", _("An unfinished job with its key is working on its effects")
    # These stand in the way of reopening.
    NOT_CLOSED = "not_closed", _("It is not closed")
    JOB_NOT_DEAD = "job_not_dead", _("Its job is no longer dead")
    ERASED = "erased", _("Its job was erased")


CHOICES = (Cause.NOT_RETRYABLE, Cause.EDITED_AFTER_EFFECT, Cause.OVERTAKEN)
UNBLOCKED = (None, *CHOICES)


class Verdict(Struct, gc=False):
    """Whether one dead letter is ready for an action, and if not, why."""

    letter: int
    job: int
    revision: int
    task: str
    # None is "ready".
    cause: Cause | None = None
    # The job that stands in its way, or the latest that has overtaken it.
    other_job: int | None = None
    # The last thing that a person did to it, where that explains the cause.
    event: AuditEvent | None = None
    effects: Sequence[Recorded] = ()

    @property
    def is_blocked(self) -> bool:
        return self.cause not in UNBLOCKED

    @property
    def kind(self) -> str:
        return "blocked" if self.is_blocked else "needs_choice" if self.cause else "ready"

    @property
    def detail(self) -> str:
        """Who or what stands in its way."""
        if self.event:
            return self.event.summary
        return gettext("Job %(id)s") % {"id": self.other_job} if self.other_job else ""


Letters = QuerySet[DeadLetter]
# By dead letter, the revision that it must still have. None is any.
Revisions = Mapping[int, int | None]
