"""The page on which a person says whether an effect in doubt happened."""

from collections import Counter
from typing import Any

from django.contrib import messages
from django.core.signing import BadSignature
from django.http import HttpResponse
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from ..models import Effect, Job
from ..services import roles, selection
from ..services.exceptions import BadReason
from ..services.settle import effects_in_doubt
from ..services.settle.effects_in_doubt import EffectPlan
from ..services.verdicts import Letters
from .deciding import EXAMPLES, Decision
from .jobs import job_context

# A task may name an effect after each thing that it handles.
_NAMES_SHOWN = 20


class Settling(Decision):
    name = "settle"
    title = _("Settle an effect in doubt")
    permissions = (roles.SETTLE,)

    def preview(self, letters: Letters) -> HttpResponse:
        return self._render(effects_in_doubt.preview(letters, self.user))

    def confirm(self) -> HttpResponse:
        posted = self.request.POST
        example, _colon, signed = posted.get("selection", "").partition(":")
        try:
            name = Effect.objects.values_list("name", flat=True).get(pk=int(example))
            chosen = selection.unsign(signed, f"{self.name}.{name}")
        except (BadSignature, Effect.DoesNotExist, ValueError):
            return self.refuse_preview()
        try:
            receipt = effects_in_doubt.settle(
                chosen,
                name,
                happened={"yes": True, "no": False}.get(posted.get("happened", "")),
                result=posted.get("result", ""),
                user=self.request.user,
                reason=posted.get("reason", ""),
            )
        except (BadReason, effects_in_doubt.BadAnswer) as error:
            return self._render([effects_in_doubt.review(chosen, name)], str(error))

        if count := len(receipt.done):
            text = ngettext(
                "Settled the effect of %(count)s dead letter. Nothing runs until you replay it.",
                "Settled the effect of %(count)s dead letters. Nothing runs until you replay them.",
                count,
            )
            self.admin.message_user(self.request, text % {"count": count}, messages.SUCCESS)
        return self.leave(chosen, receipt)

    def _render(self, found: list[EffectPlan], error: str = "") -> HttpResponse:
        shown = [self._shown(doubt) for doubt in found[:_NAMES_SHOWN]]
        jobs = {v.letter: v.job for doubt in found for v in doubt.plan.verdicts}
        context = {
            **self.form_context(error),
            "count": len(jobs),
            "doubts": shown,
            "offered": [doubt for doubt in shown if doubt["selection"]],
            "more_names": len(found) - len(shown),
            "takes_result": any(len(doubt.plan.ready) == 1 for doubt in found),
        }
        if len(jobs) == 1:
            ((letter, job),) = jobs.items()
            context |= job_context(self.request, Job.objects.get(pk=job))
            context["back_url"] = self.admin.url("deadletter_change", letter)
        return self.admin.page(self.request, "confirm_settle.html", str(self.title), context)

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
