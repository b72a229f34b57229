"""Assign a dead letter's owner, leave a note on it, or reveal its arguments."""

from django.http import HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core.text import as_json
from ...services import casework, roles
from ..base import Unlogged
from .base import LetterAction


class AssignAction(LetterAction):
    name = "assign"
    title = _("Assign an owner")
    template = "casework/assign.html"
    permission = roles.DISMISS

    def get(self, error: str = "") -> HttpResponse:
        owner = Unlogged(self.request.POST.get("owner", self.letter.owner))
        return self.render(self.template, error=error, owner=owner, limit=casework.OWNER_LIMIT)

    def post(self) -> HttpResponse:
        owner = self.user.get_username() if self.posted("to_me") else self.posted("owner")
        casework.assign(self.letter, str(owner), user=self.user)
        return self.leave(gettext("The owner was saved."))


class NoteAction(LetterAction):
    name = "note"
    title = _("Leave a note")
    template = "casework/note.html"
    permission = roles.DISMISS

    def post(self) -> HttpResponse:
        casework.note(self.letter, self.posted("note"), user=self.user)
        return self.leave(gettext("The note was saved."))


class RevealAction(LetterAction):
    name = "reveal"
    title = _("Reveal the arguments")
    template = "casework/reveal.html"
    permission = roles.REVEAL

    def post(self) -> HttpResponse:
        found = casework.reveal(self.letter, user=self.user, reason=self.posted("reason"))
        versions = {_("Arguments"): found.arguments, _("As they were enqueued"): found.original}
        values = [
            (label, Unlogged(as_json(arguments, indent=2)))
            for label, arguments in versions.items()
            if arguments is not None
        ]
        return self.render("casework/revealed.html", values=values, is_complete=found.is_complete)
