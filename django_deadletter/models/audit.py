from django.db import models
from django.db.models.functions import Now
from django.utils.translation import gettext_lazy as _

from .base import InstantField, Model


class AuditEvent(Model):
    """Who did what, and why. It has no foreign keys, because it outlives users and jobs."""

    at = InstantField(_("time"), db_default=Now())
    actor = models.TextField(_("who"))
    action = models.CharField(_("action"), max_length=32)
    reason = models.TextField(_("reason"))

    class Meta(Model.Meta):
        verbose_name = _("audit event")
        verbose_name_plural = _("audit log")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return f"{self.action} by {self.actor}"
