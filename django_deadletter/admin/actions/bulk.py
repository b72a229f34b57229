"""Actions on any number of dead letters: a preview first, and then its confirmation."""

from collections.abc import Sequence
from typing import Any, ClassVar

from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.signing import BadSignature
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext, ngettext

from ...models import DeadLetter, Job
from ...monitoring.inspection import next_steps
from ...services import roles, selection
from ...services.exceptions import Refused
from ...services.plans import Plan, Receipt
from ...services.selection import Selection
from ...services.verdicts import Letters
from ...services.visibility import hide_entries
from ...store.dead_letters import replays
from .. import lists
from ..base import ReadOnlyAdmin
from ..job_details import shown_effects, shown_values
from .base import ConsoleAction

# How many dead letters a preview shows for each verdict.
EXAMPLES = 10
# A long list of the ready ones would only push the form out of sight.
_READY_EXAMPLES = 3


class BulkAction(ConsoleAction):
    """An action on one dead letter, on those ticked in the list, or on all that match a filter."""

    routes = ("{name}/", "<object_id>/{name}/")
    # Its entry in the "Action" menu above the list.
    menu_label: ClassVar[Any]

    def preview(self, letters: Letters) -> HttpResponse:
        """Show what would happen, with a signed selection for `post` to confirm."""
        raise NotImplementedError

    @classmethod
    def as_admin_action(cls) -> Any:
        @admin.action(description=cls.menu_label)
        def action(page: ReadOnlyAdmin, request: HttpRequest, letters: Letters) -> HttpResponse:
            return cls(page, request).preview(letters)

        action.__name__ = cls.name
        return action

    @classmethod
    def is_offered(cls, user: Any, row: DeadLetter) -> bool:
        return roles.covers(user, cls.permission, replays.letters([row.pk]))

    def get(self, error: str = "") -> HttpResponse:
        if self.object_id:
            letter = self.admin.find(self.request, self.object_id)
            return self.preview(replays.letters([letter.pk]))
        try:
            return self.preview(lists.matches(self.admin, self.request))
        except IncorrectLookupParameters:
            return self.leave(gettext("That filter is not valid."), messages.ERROR)

    def render(self, template: str, **context: Any) -> HttpResponse:
        shared = {
            "action_url": self.admin.url(f"deadletter_{self.name}"),
            "back_url": f"{self.back_url}?{self.request.GET.urlencode()}".removesuffix("?"),
        }
        return super().render(template, **shared | context)

    def finish(self, chosen: Selection, receipt: Receipt, url: str = "") -> HttpResponse:
        """Say what was left out, and redirect to `url` or back to where the person came from."""
        for warning in explain(Plan(receipt.left_out), self.user):
            self.tell(warning, messages.WARNING)
        if gone := len(chosen) - len(receipt.done) - len(receipt.left_out):
            text = ngettext(
                "%(count)s dead letter no longer exists.",
                "%(count)s dead letters no longer exist.",
                gone,
            )
            self.tell(text % {"count": gone}, messages.WARNING)
        if len(chosen) == 1 and not gone:
            url = url or self.admin.url("deadletter_change", *chosen)
        return HttpResponseRedirect(url or self.back_url)

    def refuse_preview(self) -> HttpResponse:
        problem = gettext("That preview is not valid, so nothing was done.")
        return self.leave(problem, messages.ERROR)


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
            chosen = selection.unsign(self.posted("selection"), self.name)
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
            back = self.admin.url("deadletter_change", letter.pk)
            job = Job.objects.get(pk=letter.job_id)
            context |= {
                "back_url": back,
                "parents": [(self.admin.title_of(letter), back)],
                "values": shown_values(job),
                **shown_effects(job),
                "later_jobs": next_steps.later_jobs(plan.verdicts[0]),
            }
        signed = selection.sign(plan.selection, self.name)
        return self.render(self.template, plan=plan, selection=signed, **context)


def menu(actions: Sequence[type[ConsoleAction]]) -> list[Any]:
    """Return the bulk actions among these, as `ModelAdmin.actions` takes them."""
    return [action.as_admin_action() for action in actions if issubclass(action, BulkAction)]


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
