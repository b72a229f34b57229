"""Assign a dead letter's owner, leave a note on it, or reveal its arguments."""

from datetime import timedelta

from django.contrib import messages
from django.http import HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core.text import as_json, one_line
from ...models import AuditEvent
from ...services import auditing, casework, roles
from ..base import Unlogged
from .base import LetterAction


class AssignAction(LetterAction):
    name = "assign"
    title = _("Assign an owner")
    template = "casework/assign.html"
    permission = roles.DISMISS

    def version(self) -> str:
        return Unlogged(f"{self.letter.revision}:{self.letter.owner}")

    def get(self, error: str = "") -> HttpResponse:
        suggested = one_line(self.request.GET.get("owner", "")) or self.letter.owner
        owner = Unlogged(self.request.POST.get("owner", suggested))
        return self.render(self.template, error=error, owner=owner, limit=casework.OWNER_LIMIT)

    def post(self) -> HttpResponse:
        owner = self.user.get_username() if self.posted("to_me") else self.posted("owner")
        (change,) = casework.assign(self.letter, str(owner), user=self.user).details["changes"]
        if warning := auditing.masking(str(owner), change["new"]):
            self.tell(warning, messages.WARNING)
        return self.leave(gettext("The owner was saved."))


class NoteAction(LetterAction):
    name = "note"
    title = _("Leave a note")
    template = "casework/note.html"
    permission = roles.DISMISS
    reason_field = "note"

    def post(self) -> HttpResponse:
        casework.note(self.letter, self.posted("note"), user=self.user)
        return self.leave(gettext("The note was saved."))


class RevealAction(LetterAction):
    name = "reveal"
    title = _("Reveal the arguments")
    template = "casework/reveal.html"
    permission = roles.REVEAL
    # Loading the page again later is a second look, and gets an audit entry of its own.
    repeat_window = timedelta(seconds=30)

    def post(self) -> HttpResponse:
        reason = self.posted("reason")
        return self._reveal(casework.reveal(self.letter, user=self.user, reason=reason))

    def repeated(self, event: AuditEvent) -> HttpResponse:
        return self._reveal(casework.revealed_by(event))

    def _reveal(self, found: casework.Revealed) -> HttpResponse:
        versions = {_("Arguments"): found.arguments, _("As they were enqueued"): found.original}
        values = [
            (label, Unlogged(as_json(arguments, indent=2)))
            for label, arguments in versions.items()
            if arguments is not None
        ]
        return self.render("casework/revealed.html", values=values, is_complete=found.is_complete)
