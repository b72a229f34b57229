"""The categories of failure, and the errors that a handler raises to name one."""

from datetime import timedelta

from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _

__all__ = [
    "Cancelled",
    "ClaimLost",
    "EffectChanged",
    "EffectInDoubt",
    "InvalidInput",
    "JobError",
    "KeyConflict",
    "NotFound",
    "OutcomeUnknown",
    "Skip",
    "Throttled",
    "Timeout",
    "Transient",
    "Unauthorized",
    "UnknownTask",
    "WaitExpired",
    "WorkerLost",
]


class Category(TextChoices):
    TRANSIENT = "transient", _("Transient")
    THROTTLED = "throttled", _("Throttled")
    TIMEOUT = "timeout", _("Time-out")
    WORKER_LOST = "worker_lost", _("Worker lost")
    NOT_FOUND = "not_found", _("Not found")
    INVALID_INPUT = "invalid_input", _("Invalid input")
    UNAUTHORIZED = "unauthorized", _("Unauthorized")
    UNKNOWN_TASK = "unknown_task", _("Unknown task")
    EFFECT_IN_DOUBT = "effect_in_doubt", _("Effect in doubt")
    EFFECT_CHANGED = "effect_changed", _("Effect changed")
    KEY_CONFLICT = "key_conflict", _("Key conflict")
    OUTCOME_UNKNOWN = "outcome_unknown", _("Outcome unknown")
    WAIT_EXPIRED = "wait_expired", _("Wait expired")
    UNEXPECTED = "unexpected", _("Unexpected")


# After these failures the same job may well succeed later, with the same arguments.
RETRYABLE = frozenset(
    {
        Category.TRANSIENT,
        Category.THROTTLED,
        Category.TIMEOUT,
        Category.WORKER_LOST,
        Category.UNKNOWN_TASK,
    }
)


class JobError(Exception):
    """
    A failure with a category.

    `reason` is a short label for lists and filters, such as "invalid_recipient".
    `retry_after` is the least time before a retry: seconds, also as a header's text.
    `performed=False` says that the action on the outside world certainly did not happen.
    """

    # These defaults also serve a subclass whose __init__ does not call ours.
    category = Category.UNEXPECTED
    reason = ""
    retry_after: float | timedelta | str | None = None
    performed: bool | None = None

    def __init__(
        self,
        message: str = "",
        *,
        reason: str = "",
        retry_after: float | timedelta | str | None = None,
        performed: bool | None = None,
    ) -> None:
        super().__init__(message or reason)
        self.reason = str(reason)
        self.retry_after = retry_after
        self.performed = performed


class Transient(JobError):
    """A temporary failure. The job is retried."""

    category = Category.TRANSIENT


class Throttled(JobError):
    """A provider asks for fewer calls. The job is retried until its window ends."""

    category = Category.THROTTLED


class NotFound(JobError):
    """What the job works on does not exist. The job is dead at once."""

    category = Category.NOT_FOUND


class InvalidInput(JobError):
    """The job's arguments can never work. The job is dead at once."""

    category = Category.INVALID_INPUT


class Unauthorized(JobError):
    """A credential was refused. The job is dead at once."""

    category = Category.UNAUTHORIZED


class Skip(JobError):
    """An expected ending. The job is `skipped` with this reason, and makes no dead letter."""

    def __init__(self, reason: str = "skipped", *, performed: bool | None = None) -> None:
        super().__init__(reason=reason, performed=performed)


class Timeout(JobError):
    """Recorded by the worker when it stops an attempt that overran its `timeout`."""

    category = Category.TIMEOUT


class WorkerLost(JobError):
    """Recorded when the process that ran an attempt died or went silent."""

    category = Category.WORKER_LOST


class UnknownTask(JobError):
    """Recorded when the running code cannot load a job's task."""

    category = Category.UNKNOWN_TASK


class EffectInDoubt(JobError):
    """Recorded when an effect began and nobody knows whether it happened."""

    category = Category.EFFECT_IN_DOUBT


class EffectChanged(JobError):
    """Recorded when a new effect would start, and may be an earlier one under another name."""

    category = Category.EFFECT_CHANGED


class KeyConflict(JobError):
    """Recorded when a job's idempotency key has already been used with other arguments."""

    category = Category.KEY_CONFLICT


class WaitExpired(JobError):
    """Raised by `wait_for` or `gather` when its time-out has passed."""

    category = Category.WAIT_EXPIRED


class ResultMissing(JobError):
    """Raised when a handler uses the result of an effect that has none stored."""


class OutcomeUnknown(JobError):
    """Recorded when a replay started in another system's worker, and never answered."""

    category = Category.OUTCOME_UNKNOWN


class Cancelled(JobError):
    """Recorded when a person stops a job."""


class ClaimLost(BaseException):
    """
    Raised in a handler whose job now belongs to another worker.

    It is not an `Exception`, so that a handler's own `except Exception` does not carry on.
    """
