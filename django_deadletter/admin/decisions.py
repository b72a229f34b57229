"""What people can decide about dead letters, each tied to its service."""

from typing import Any

from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from ..conf import config
from ..replay import roles, service
from ..replay.plans import Plan
from ..replay.selection import Selection
from ..replay.service import Receipt
from ..replay.verdicts import Letters
from .confirming import PlannedDecision
from .settling import Settling

_EFFECTS_SHOWN = 50


class Replaying(PlannedDecision):
    name = "replay"
    title = _("Preview the replay")
    permissions = (roles.REPLAY, roles.BULK_REPLAY)

    def plan(self, letters: Letters) -> Plan:
        return service.preview_replay(letters)

    def review(self, chosen: Selection) -> Plan:
        return service.review_replay(chosen)

    def decide(self, chosen: Selection, user: Any, reason: str) -> Receipt:
        posted = self.request.POST
        force, now = bool(posted.get("force")), posted.get("start") == "now"
        return service.replay(chosen, user=user, reason=reason, force=force, now=now)

    def success(self, receipt: Receipt) -> str:
        count = len(receipt.done)
        text = ngettext(
            "Replaying %(count)s dead letter.", "Replaying %(count)s dead letters.", count
        )
        return text % {"count": count}

    def context(self, plan: Plan) -> dict[str, Any]:
        return {
            "effect_shares": plan.effects[:_EFFECTS_SHOWN],
            "more_shares": max(0, len(plan.effects) - _EFFECTS_SHOWN),
            "forbidden": not roles.may(self.request.user, roles.to_replay(plan.is_bulk)),
            "delay": round(config().BULK_REPLAY_DELAY) if plan.is_bulk else 0,
        }


class Dismissal(PlannedDecision):
    name = "dismiss"
    title = _("Preview the dismissal")
    permissions = (roles.DISMISS,)

    def plan(self, letters: Letters) -> Plan:
        return service.preview_dismissal(letters)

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
