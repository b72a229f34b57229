"""Replay dead letters: the preview, its dry run, and the second page that a bulk one needs."""

from datetime import datetime
from functools import cached_property
from typing import Any

import msgspec
from django import forms
from django.core import signing
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.utils import timezone
from django.utils.translation import gettext, ngettext_lazy
from django.utils.translation import gettext_lazy as _

from ...core.conf import config
from ...models import AuditEvent, Replay
from ...services import roles
from ...services.bulk import decisions
from ...services.exceptions import Refused, StalePlan
from ...services.plans import Plan, Receipt
from ...services.replay import dry_run, starting
from ...services.selection import Selection
from ...services.verdicts import Cause, Letters
from ...services.visibility import visible
from ...store.dead_letters import replays
from ..base import Unlogged
from .bulk import EXAMPLES, PlanAction, explain

_EFFECTS_SHOWN = 50
# What the second page carries over from the first.
_CARRIED = ("selection", "blocked", "reason", "force", "start", "at")


class ReplayAction(PlanAction):
    name = "replay"
    title = _("Preview the replay")
    template = "confirm_replay.html"
    permission = roles.REPLAY
    menu_label = _("Replay selected dead letters…")
    done = ngettext_lazy(
        "Replaying %(count)s dead letter.", "Replaying %(count)s dead letters.", "count"
    )

    @classmethod
    def is_allowed(cls, user: Any) -> bool:
        # Either opens the preview. The service knows which one a confirmation needs.
        return roles.may(user, roles.REPLAY) or roles.may(user, roles.BULK_REPLAY)

    def plan(self, letters: Letters) -> Plan:
        return starting.preview(letters, self.user)

    def review(self, chosen: Selection) -> Plan:
        starting.require(self.user, chosen)
        return starting.review(chosen)

    def act(self, chosen: Selection) -> Receipt:
        choices, terms = self._choices(), self._terms
        if terms and decisions.is_large(chosen):
            return starting.replay_in_batches(chosen, terms, **choices)
        return starting.replay(chosen, shown=terms.digest if terms else None, **choices)

    def confirm(self, chosen: Selection) -> HttpResponse:
        if "dry_run" in self.request.POST:
            starting.require(self.user, chosen)
            found = dry_run.sample(chosen, self.user)
            failures = list(found.failures.items())[:EXAMPLES]
            return self.render_plan(found.plan, dry_run=found, failures=failures)
        if "back" in self.request.POST:
            return self.render_plan(self.review(chosen))
        if self._terms is None and (page := self._ask_again(chosen)):
            return page
        try:
            return self._report(chosen, self.act(chosen))
        except StalePlan as error:
            if page := self._ask_again(chosen, str(error)):
                return page
            raise

    def render_plan(self, plan: Plan, **context: Any) -> HttpResponse:
        is_fixable = [verdict.cause for verdict in plan.verdicts] == [Cause.NOT_RETRYABLE]
        first = replays.letters([verdict.letter for verdict in plan.verdicts[:1]])
        if is_fixable and roles.covers(self.user, roles.EDIT, first):
            context["edit_url"] = self.url("deadletter_edit", plan.verdicts[0].letter)
        needed = roles.to_replay(plan.is_bulk)
        if not roles.may(self.user, needed):
            offered = replays.letters(plan.selection)
            people = roles.people_who(needed, lambda user: roles.covers(user, needed, offered))
            context |= {"forbidden": True, "people": people}
        context |= {
            "effect_shares": plan.effects[:_EFFECTS_SHOWN],
            "has_waits": any(share.waiting or share.expired for share in plan.effects),
            "more_shares": max(0, len(plan.effects) - _EFFECTS_SHOWN),
            "delay": round(config().BULK_REPLAY_DELAY) if plan.is_bulk else 0,
            "zone": timezone.get_current_timezone_name(),
        }
        return super().render_plan(plan, **context)

    def _report(self, chosen: Selection, receipt: Receipt) -> HttpResponse:
        left_out = Plan(receipt.left_out)
        if not receipt.done and left_out.needs_choice:
            problem = gettext("Nothing was replayed. Tick the box to replay in spite of that.")
            return self.render_plan(left_out, error=problem)
        if receipt.replay and receipt.replay.state == Replay.State.AWAITING_APPROVAL:
            self.tell(gettext("Nothing runs until a second person approves this replay."))
        elif receipt.done:
            self.tell(self.done % {"count": len(receipt.done)})
        return self.finish(chosen, receipt, self.url_after(receipt.event) if receipt.event else "")

    def url_after(self, event: AuditEvent) -> str:
        """Return the URL of a replay that waits, where it can be cancelled or approved, or ""."""
        made = visible(self.user, Replay.objects.filter(pk=event.details["replay"])).first()
        if made is None or not roles.may(self.user, "view_replay"):
            return ""
        waits = made.is_bulk or replays.waiting(made.pk).exists()
        return self.admin.url("replay_change", made.pk) if waits else ""

    def _ask_again(self, chosen: Selection, error: str = "") -> HttpResponse | None:
        """Show the second confirmation, if the service asks for one."""
        choices = self._choices()
        if (second := starting.second_confirmation(chosen, **choices)) is None:
            return None
        if not second.runs.verdicts:
            return self._report(chosen, Receipt([], second.left_out))
        terms = msgspec.to_builtins(starting.Terms.of(second.runs, chosen))
        context = {
            "title": gettext("Confirm the replay"),
            "error": error,
            "plan": second.runs,
            "left_out": explain(Plan(second.left_out), self.user),
            "carried": [(name, Unlogged(self.posted(name))) for name in _CARRIED],
            "confirmation": self._signer().sign_object(terms, compress=True),
            "reason": Unlogged(second.reason),
            "at": choices["at"],
            "delay": round(second.delay),
            "canary": config().REPLAY_CANARY,
        }
        return self.render("confirm_replay_again.html", **context)

    @cached_property
    def _terms(self) -> starting.Terms | None:
        """What the second page showed this user for these choices."""
        try:
            return starting.Terms(**self._signer().unsign_object(self.posted("confirmation")))
        except signing.BadSignature:
            return None

    def _signer(self) -> signing.Signer:
        choices = [self.posted(name) for name in _CARRIED if name != "reason"]
        return signing.Signer(salt=f"django_deadletter.confirmation.{[self.user.pk, *choices]!a}")

    def _choices(self) -> dict[str, Any]:
        reason, force = self.posted("reason"), bool(self.posted("force"))
        return {"user": self.user, "reason": reason, "force": force, **self._start()}

    def _start(self) -> dict[str, Any]:
        start, text = self.posted("start"), self.posted("at")
        if start != "at":
            if text:
                raise Refused(gettext("Choose “At” for that time, or clear it."))
            return {"now": start == "now", "at": None}
        try:
            at: datetime = forms.DateTimeField().clean(text)
        except ValidationError:
            raise Refused(gettext("Give a valid date and time to start at.")) from None
        return {"now": False, "at": at}
