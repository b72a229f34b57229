"""The preview of a replay, its dry run, and the second confirmation that a bulk replay needs."""

from datetime import datetime
from typing import Any

from django import forms
from django.core import signing
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.utils import timezone
from django.utils.translation import gettext, ngettext_lazy
from django.utils.translation import gettext_lazy as _

from ..core.conf import config
from ..models import Replay
from ..services import auditing, roles
from ..services.exceptions import Refused, StalePlan
from ..services.plans import Plan, Receipt
from ..services.replay import dry_run, starting
from ..services.selection import Selection
from ..services.verdicts import Cause, Letters
from ..services.visibility import visible
from .base import Unlogged
from .confirming import PlannedDecision
from .deciding import EXAMPLES, explain

_EFFECTS_SHOWN = 50
# What the second page carries over from the first.
_CARRIED = ("selection", "reason", "force", "start", "at")


class Replaying(PlannedDecision):
    name = "replay"
    title = _("Preview the replay")
    done = ngettext_lazy(
        "Replaying %(count)s dead letter.", "Replaying %(count)s dead letters.", "count"
    )
    permissions = (roles.REPLAY, roles.BULK_REPLAY)

    def plan(self, letters: Letters) -> Plan:
        return starting.preview(letters, self.user)

    def review(self, chosen: Selection) -> Plan:
        return starting.review(chosen)

    def answer(self, chosen: Selection) -> HttpResponse:
        posted = self.request.POST
        roles.require(self.user, roles.to_replay(len(chosen) > 1), chosen)
        if "dry_run" in posted:
            found = dry_run.sample(chosen, self.user)
            failures = list(found.failures.items())[:EXAMPLES]
            return self._render(found.plan, rehearsal=found, failures=failures)
        if "back" in posted:
            return self._render(self.review(chosen))
        if len(chosen) > 1 and self._agreed_to() is None:
            return self._ask_again(chosen)
        try:
            return super().answer(chosen)
        except StalePlan as error:
            return self._ask_again(chosen, str(error))

    def decide(self, chosen: Selection, user: Any, reason: str) -> Receipt:
        force, shown = bool(self.request.POST.get("force")), self._agreed_to()
        return starting.replay(
            chosen, user=user, reason=reason, force=force, shown=shown, **self._start()
        )

    def success(self, receipt: Receipt) -> str:
        if receipt.replay and receipt.replay.state == Replay.State.AWAITING_APPROVAL:
            return gettext("Nothing runs until a second person approves this replay.")
        return super().success(receipt)

    def onward(self, receipt: Receipt) -> str:
        """A replay that waits can be cancelled or approved, and its page is where."""
        if not roles.may(self.user, "view_replay"):
            return ""
        if made := receipt.replay:
            waits = made.is_bulk or receipt.delay or made.state != Replay.State.RUNNING
            return self.admin.url("replay_change", made.pk) if waits else ""
        # After a double click, the browser shows only the answer to the second.
        ids = {v.event.details.get("replay") for v in receipt.left_out if v.event}
        rivals = Replay.objects.filter(pk__in=ids, is_bulk=True, finished_at=None)
        rival = visible(self.user, rivals).last()
        return self.admin.url("replay_change", rival.pk) if rival else ""

    def context(self, plan: Plan) -> dict[str, Any]:
        is_fixable = [verdict.cause for verdict in plan.verdicts] == [Cause.NOT_RETRYABLE]
        return {
            "fixable": is_fixable and roles.may(self.user, roles.EDIT) and plan.verdicts[0].letter,
            "effect_shares": plan.effects[:_EFFECTS_SHOWN],
            "more_shares": max(0, len(plan.effects) - _EFFECTS_SHOWN),
            "forbidden": not roles.may(self.user, roles.to_replay(plan.is_bulk)),
            "delay": round(config().BULK_REPLAY_DELAY) if plan.is_bulk else 0,
            "zone": timezone.get_current_timezone_name(),
        }

    def _ask_again(self, chosen: Selection, error: str = "") -> HttpResponse:
        posted, start = self.request.POST, self._start()
        reason = auditing.checked_reason(posted.get("reason", ""), chosen)
        delay = starting.checked_delay(bulk=True, **start)
        plan, force = self.review(chosen), bool(posted.get("force"))
        if not (runs := plan.chosen(force)).verdicts:
            return self.conclude(chosen, Receipt([], plan.left_out(force)))
        context = {
            **self.form_context(error),
            "plan": runs,
            "left_out": explain(Plan(plan.left_out(force)), self.user),
            "carried": [(name, Unlogged(posted.get(name, ""))) for name in _CARRIED],
            "confirmation": self._signer().sign(runs.digest),
            "reason": Unlogged(reason),
            "at": start["at"],
            "delay": round(delay),
            "canary": config().REPLAY_CANARY,
        }
        title = gettext("Confirm the replay")
        return self.admin.page(self.request, "confirm_replay_again.html", title, context)

    def _agreed_to(self) -> str | None:
        """The digest of the plan that the second page showed, to this user, with these choices."""
        try:
            return self._signer().unsign(self.request.POST.get("confirmation", ""))
        except signing.BadSignature:
            return None

    def _signer(self) -> signing.Signer:
        choices = [self.request.POST.get(name, "") for name in _CARRIED if name != "reason"]
        return signing.Signer(salt=f"django_deadletter.confirmation.{[self.user.pk, *choices]!a}")

    def _start(self) -> dict[str, Any]:
        start, text = self.request.POST.get("start"), self.request.POST.get("at", "")
        if start != "at":
            if text:
                raise Refused(gettext("Choose “At” for that time, or clear it."))
            return {"now": start == "now", "at": None}
        try:
            at: datetime = forms.DateTimeField().clean(text)
        except ValidationError:
            raise Refused(gettext("Give a valid date and time to start at.")) from None
        return {"now": False, "at": at}
