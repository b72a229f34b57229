"""What people can decide about dead letters, each tied to its service."""

from typing import Any

from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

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
    permissions = (roles.DISMISS,)

    def plan(self, letters: Letters) -> Plan:
        return service.preview_dismissal(letters, self.user)

    def review(self, chosen: Selection) -> Plan:
        return service.review_dismissal(chosen)

    def decide(self, chosen: Selection, user: Any, reason: str) -> Receipt:
        return service.dismiss(chosen, user=user, reason=reason)

    def success(self, receipt: Receipt) -> str:
        count = len(receipt.done)
        text = ngettext(
            "Dismissed %(count)s dead letter.", "Dismissed %(count)s dead letters.", count
        )
        return text % {"count": count}


DECISIONS = (Replaying, Dismissal, Settling)
