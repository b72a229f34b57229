"""Close dead letters, as dismissed or as resolved by hand, and open them again."""

from typing import Any

from django.http import HttpResponse
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from ...models import DeadLetter
from ...services import casework, dismissing, roles
from ...services.plans import Plan, Receipt
from ...services.selection import Selection
from ...services.verdicts import Letters
from ...store.dead_letters import replays
from .bulk import PlanAction


class DismissAction(PlanAction):
    name = "dismiss"
    title = _("Preview the dismissal")
    template = "confirm_dismiss.html"
    permission = roles.DISMISS
    menu_label = _("Dismiss selected dead letters…")
    done = ngettext_lazy(
        "Dismissed %(count)s dead letter.", "Dismissed %(count)s dead letters.", "count"
    )

    def plan(self, letters: Letters) -> Plan:
        return dismissing.preview(letters, self.user)

    def review(self, chosen: Selection) -> Plan:
        return dismissing.review(chosen)

    def render_plan(self, plan: Plan, **context: Any) -> HttpResponse:
        return super().render_plan(plan, cautions=dismissing.consequences(plan), **context)

    def act(self, chosen: Selection) -> Receipt:
        return dismissing.dismiss(chosen, user=self.user, reason=self.posted("reason"), wait=False)


class ResolveAction(DismissAction):
    name = "resolve"
    title = _("Mark as resolved by hand")
    template = "confirm_resolve.html"
    menu_label = _("Mark selected dead letters as resolved…")
    done = ngettext_lazy(
        "Resolved %(count)s dead letter.", "Resolved %(count)s dead letters.", "count"
    )

    def act(self, chosen: Selection) -> Receipt:
        return dismissing.resolve(chosen, user=self.user, reason=self.posted("reason"), wait=False)


class ReopenAction(PlanAction):
    name = "reopen"
    title = _("Preview the reopening")
    template = "confirm_reopen.html"
    permission = roles.DISMISS
    menu_label = _("Reopen selected dead letters…")
    done = ngettext_lazy(
        "Reopened %(count)s dead letter.", "Reopened %(count)s dead letters.", "count"
    )

    @classmethod
    def is_offered(cls, user: Any, row: DeadLetter) -> bool:
        if row.state == DeadLetter.State.OPEN or not super().is_offered(user, row):
            return False
        return bool(casework.preview_reopening(replays.letters([row.pk])).ready)

    def plan(self, letters: Letters) -> Plan:
        return casework.preview_reopening(letters, self.user)

    def review(self, chosen: Selection) -> Plan:
        return casework.review_reopening(chosen)

    def act(self, chosen: Selection) -> Receipt:
        return casework.reopen(chosen, user=self.user, reason=self.posted("reason"), wait=False)
