"""The journal: what jobs have done and waited for. Also the events and members."""

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now
from django.utils.translation import gettext_lazy as _

from .base import InstantField, Model


class Effect(Model):
    """One named entry of a journal, such as an effect. Like a `Key`, it outlives its job."""

    class Kind(models.TextChoices):
        EFFECT = "effect", _("Effect")
        STEP = "step", _("Step")
        SLEEP = "sleep", _("Sleep")
        EVENT = "event", _("Event")
        GATHER = "gather", _("Gather")

    class State(models.TextChoices):
        # Only an effect can be in doubt.
        STARTED = "started", _("In doubt")
        DONE = "done", _("Done")
        # For a step or a gather: its function has not committed.
        NOT_PERFORMED = "not_performed", _("Not performed")
        WAITING = "waiting", _("Waiting")
        EXPIRED = "expired", _("Expired")

    kind = models.CharField(_("kind"), max_length=16, choices=Kind, db_default=Kind.EFFECT)
    # Whose it is: an idempotency key's digest, or "job:" and the id of a job that has no key.
    owner = models.CharField(max_length=64)
    task = models.TextField(_("task"))
    # The key and the name as people may see them. The digest of the exact name identifies the
    # effect.
    idempotency_key = models.TextField(_("idempotency key"), db_default="")
    name = models.TextField(_("name"))
    name_digest = models.CharField(max_length=64)
    state = models.CharField(_("state"), max_length=16, choices=State)
    # An effect hands it to the provider, as its idempotency key.
    key = models.CharField(_("provider key"), max_length=36)
    # Whether the next start gets a new provider key, if the effect is not performed by then.
    renews_key = models.BooleanField(db_default=False)
    # Whether a start under this provider key had an outcome that only a person can tell. They may
    # correct it, and no refusal renews that key.
    was_in_doubt = models.BooleanField(db_default=False)
    # The `Naming` of the code that gave it its name, as JSON. Empty where that is not known.
    named_by = models.TextField(db_default="")
    # For one that was refused, a `Refusal` as JSON if another effect began in its place.
    refusal = models.TextField(db_default="")
    # The `NewEffect` that a job was stopped at because it may be this one renamed, as JSON.
    successor = models.TextField(db_default="")

    # The claim that started it last, and whether a later attempt could settle it by itself.
    job_id = models.BigIntegerField(_("job"))
    token = models.BigIntegerField()
    can_settle_itself = models.BooleanField()
    # For how many seconds after `started_at` it could. Null is with no limit.
    settles_within = models.FloatField(null=True)
    # Lets a preview tell that it has been started again since.
    starts = models.IntegerField(db_default=1)
    # Whether a job that it belongs to has died. Previews look only at those, and at doubts.
    has_dead_job = models.BooleanField(db_default=False)
    # The first start whose outcome is not known to be "not performed".
    started_at = InstantField(_("started"), db_default=Now())
    state_changed_at = InstantField(_("state changed"), db_default=Now())
    # When a person gave its state or its result. Null once a worker has written either.
    settled_at = InstantField(_("settled"), null=True)
    # Why its result was not kept, which recipients were refused, or who settled it.
    note = models.TextField(_("note"), db_default="")
    # JSON. Empty is no result at all, which is not the same as "null".
    result = models.TextField(db_default="")

    # When a wait ends at the latest, in seconds since the epoch. It is null for a gather with no
    # time-out, and for a wait that a replay has reopened, until the handler comes to it again.
    due_at = models.FloatField(null=True)
    # The digest of the `Event` that it waits for, and that event's name as people may see it.
    event = models.CharField(max_length=64, null=True)  # noqa: DJ001
    event_name = models.TextField(_("event"), null=True)  # noqa: DJ001
    # Whether a gather goes on past members with open dead letters.
    accepts_dead = models.BooleanField(db_default=False)
    # The task that undoes an effect, and its job once someone has asked for that.
    undo = models.TextField(null=True)  # noqa: DJ001
    undo_job = models.BigIntegerField(null=True)

    class Meta(Model.Meta):
        verbose_name = _("effect")
        verbose_name_plural = _("effects")
        constraints = [
            models.UniqueConstraint(
                name="deadletter_effect_once", fields=["owner", "task", "name_digest"]
            )
        ]
        indexes = [
            # Every row meets the condition. Only pruning states it, so no look-up by owner and task
            # can be planned with this index.
            models.Index(
                name="deadletter_effect_age_by_task",
                fields=["task", "state_changed_at"],
                condition=Q(starts__gte=0),
            ),
            models.Index(
                name="deadletter_effect_in_doubt", fields=["owner"], condition=Q(state="started")
            ),
            # Those in doubt are few, and leaving them out saves each start a write.
            models.Index(
                name="deadletter_effect_key",
                fields=["key"],
                condition=Q(state="done") | Q(state="not_performed"),
            ),
            models.Index(
                name="deadletter_effect_waiting", fields=["event"], condition=Q(state="waiting")
            ),
            # This index has every column that a preview reads.
            models.Index(
                name="deadletter_effect_dead",
                fields=["owner", "task", "name", "kind", "state", "starts", "id"],
                condition=Q(has_dead_job=True) | Q(state="started"),
            ),
        ]

    def __str__(self) -> str:
        # The name is left out, because it is only shown through the redactor.
        return f"{self._meta.verbose_name} {self.pk}"

    @property
    def has_begun(self) -> bool:
        """Whether it is done or in doubt. A gather counts once it has enqueued its members."""
        if self.kind == self.Kind.GATHER:
            return self.state != self.State.NOT_PERFORMED
        return self.state in (self.State.STARTED, self.State.DONE)


# `Effect.has_begun` as a condition.
HAS_BEGUN = Q(state__in=["started", "done"]) | Q(kind="gather", state__in=["waiting", "expired"])


class EffectTag(Model):
    """A tag or the key of a pruned job, by which a search finds the first of its effects."""

    # It has no constraint, so that the last release's workers can still prune effects.
    effect = models.ForeignKey(Effect, models.CASCADE, related_name="tags", db_constraint=False)
    name = models.TextField(_("tag"))

    def __str__(self) -> str:
        return self.name


class Event(Model):
    """Something that has happened, for the jobs that wait for it. Each name happens once."""

    digest = models.CharField(max_length=64)
    # JSON, encrypted if it has a secret. It is empty once it has been erased.
    value = models.TextField()
    sent_at = InstantField(_("sent"), db_default=Now())
    # When maintenance made sure that no job still waits for it.
    delivered_at = InstantField(null=True)

    class Meta(Model.Meta):
        constraints = [models.UniqueConstraint(name="deadletter_event_once", fields=["digest"])]
        indexes = [
            models.Index(name="deadletter_event_age", fields=["sent_at"]),
            models.Index(
                name="deadletter_event_new", fields=["id"], condition=Q(delivered_at__isnull=True)
            ),
        ]

    def __str__(self) -> str:
        return self.digest[:12]


class Member(Model):
    """A job that a gather waits for. The ids are in the order of enqueueing."""

    # They are plain ids, because a foreign key's check would lock the gather's row for each member.
    gather_id = models.BigIntegerField()
    job_id = models.BigIntegerField()

    class Meta(Model.Meta):
        constraints = [
            models.UniqueConstraint(name="deadletter_member_once", fields=["job_id", "gather_id"])
        ]
        indexes = [models.Index(name="deadletter_member_order", fields=["gather_id", "id"])]

    def __str__(self) -> str:
        return f"{self.job_id} in {self.gather_id}"
