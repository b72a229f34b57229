"""Undo a dead job's effects, and close its dead letter."""

from functools import cached_property

from django.contrib import messages
from django.http import HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...models import Job
from ...services import roles
from ...services.exceptions import Refused
from ...services.undo import approval, undoing
from ...services.verdicts import Cause
from ...services.visibility import hide_entries
from ...store.dead_letters import replays
from ..job_details import shown_effects
from .base import LetterAction


class UndoAction(LetterAction):
    name = "undo"
    title = _("Undo and close")
    template = "casework/undo.html"
    permission = roles.REPLAY

    @cached_property
    def found(self) -> undoing.Undoing:
        return undoing.preview(replays.letters([self.letter.pk]), self.user)[0]

    def version(self) -> str:
        return str(self.found.verdict.revision)

    def get(self, error: str = "") -> HttpResponse:
        pk = self.letter.pk
        asked = approval.requests([self.found.verdict]).get(pk, [])
        approves = approval.may_approve(self.user, pk, asked)
        return self.render(
            self.template,
            error=error,
            found=self.found,
            approves=approves,
            has_asked=not approves and any(approval.is_own(each, self.user) for each in asked),
            **shown_effects(Job.objects.get(pk=self.letter.job_id), tell_of_replay=False),
        )

    def post(self) -> HttpResponse:
        # Without `seen`, nothing shows that this person has had a preview.
        shown = self.found.verdict.revision if self.posted("seen") else -1
        receipt = undoing.undo(
            {self.letter.pk: shown}, user=self.user, reason=self.posted("reason")
        )
        if receipt.done:
            return self.leave(gettext("Closed. Its undo jobs are enqueued."))
        hide_entries(self.user, receipt.left_out)
        if [verdict.cause for verdict in receipt.left_out] == [Cause.AWAITS_APPROVAL]:
            told = gettext("Nothing is undone until a second person confirms it on this page.")
            return self.leave(told, messages.INFO)
        del self.found
        causes = "".join(f" {v.cause.label}." for v in receipt.left_out if v.cause)
        raise Refused(gettext("Nothing was undone.") + causes)
