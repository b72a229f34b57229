"""The record of what jobs have done to the outside world."""

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now
from django.utils.translation import gettext_lazy as _

from .base import InstantField, Model


class Effect(Model):
    """One named action on the outside world. Like a `Key`, it outlives its job."""

    class State(models.TextChoices):
        STARTED = "started", _("In doubt")
        DONE = "done", _("Done")
        NOT_PERFORMED = "not_performed", _("Not performed")

    # Whose it is: an idempotency key's digest, or "job:" and the id of a job that has no key.
    owner = models.CharField(max_length=64)
    task = models.TextField(_("task"))
    # The key and the name as people may see them. The digest of the exact name identifies the
    # effect.
    idempotency_key = models.TextField(_("idempotency key"), db_default="")
    name = models.TextField(_("name"))
    name_digest = models.CharField(max_length=64)
    state = models.CharField(_("state"), max_length=16, choices=State)
    # Handed to the provider, as its idempotency key.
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

    class Meta(Model.Meta):
        verbose_name = _("effect")
        verbose_name_plural = _("effects")
        constraints = [
            models.UniqueConstraint(
                name="deadletter_effect_once", fields=["owner", "task", "name_digest"]
            )
        ]
        indexes = [
            models.Index(name="deadletter_effect_age", fields=["state_changed_at"]),
            models.Index(
                name="deadletter_effect_in_doubt", fields=["owner"], condition=Q(state="started")
            ),
            # Those in doubt are few, and leaving them out saves each start a write.
            models.Index(
                name="deadletter_effect_key",
                fields=["key"],
                condition=Q(state="done") | Q(state="not_performed"),
            ),
            # This index has every column that a preview reads.
            models.Index(
                name="deadletter_effect_dead",
                fields=["owner", "task", "name", "state", "starts", "id"],
                condition=Q(has_dead_job=True) | Q(state="started"),
            ),
        ]

    def __str__(self) -> str:
        # The name is left out, because it is only shown through the redactor.
        return f"{self._meta.verbose_name} {self.pk}"


class EffectTag(Model):
    """A tag or the key of a pruned job, by which a search finds the first of its effects."""

    # It has no constraint, so that the last release's workers can still prune effects.
    effect = models.ForeignKey(Effect, models.CASCADE, related_name="tags", db_constraint=False)
    name = models.TextField(_("tag"))

    def __str__(self) -> str:
        return self.name
