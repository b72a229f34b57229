"""What people can decide about dead letters, each tied to its service."""

from typing import Any

from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from ..replay import roles, service
from ..replay.plans import Plan
from ..replay.selection import Selection
from ..replay.service import Receipt
from ..replay.verdicts import Letters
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
        return service.preview_dismissal(letters, self.user)

    def review(self, chosen: Selection) -> Plan:
        return service.review_dismissal(chosen)

    def decide(self, chosen: Selection, user: Any, reason: str) -> Receipt:
        return service.dismiss(chosen, user=user, reason=reason)


DECISIONS = (Replaying, Dismissal, Settling)
