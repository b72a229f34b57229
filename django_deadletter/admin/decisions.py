"""What people can decide about dead letters, each tied to its service."""

from typing import Any

from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from ..services import dismissing, roles
from ..services.plans import Plan, Receipt
from ..services.selection import Selection
from ..services.verdicts import Letters
from .confirming import PlannedDecision
from .replaying import Replaying
from .settling import Settling


class Dismissal(PlannedDecision):
    name = "dismiss"
    title = _("Preview the dismissal")
    done = ngettext_lazy(
        "Dismissed %(count)s dead letter.", "Dismissed %(count)s dead letters.", "count"
    )
    permissions = (roles.DISMISS,)

    def plan(self, letters: Letters) -> Plan:
        return dismissing.preview(letters, self.user)

    def review(self, chosen: Selection) -> Plan:
        return dismissing.review(chosen)

    def decide(self, chosen: Selection, user: Any, reason: str) -> Receipt:
        return dismissing.dismiss(chosen, user=user, reason=reason)


DECISIONS = (Replaying, Dismissal, Settling)
