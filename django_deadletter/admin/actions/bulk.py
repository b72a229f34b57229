"""Actions on any number of dead letters: a preview first, and then its confirmation."""

from typing import Any, ClassVar
from urllib.parse import urlencode

from django.contrib import messages
from django.core.signing import BadSignature
from django.http import HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext_lazy, ngettext

from ...models import AuditEvent, DeadLetter, Job
from ...monitoring.inspection import next_steps
from ...services import roles, selection
from ...services.exceptions import Refused
from ...services.plans import Plan, Receipt
from ...services.selection import Selection
from ...services.verdicts import Cause, Letters
from ...services.visibility import hide_entries, visible
from ...store.dead_letters import replays
from ..base import KEPT_LETTERS
from ..job_details import shown_effects, shown_values
from .base import ConsoleAction
from .scope import ScopedAction

# How many dead letters a preview shows for each verdict.
EXAMPLES = 10
# A long list of the ready ones would only push the form out of sight.
_READY_EXAMPLES = 3
LEFT_TO_WORKERS = gettext_lazy("Confirmed. There are many, so the workers carry it out.")


class BulkAction(ScopedAction):
    """An action on one dead letter, on those ticked in the list, or on all that match a filter."""

    @classmethod
    def is_offered(cls, user: Any, row: DeadLetter) -> bool:
        return roles.covers(user, cls.permission, replays.letters([row.pk]))

    def check_permission(self) -> None:
        if self.object_id and not self.is_allowed(self.user):
            # The refusal then names only people whom ACCESS allows this dead letter.
            letter = self.admin.find(self.request, self.object_id)
            roles.require(self.user, self.permission, [letter.pk])
        super().check_permission()

    def repeated(self, event: AuditEvent) -> HttpResponse:
        if count := len(self.chosen) - event.count:
            text = ngettext(
                "%(count)s of the dead letters was left out.",
                "%(count)s of the dead letters were left out.",
                count,
            )
            self.tell(text % {"count": count}, messages.WARNING)
        return self.go_on(self.url_after(event))

    def url_after(self, event: AuditEvent) -> str:
        """Return the page on which the result can be followed, or "" to go back."""
        return progress_url(self, event)

    def go_on(self, url: str = "") -> HttpResponse:
        """Redirect to `url`, which then links to the list, or else back to where the person was."""
        if url and (filters := self.list_url.partition("?")[2]):
            url += f"?{urlencode({KEPT_LETTERS: filters})}"
        return HttpResponseRedirect(url or self.back_url)

    def finish(self, chosen: Selection, receipt: Receipt, url: str = "") -> HttpResponse:
        """Say what was left out, and redirect to `url` or back to where the person came from."""
        if receipt.event and receipt.goes_on:
            self.tell(LEFT_TO_WORKERS)
            return self.go_on(url or self.url_after(receipt.event))
        for warning in explain(Plan(receipt.left_out), self.user):
            self.tell(warning, messages.WARNING)
        if gone := len(chosen) - len(receipt.done) - len(receipt.left_out):
            text = ngettext(
                "%(count)s dead letter no longer exists.",
                "%(count)s dead letters no longer exist.",
                gone,
            )
            self.tell(text % {"count": gone}, messages.WARNING)
            if self.object_id:
                return HttpResponseRedirect(self.list_url)
        return self.go_on(url)


class PlanAction(BulkAction):
    """A bulk action whose preview is one `Plan`. Its template extends `confirm.html`."""

    # The message after a success, with a `%(count)s`.
    done: ClassVar[Any]

    def plan(self, letters: Letters) -> Plan:
        """Call the service's preview."""
        raise NotImplementedError

    def review(self, chosen: Selection) -> Plan:
        """Ask the service what has become of an earlier preview."""
        raise NotImplementedError

    def act(self, chosen: Selection) -> Receipt:
        """Call the service that makes the change."""
        raise NotImplementedError

    def preview(self, letters: Letters) -> HttpResponse:
        return self.render_plan(self.plan(letters))

    def post(self) -> HttpResponse:
        try:
            chosen = self.chosen
        except BadSignature:
            return self.refuse_preview()
        try:
            return self.confirm(chosen)
        except Refused as error:
            return self.render_plan(self.review(chosen), error=str(error))

    def confirm(self, chosen: Selection) -> HttpResponse:
        receipt = self.act(chosen)
        if receipt.done:
            self.tell(self.done % {"count": len(receipt.done)})
        return self.finish(chosen, receipt)

    def render_plan(self, plan: Plan, **context: Any) -> HttpResponse:
        plan = self._with_blocked(plan)
        hide_entries(self.user, plan.verdicts)
        groups = [group for group in (plan.ready, *plan.by_cause.values()) if group]
        examples = [group[:EXAMPLES] for group in groups]
        if len(plan.ready) > EXAMPLES:
            examples[0] = plan.ready[:_READY_EXAMPLES]
        letters = DeadLetter.objects.in_bulk([v.letter for shown in examples for v in shown])
        context["groups"] = [
            {
                "cause": group[0].cause,
                "kind": group[0].kind,
                "count": len(group),
                "examples": [(v, letters.get(v.letter)) for v in shown],
                "more": len(group) - len(shown),
            }
            for group, shown in zip(groups, examples, strict=True)
        ]
        if len(plan.verdicts) == len(letters) == 1:
            (letter,) = letters.values()
            page = self.url("deadletter_change", letter.pk)
            job = Job.objects.get(pk=letter.job_id)
            context |= {
                "parents": [(self.admin.title_of(letter), page)],
                "values": shown_values(job),
                **shown_effects(job),
                "later_jobs": next_steps.later_jobs(plan.verdicts[0]),
            }
        signed = selection.sign(plan.selection, self.name)
        if plan.blocked:
            blocked = {verdict.letter: verdict.revision for verdict in plan.blocked}
            context["blocked"] = selection.sign(blocked, "blocked")
        return self.render(self.template, plan=plan, selection=signed, **context)

    def _with_blocked(self, plan: Plan) -> Plan:
        """
        Add the dead letters that an earlier page of this preview showed as blocked.

        They stay blocked even if they have become ready, so that a selection never grows.
        """
        try:
            blocked = selection.unsign(self.posted("blocked"), "blocked")
        except BadSignature:
            return plan
        # All are checked together, because one of them may be what blocks another.
        shown = replays.letters([*blocked, *(verdict.letter for verdict in plan.verdicts)])
        again = self.plan(visible(self.user, shown)).verdicts
        kept = [verdict for verdict in again if verdict.letter in blocked]
        for verdict in kept:
            if not verdict.is_blocked:
                verdict.cause, verdict.other_job = Cause.CHANGED, None
        return Plan(plan.verdicts + kept)


def progress_url(action: ConsoleAction, event: AuditEvent) -> str:
    """Return the page that follows the workers through a decision, or "". The list does so too."""
    may_follow = event.bulk and roles.may(action.user, "view_auditevent")
    return action.admin.url("auditevent_change", event.pk) if may_follow else ""


def explain(left_out: Plan, user: Any) -> list[str]:
    """Return a warning for each cause for which dead letters were left out."""
    hide_entries(user, left_out.verdicts)
    warnings = []
    for cause, group in left_out.by_cause.items():
        text = ngettext(
            "%(count)s dead letter was left out. %(cause)s.",
            "%(count)s dead letters were left out. For each: %(cause)s.",
            len(group),
        ) % {"count": len(group), "cause": cause.label}
        distinct = list({(verdict.event, verdict.other_job): verdict for verdict in group}.values())
        details = (f"{verdict.detail}." for verdict in distinct[:EXAMPLES] if verdict.detail)
        warnings.append(" ".join([text, *details]))
    return warnings
