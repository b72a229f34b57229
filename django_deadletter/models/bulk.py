"""The progress of a decision about more dead letters than one request should change."""

from django.db import models
from django.utils.translation import gettext

from ..core.figures import number
from .base import InstantField, Model


class BulkDecision(Model):
    """What the workers have yet to do for one audit entry, and what came of the rest."""

    # The entry says who decided what. It gets its subjects as each batch is done.
    event = models.OneToOneField(
        "AuditEvent", models.DO_NOTHING, primary_key=True, related_name="+", db_constraint=False
    )
    finished_at = InstantField(null=True)
    # The replay that it prepares or controls.
    replay_id = models.BigIntegerField(null=True)
    # How many dead letters were confirmed, how many have had their turn, and how many it changed.
    total = models.IntegerField()
    reached = models.IntegerField(db_default=0)
    done = models.IntegerField(db_default=0)
    # How many it changed, by task.
    tasks = models.JSONField(default=dict)
    # By a verdict's cause, how many were left out and the ids of the first few.
    left_out = models.JSONField(default=dict)
    # What was confirmed: a packed selection, and any choices. Both are emptied at the end.
    choices = models.JSONField(default=dict)
    selection = models.TextField()

    def __str__(self) -> str:
        return f"{self.reached}/{self.total}"

    @property
    def shortfall(self) -> str:
        """How much of it is done, or nothing if all is."""
        counts = {"done": number(self.done), "total": number(self.total)}
        if not self.finished_at:
            return gettext("%(done)s of %(total)s so far") % counts
        return gettext("%(done)s of %(total)s") % counts if self.done < self.total else ""
