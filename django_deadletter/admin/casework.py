"""Resolving by hand, reopening, assigning, noting and revealing."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext, ngettext_lazy
from django.utils.translation import gettext_lazy as _

from ..core.text import as_json
from ..models import DeadLetter
from ..services import casework, dismissing, roles
from ..services.plans import Plan, Receipt
from ..services.selection import Selection
from ..services.verdicts import Letters
from ..store import replays
from .base import ReadOnlyAdmin, Unlogged
from .cases import CasePage
from .decisions import Dismissal
from .editing import Editing
from .effect_pages import Correcting, Renaming


class Resolving(Dismissal):
    name = "resolve"
    title = _("Mark as resolved by hand")
    done = ngettext_lazy(
        "Resolved %(count)s dead letter.", "Resolved %(count)s dead letters.", "count"
    )

    def decide(self, chosen: Selection, user: Any, reason: str) -> Receipt:
        return dismissing.resolve(chosen, user=user, reason=reason)


class Reopening(Dismissal):
    name = "reopen"
    title = _("Preview the reopening")
    done = ngettext_lazy(
        "Reopened %(count)s dead letter.", "Reopened %(count)s dead letters.", "count"
    )

    def plan(self, letters: Letters) -> Plan:
        return casework.preview_reopening(letters, self.user)

    def review(self, chosen: Selection) -> Plan:
        return casework.review_reopening(chosen)

    def decide(self, chosen: Selection, user: Any, reason: str) -> Receipt:
        return casework.reopen(chosen, user=user, reason=reason)


class Assigning(CasePage):
    name = "assign"
    title = _("Assign an owner")
    permission = roles.DISMISS

    def get(self, error: str = "") -> HttpResponse:
        owner = Unlogged(self.request.POST.get("owner", self.letter.owner))
        return self.render("assign.html", error=error, owner=owner, limit=casework.OWNER_LIMIT)

    def post(self) -> HttpResponse:
        owner = self.user.get_username() if self.posted("to_me") else self.posted("owner")
        casework.assign(self.letter, str(owner), user=self.user)
        return self.leave(gettext("The owner was saved."))


class Noting(CasePage):
    name = "note"
    title = _("Leave a note")
    permission = roles.DISMISS

    def post(self) -> HttpResponse:
        casework.note(self.letter, self.posted("note"), user=self.user)
        return self.leave(gettext("The note was saved."))


class Revealing(CasePage):
    name = "reveal"
    title = _("Reveal the arguments")
    permission = roles.REVEAL

    def post(self) -> HttpResponse:
        found = casework.reveal(self.letter, user=self.user, reason=self.posted("reason"))
        versions = {_("Arguments"): found.arguments, _("As they were enqueued"): found.original}
        values = [
            (label, Unlogged(as_json(arguments, indent=2)))
            for label, arguments in versions.items()
            if arguments is not None
        ]
        return self.render("revealed.html", values=values, is_complete=found.is_complete)


def urls(admin: ReadOnlyAdmin) -> list[URLPattern]:
    pages = Editing, Revealing, Assigning, Noting, Correcting, Renaming
    return [url for page in pages for url in page.urls(admin)]


def offered(request: HttpRequest, letter: DeadLetter) -> dict[str, bool]:
    """Which of these pages a dead letter's own page links to."""
    user, rows = request.user, replays.letters([letter.pk])

    def may(permission: str) -> bool:
        return roles.covers(user, permission, rows)

    is_open, manages = letter.state == DeadLetter.State.OPEN, may(roles.DISMISS)
    return {
        "edit": is_open and may(roles.EDIT),
        "resolve": is_open and manages,
        "reopen": manages and not is_open and bool(casework.preview_reopening(rows).ready),
        "assign": manages,
        "note": manages,
        "reveal": may(roles.REVEAL),
    }
