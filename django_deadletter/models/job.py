"""Jobs, with their tags and their failed attempts."""

from typing import Any

from django.db import models
from django.db.models import F, Q
from django.db.models.functions import Now
from django.db.models.lookups import Exact, In, IsNull
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core.log_lines import LogLine, load
from ..core.records import limits_of
from ..errors import Category
from .base import InstantField, Model


class JobState(models.TextChoices):
    SCHEDULED = "scheduled", _("Scheduled")
    BLOCKED = "blocked", _("Blocked")
    WAITING = "waiting", _("Waiting")
    QUEUED = "queued", _("Queued")
    RUNNING = "running", _("Running")
    SUCCEEDED = "succeeded", _("Succeeded")
    SKIPPED = "skipped", _("Skipped")
    CANCELLED = "cancelled", _("Cancelled")
    DEAD = "dead", _("Dead")


TERMINAL = ("succeeded", "skipped", "cancelled", "dead")
# Finished jobs that never had a dead letter. SQLite needs these very words to use their index.
FINISHED_SQL = "replays = 0 AND state IN ('succeeded', 'skipped', 'cancelled')"
UNFINISHED_STATES = tuple(state for state in JobState.values if state not in TERMINAL)
# It has a condition for each state, because each state has a small index of its own.
UNFINISHED = Q(*(("state", state) for state in UNFINISHED_STATES), _connector=Q.OR)
# The source of jobs that were enqueued here.
OWN_SOURCE = "tasks"
# The worker of a claim that a person makes to cancel a waiting job.
A_PERSON = "(a person)"


def _set_exactly_when(column: str, condition: Any) -> Any:
    # Each side is written once, because PostgreSQL reads a constraint anew for every statement.
    return Exact(condition, IsNull(F(column), False))


class Job(Model):
    """One requested run of a task. Only `store.transitions` writes its state."""

    State = JobState

    # The indexed columns come first, because PostgreSQL walks to each of them at every update.
    run_at = InstantField(_("due"), db_default=Now())
    replays = models.IntegerField(_("replays"), db_default=0)
    priority = models.SmallIntegerField(_("priority"), db_default=0)
    # How often it was among several jobs whose process died.
    shared_losses = models.SmallIntegerField(db_default=0)
    # Whether its source's workers run it, and never ours.
    is_brokered = models.BooleanField(db_default=False)
    state = models.TextField(_("state"), choices=JobState)
    queue = models.TextField(_("queue"), db_default="default")
    source = models.TextField(_("source"), db_default=OWN_SOURCE)
    # The last worker to claim it.
    worker = models.TextField(_("worker"), db_default="")
    # The digests of its keys. `unique_digest` is cleared when it is first admitted.
    key_digest = models.TextField(db_default="")
    order_digest = models.TextField(db_default="")
    unique_digest = models.TextField(null=True)  # noqa: DJ001
    finished_at = InstantField(_("finished"), null=True)
    # The `Key` that it waits for.
    blocked_on = models.BigIntegerField(null=True)
    # While it is waiting: the journal's entry that it waits in, and one job whose end it waits
    # for. That is a member of its gather, or the undo job before it. `run_at` is when maintenance
    # looks at it next.
    waits_in = models.BigIntegerField(null=True)
    waits_for = models.BigIntegerField(null=True)
    # Jobs with one `fair_key` share this, and take one turn between them.
    fair_digest = models.TextField(null=True)  # noqa: DJ001
    # When the task's own `retry_window` ends, while an outage holds the job. In epoch seconds.
    expires_at = models.FloatField(null=True)
    # What its source calls the message.
    origin = models.TextField(_("origin"), null=True)  # noqa: DJ001

    task = models.TextField(_("task"))
    backend = models.TextField(_("backend"), db_default="default")
    # Why it waits, why it ended as it did, or why its result was not kept.
    reason = models.TextField(_("reason"), db_default="")
    attempts = models.IntegerField(_("attempts"), db_default=0)
    # A random number for each claim. A worker's write succeeds only while it has this token.
    token = models.BigIntegerField(null=True)

    enqueued_at = InstantField(_("enqueued"), db_default=Now())
    # The time that was asked for. A retry moves `run_at` and leaves this.
    scheduled_at = InstantField(_("scheduled for"), db_default=Now())
    started_at = InstantField(_("first started"), null=True)
    attempted_at = InstantField(_("last started"), null=True)
    # When we last sent a brokered job to its source.
    sent_at = InstantField(_("last sent"), null=True)
    erased_at = InstantField(_("erased"), null=True)
    state_changed_at = InstantField(_("state changed"), db_default=Now())

    # What has been spent since the last replay: a `Budget` as JSON, and a stopwatch for the
    # retry window that stands still while `window_since` is null.
    budget = models.TextField(db_default="")
    window_used = models.FloatField(db_default=0)
    window_since = InstantField(null=True)

    # Policy options that a person set for one replay, as JSON.
    overrides = models.TextField(db_default="")
    # The task's `version` when the payload was written.
    version = models.IntegerField(_("version"), db_default=1)
    # Whether it has an entry in its journal. Other jobs need no query for effects in doubt.
    has_effects = models.BooleanField(db_default=False)

    # Its keys as people may see them, and the task names that share them (space-separated).
    idempotency_key = models.TextField(_("idempotency key"), db_default="")
    ordering_key = models.TextField(_("ordering key"), db_default="")
    concurrency_key = models.TextField(_("concurrency key"), db_default="")
    fair_key = models.TextField(_("fair key"), db_default="")
    key_scope = models.TextField(db_default="")
    limit_digest = models.TextField(db_default="")
    # `records.Limits` as JSON, if it has a limit or uses a service.
    limits = models.TextField(db_default="")
    # How many later enqueues it has stood in for.
    merged = models.IntegerField(_("merged enqueues"), db_default=0)
    # Why a person wants it stopped.
    cancel = models.TextField(db_default="")
    # The job that had already succeeded with its key.
    duplicate_of = models.BigIntegerField(_("duplicate of"), null=True)

    # The job whose handler enqueued it, which may have been pruned since.
    parent = models.BigIntegerField(_("enqueued by"), null=True)
    # The method and the URL pattern of the request that enqueued it, and that request's id.
    request = models.TextField(_("request"), null=True)  # noqa: DJ001
    request_id = models.TextField(_("request id"), null=True)  # noqa: DJ001

    # JSON as text: jsonb would refuse NUL and NaN, and rewrite numbers and the order of keys.
    # They come last, so that SQLite reads the other columns without walking through them.
    metadata = models.TextField(db_default="")
    checkpoint = models.TextField(db_default="")
    result = models.TextField(db_default="")
    # The encrypted `secret_args`, until the job can never run again.
    secrets = models.TextField(db_default="")
    # A brokered job's own message, encrypted, and kept as long as the secrets.
    envelope = models.TextField(null=True)  # noqa: DJ001
    # What was enqueued, once a person has edited the arguments.
    original_version = models.IntegerField(null=True)
    original_secrets = models.TextField(db_default="")
    original_payload = models.TextField(db_default="")
    payload = models.TextField()
    # Under `keep_log`, the log of the attempt that ended the job without failing.
    log = models.TextField(null=True)  # noqa: DJ001

    class Meta(Model.Meta):
        verbose_name = _("job")
        verbose_name_plural = _("jobs")
        default_permissions = ("view",)
        # Each index is partial, so finished jobs slow nothing down and a success writes to few.
        indexes = [
            models.Index(
                name="deadletter_job_queued",
                fields=["is_brokered", "queue", "-priority", "id"],
                condition=Q(state="queued"),
            ),
            models.Index(
                name="deadletter_job_suspect",
                fields=["shared_losses"],
                condition=Q(state="queued", shared_losses__gt=0),
            ),
            models.Index(
                name="deadletter_job_scheduled", fields=["run_at"], condition=Q(state="scheduled")
            ),
            models.Index(
                name="deadletter_job_running", fields=["worker"], condition=Q(state="running")
            ),
            models.Index(
                name="deadletter_job_blocked",
                fields=["blocked_on", "-priority", "id"],
                condition=Q(state="blocked"),
            ),
            # Millions may wait, so this index has every column that they are counted by.
            models.Index(
                name="deadletter_job_waiting",
                fields=["run_at", "is_brokered", "queue", "task", "state_changed_at"],
                condition=Q(state="waiting"),
            ),
            models.Index(
                name="deadletter_job_waits_for",
                fields=["waits_for"],
                condition=Q(waits_for__isnull=False),
            ),
            models.Index(
                name="deadletter_job_fair_queued",
                fields=["is_brokered", "queue", "priority", "fair_digest", "id"],
                condition=Q(fair_digest__isnull=False, state="queued"),
            ),
            models.Index(
                name="deadletter_job_fair_blocked",
                fields=["blocked_on", "priority", "fair_digest", "id"],
                condition=Q(fair_digest__isnull=False, state="blocked"),
            ),
            models.Index(
                name="deadletter_job_expiring",
                fields=["blocked_on", "expires_at"],
                condition=Q(expires_at__isnull=False, state="blocked"),
            ),
            models.Index(
                name="deadletter_job_key", fields=["key_digest"], condition=Q(key_digest__gt="")
            ),
            models.Index(
                name="deadletter_job_order",
                fields=["order_digest", "id"],
                condition=Q(order_digest__gt="", finished_at__isnull=True),
            ),
            models.Index(
                name="deadletter_job_ended_by_task",
                fields=["task", "finished_at"],
                condition=Q(replays=0, state__in=["succeeded", "skipped", "cancelled"]),
            ),
            models.Index(
                name="deadletter_job_parent", fields=["parent"], condition=Q(parent__isnull=False)
            ),
            models.Index(
                name="deadletter_job_request",
                fields=["request_id"],
                condition=Q(request_id__isnull=False),
            ),
        ]
        constraints = [
            models.UniqueConstraint(
                name="deadletter_job_unique",
                fields=["unique_digest"],
                condition=Q(unique_digest__isnull=False),
            ),
            models.UniqueConstraint(
                name="deadletter_job_origin",
                fields=["origin", "source"],
                condition=Q(origin__isnull=False),
            ),
            models.CheckConstraint(
                name="deadletter_job_state", condition=Q(state__in=JobState.values)
            ),
            models.CheckConstraint(
                name="deadletter_job_finished",
                condition=_set_exactly_when("finished_at", In(F("state"), TERMINAL)),
            ),
            models.CheckConstraint(
                name="deadletter_job_waits_for_key",
                condition=_set_exactly_when("blocked_on", Exact(F("state"), "blocked")),
            ),
            models.CheckConstraint(
                name="deadletter_job_held",
                condition=~Q(state="running") | Q(token__isnull=False, worker__gt=""),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.task} #{self.pk}"

    @property
    def log_lines(self) -> list[LogLine]:
        return load(self.log)

    @property
    def services(self) -> tuple[str, ...]:
        return limits_of(self.limits).services

    @property
    def may_run_again(self) -> bool:
        """A dead job counts, because even a closed dead letter can be reopened."""
        return not self.erased_at and (not self.finished_at or self.state == JobState.DEAD)


class Tag(Model):
    """A word to find a job by. It was redacted before it was stored."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="tags")
    name = models.TextField(_("tag"))

    class Meta(Model.Meta):
        indexes = [models.Index(name="deadletter_tag_name", fields=["name", "job"])]

    def __str__(self) -> str:
        return self.name


class TaskRetention(Model):
    """A task's `retention`, for the workers that lack the task. Of several, the longest counts."""

    # It is not unique, so that no `enqueue` waits for another's transaction.
    task = models.TextField()
    # Infinity is for ever.
    seconds = models.FloatField()

    def __str__(self) -> str:
        return self.task


class Attempt(Model):
    """One attempt that did not succeed. Its text was scrubbed before it was stored."""

    class Outcome(models.TextChoices):
        RETRIED = "retried", _("Retried")
        SUSPECT = "suspect", _("Lost with other jobs, not counted")
        SKIPPED = "skipped", _("Given up (best effort)")
        CANCELLED = "cancelled", _("Cancelled")
        DEAD = "dead", _("Dead")

    job = models.ForeignKey(Job, models.CASCADE, related_name="history", db_index=False)
    number = models.IntegerField(_("attempt"))
    outcome = models.CharField(_("outcome"), max_length=16, choices=Outcome)
    started_at = InstantField(_("started"))
    finished_at = InstantField(_("finished"))
    worker = models.TextField(_("worker"))
    code_version = models.TextField(_("code version"))

    category = models.CharField(_("category"), max_length=16, choices=Category)
    reason = models.TextField(_("reason"))
    fingerprint = models.CharField(_("fingerprint"), max_length=16)
    error_type = models.TextField(_("error type"))
    message = models.TextField(_("message"))
    # One line for each exception that led to this one, nearest first.
    causes = models.TextField(_("causes"))
    traceback = models.TextField(_("traceback"))
    # The last lines that it logged, as `core.log_lines` writes them.
    log = models.TextField(_("log"), null=True)  # noqa: DJ001

    class Meta(Model.Meta):
        verbose_name = _("attempt")
        verbose_name_plural = _("attempts")
        ordering = ["number"]
        constraints = [
            models.UniqueConstraint(name="deadletter_attempt_once", fields=["job", "number"])
        ]

    def __str__(self) -> str:
        return f"{self.number}: {self.reason}"

    @property
    def log_lines(self) -> list[LogLine]:
        return load(self.log)

    @property
    def summary(self) -> str:
        """What ended it. A cancellation is no error, so it has no category to show."""
        if self.worker == A_PERSON:
            return gettext("Cancelled before it started")
        if self.outcome == self.Outcome.CANCELLED:
            return gettext("Stopped by a person")
        return f"{self.get_category_display()}: {self.reason}"
