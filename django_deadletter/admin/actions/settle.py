"""Say whether an effect in doubt happened."""

from collections import Counter
from functools import cached_property
from typing import Any

from django.core.signing import BadSignature
from django.http import HttpResponse
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from ...models import Effect, Job
from ...services import roles, selection
from ...services.exceptions import Refused
from ...services.selection import Selection
from ...services.settle import effects_in_doubt
from ...services.settle.effects_in_doubt import EffectPlan
from ...services.verdicts import Letters
from ..job_details import job_context
from .bulk import EXAMPLES, BulkAction

# A task may name an effect after each thing that it handles.
_NAMES_SHOWN = 20


class SettleAction(BulkAction):
    name = "settle"
    title = _("Settle an effect in doubt")
    template = "confirm_settle.html"
    permission = roles.SETTLE
    menu_label = _("Settle the effects of selected dead letters…")

    def preview(self, letters: Letters) -> HttpResponse:
        return self._render(effects_in_doubt.preview(letters, self.user))

    @cached_property
    def effect_name(self) -> str:
        example = int(self.posted("selection").partition(":")[0])
        return Effect.objects.values_list("name", flat=True).get(pk=example)

    @cached_property
    def chosen(self) -> Selection:
        signed = self.posted("selection").partition(":")[2]
        return selection.unsign(signed, f"{self.name}.{self.effect_name}")

    def post(self) -> HttpResponse:
        try:
            chosen, name = self.chosen, self.effect_name
        except (BadSignature, Effect.DoesNotExist, ValueError):
            return self.refuse_preview()
        try:
            receipt = effects_in_doubt.settle(
                chosen,
                name,
                happened={"yes": True, "no": False}.get(self.posted("happened")),
                result=self.posted("result"),
                user=self.user,
                reason=self.posted("reason"),
                wait=False,
            )
        except Refused as error:
            return self._render([effects_in_doubt.review(chosen, name)], str(error))

        if count := len(receipt.done):
            text = ngettext(
                "Settled the effect of %(count)s dead letter. Nothing runs until you replay it.",
                "Settled the effect of %(count)s dead letters. Nothing runs until you replay them.",
                count,
            )
            self.tell(text % {"count": count})
        return self.finish(chosen, receipt)

    def _render(self, found: list[EffectPlan], error: str = "") -> HttpResponse:
        shown = [self._shown(doubt) for doubt in found[:_NAMES_SHOWN]]
        jobs = {v.letter: v.job for doubt in found for v in doubt.plan.verdicts}
        context = {
            "error": error,
            "count": len(jobs),
            "doubts": shown,
            "offered": [doubt for doubt in shown if doubt["selection"]],
            "more_names": len(found) - len(shown),
            "takes_result": any(len(doubt.plan.ready) == 1 for doubt in found),
        }
        if len(jobs) == 1:
            (job,) = jobs.values()
            context |= job_context(self.request, Job.objects.get(pk=job))
        return self.render(self.template, **context)

    def _shown(self, doubt: EffectPlan) -> dict[str, Any]:
        plan, signed = doubt.plan, ""
        if plan.ready:
            # An effect's id stands for the name, which a browser might not send back as it is.
            action = f"{self.name}.{doubt.name}"
            signed = f"{plan.ready[0].effects[0].id}:{selection.sign(plan.selection, action)}"
        examples = plan.ready[:EXAMPLES] + plan.blocked[:EXAMPLES]
        return {
            "label": doubt.name,
            "plan": plan,
            "selection": signed,
            "tasks": Counter(verdict.task for verdict in plan.ready).most_common(),
            "examples": list(effects_in_doubt.evidence(examples)),
            "more": len(plan.verdicts) - len(examples),
        }
