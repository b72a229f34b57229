"""Correct an effect, or say whether it was renamed."""

from django.contrib import messages
from django.core.signing import BadSignature
from django.http import HttpResponse
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ...models import Job
from ...services import roles, selection
from ...services.exceptions import Refused
from ...services.plans import Plan
from ...services.settle import corrections, renames
from ...store.dead_letters import replays
from ..job_details import shown_effects
from .base import LetterAction
from .bulk import LEFT_TO_WORKERS, explain, progress_url

_OFFERED = 50


class CorrectAction(LetterAction):
    name = "correct"
    title = _("Correct an effect")
    template = "casework/correct.html"
    permission = roles.SETTLE

    def version(self) -> None:
        return None  # The service compares the revision.

    def get(self, error: str = "") -> HttpResponse:
        # Those that lack a result come first, because one of them may have stopped the job.
        offered = corrections.correctable(self.letter).order_by("state", "result", "pk")[:_OFFERED]
        job = Job.objects.get(pk=self.letter.job_id)
        return self.render(self.template, error=error, offered=offered, **shown_effects(job))

    def post(self) -> HttpResponse:
        names = {
            str(pk): name
            for pk, name in corrections.correctable(self.letter).values_list("pk", "name")
        }
        corrections.correct(
            self.letter,
            names.get(self.posted("effect"), ""),
            happened={"yes": True, "no": False}.get(self.posted("happened")),
            result=self.posted("result"),
            user=self.user,
            reason=self.posted("reason"),
            revision=int(seen) if (seen := self.posted("revision")).isdecimal() else -1,
        )
        return self.leave(gettext("The effect was corrected. Nothing runs until you replay it."))


class RenamedAction(LetterAction):
    name = "renamed"
    title = _("Was the effect renamed?")
    template = "casework/renamed.html"
    permission = roles.SETTLE

    def get(self, error: str = "") -> HttpResponse:
        if (question := self._question()) is None:
            return self._nothing_to_answer()
        # The answer may be for this dead letter alone, or for its whole failure group.
        plans = [
            q.plan for q in (question, *renames.same_in_group(question, self.letter, self.user))
        ]
        scopes = {
            len(plan.offered): selection.sign(plan.selection, self._salt(question))
            for plan in plans
        }
        job = Job.objects.get(pk=self.letter.job_id)
        return self.render(
            self.template, error=error, question=question, scopes=scopes, **shown_effects(job)
        )

    def post(self) -> HttpResponse:
        if (question := self._question()) is None:
            return self._nothing_to_answer()
        try:
            chosen = selection.unsign(self.posted("selection"), self._salt(question))
        except BadSignature:
            raise Refused(gettext("That preview is not valid, so nothing was done.")) from None
        # Answers are positions, because a browser might not send a name back as it is.
        answers = {"new": None, **{str(n): name for n, name in enumerate(question.gone)}}
        if self.posted("answer") not in answers:
            raise Refused(gettext("Say which it is."))
        same_as, reason = answers[self.posted("answer")], self.posted("reason")
        receipt = renames.answer(
            chosen, question.new, same_as=same_as, user=self.user, reason=reason, wait=False
        )
        if receipt.event and receipt.goes_on:
            return self.leave(LEFT_TO_WORKERS, url=progress_url(self, receipt.event))
        for warning in explain(Plan(receipt.left_out), self.user):
            self.tell(warning, messages.WARNING)
        text = ngettext(
            "Answered for %(count)s dead letter. Nothing runs until you replay it.",
            "Answered for %(count)s dead letters. Nothing runs until you replay them.",
            len(receipt.done),
        )
        return self.leave(text % {"count": len(receipt.done)})

    def _question(self) -> renames.Question | None:
        return next(iter(renames.preview(replays.letters([self.letter.pk]), self.user)), None)

    def _salt(self, question: renames.Question) -> str:
        return f"{self.name}.{[question.new, *question.gone]!a}"

    def _nothing_to_answer(self) -> HttpResponse:
        return self.leave(gettext("No changed effect is waiting for an answer."), messages.INFO)
