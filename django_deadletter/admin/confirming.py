"""The preview and the confirmation that a replay and a dismissal share."""

from typing import Any, ClassVar

from django.contrib import messages
from django.core.signing import BadSignature
from django.http import HttpResponse
from django.utils.translation import gettext

from ..models import DeadLetter, Job
from ..monitoring import next_steps
from ..services import selection
from ..services.exceptions import Refused
from ..services.plans import Plan, Receipt
from ..services.selection import Selection
from ..services.verdicts import Letters
from ..services.visibility import hide_entries
from .deciding import EXAMPLES, Decision
from .jobs import shown_effects, shown_values

_FEW = 3


class PlannedDecision(Decision):
    """One whose preview is a `Plan`."""

    done: ClassVar[Any]

    def plan(self, letters: Letters) -> Plan:
        raise NotImplementedError

    def review(self, chosen: Selection) -> Plan:
        raise NotImplementedError

    def decide(self, chosen: Selection, user: Any, reason: str) -> Receipt:
        raise NotImplementedError

    def success(self, receipt: Receipt) -> str:
        return str(self.done % {"count": len(receipt.done)})

    def context(self, plan: Plan) -> dict[str, Any]:
        return {}

    def preview(self, letters: Letters) -> HttpResponse:
        return self._render(self.plan(letters))

    def _render(self, plan: Plan, error: str = "", **extra: Any) -> HttpResponse:
        hide_entries(self.user, plan.verdicts)
        groups = [group for group in (plan.ready, *plan.by_cause.values()) if group]
        # A long list of those that are fine would only push the form out of sight.
        examples = [
            g[: _FEW if g is plan.ready and len(g) > EXAMPLES else EXAMPLES] for g in groups
        ]
        letters = DeadLetter.objects.in_bulk([v.letter for shown in examples for v in shown])
        context = {
            **self.form_context(error),
            **extra,
            "plan": plan,
            "selection": selection.sign(plan.selection, self.name),
            "groups": [
                {
                    "cause": group[0].cause,
                    "kind": group[0].kind,
                    "count": len(group),
                    "examples": [(v, letters.get(v.letter)) for v in shown],
                    "more": len(group) - len(shown),
                }
                for group, shown in zip(groups, examples, strict=True)
            ],
        }
        parents = []
        if len(plan.verdicts) == len(letters) == 1:
            (letter,) = letters.values()
            back = self.admin.url("deadletter_change", letter.pk)
            parents.append((self.admin.title_of(letter), back))
            job = Job.objects.get(pk=letter.job_id)
            context |= {"back_url": back, "values": shown_values(job), **shown_effects(job)}
            context["later_jobs"] = next_steps.later_jobs(plan.verdicts[0])
        template = f"confirm_{self.name}.html"
        return self.admin.page(
            self.request, template, self.title, context | self.context(plan), parents
        )

    def confirm(self) -> HttpResponse:
        try:
            chosen = selection.unsign(self.request.POST.get("selection", ""), self.name)
        except BadSignature:
            return self.refuse_preview()
        try:
            return self.answer(chosen)
        except Refused as error:
            return self._render(self.review(chosen), str(error))

    def answer(self, chosen: Selection) -> HttpResponse:
        reason = self.request.POST.get("reason", "")
        return self.conclude(chosen, self.decide(chosen, self.user, reason))

    def conclude(self, chosen: Selection, receipt: Receipt) -> HttpResponse:
        left_out = Plan(receipt.left_out)
        if not receipt.done and left_out.needs_choice:
            problem = gettext("Nothing was replayed. Tick the box to replay in spite of that.")
            return self._render(left_out, problem)

        if receipt.done:
            self.admin.message_user(self.request, self.success(receipt), messages.SUCCESS)
        return self.leave(chosen, receipt, self.onward(receipt))

    def onward(self, receipt: Receipt) -> str:
        return ""
