"""Pause a queue, a task or a service, and end a pause or reset a breaker."""

from datetime import datetime
from functools import cached_property
from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...models import Key
from ...models.key import PAUSES
from ...monitoring import waits
from ...monitoring.inspection import next_steps
from ...services import pausing, roles
from ...services.exceptions import Refused
from .base import ConsoleAction

# The form sends its choice as "queue:<name>", "task:<name>" or "service:<name>".
_LABELS = {"queue": _("Queues"), "task": _("Tasks"), "service": _("Services")}


class PauseAction(ConsoleAction):
    name = "new"
    title = _("Pause a queue, a task or a service")
    template = "flow/pause.html"
    permission = roles.CONTROL
    routes = ("{name}/",)

    def check_permission(self) -> None:
        super().check_permission()
        if not pausing.may_pause_anything(self.user):
            text = gettext("Your permission covers single jobs, and no whole task or queue.")
            raise roles.NotAllowed(text, self.permission, pausing.may_pause_anything)

    def get(self, error: str = "") -> HttpResponse:
        what = self.posted("what") if error else self.request.GET.get("what", "")
        chosen_word, _colon, chosen_name = what.partition(":")
        choices = []
        for word, kind in PAUSES.items():
            names = set(pausing.in_use(kind))
            if word == chosen_word:
                # A job's page may link here with a name that only stored jobs have.
                names.add(chosen_name)
            permitted = pausing.permitted(self.user, kind, sorted(names))
            choices.append((_LABELS[word], [(f"{word}:{name}", name) for name in permitted]))
        zone = timezone.get_current_timezone_name()
        context = {"error": error, "choices": choices, "what": what, "zone": zone}
        for hold in waits.holds(self.user) if chosen_word in PAUSES else ():
            if (hold.kind, hold.name) == (chosen_word, self._current(chosen_word, chosen_name)):
                context |= _about(hold, self.user)
        return self.render(self.template, **context)

    def _current(self, word: str, name: str) -> str:
        """Return the name that a pause goes by, which for a task's alias is another."""
        try:
            return pausing.find(PAUSES[word], name)
        except Refused:
            return name

    def post(self) -> HttpResponse:
        word, _colon, name = self.posted("what").partition(":")
        if word not in PAUSES:
            raise Refused(gettext("Choose a queue, a task or a service."))
        reason, until = self.posted("reason"), _time(self.posted("until"))
        pausing.pause(
            PAUSES[word], name, user=self.user, reason=reason, until=until, seen=self.posted("seen")
        )
        return self.leave(gettext("%(name)s is paused.") % {"name": name})


class ResumeAction(ConsoleAction):
    name = "resume"
    title = _("Resume")
    template = "flow/resume.html"
    permission = roles.CONTROL

    @cached_property
    def hold(self) -> waits.Hold:
        found = [hold for hold in waits.holds(self.user) if str(hold.key.pk) == self.object_id]
        if not found:
            raise _NotPaused(gettext("That is no longer paused."))
        pausing.require(self.user, Key.Kind(found[0].key.kind), found[0].name)
        return found[0]

    def get(self, error: str = "") -> HttpResponse:
        title = _("Reset the breaker") if self.hold.kind == "breaker" else self.title
        context = {"told": next_steps.for_resuming(self.hold), **_about(self.hold, self.user)}
        return self.render(self.template, title=title, error=error, **context)

    def post(self) -> HttpResponse:
        seen, reason = self.request.POST.get("seen"), self.posted("reason")
        pausing.resume(self.hold.key, user=self.user, reason=reason, seen=seen)
        return self.leave(gettext("%(name)s was resumed.") % {"name": self.hold.title})

    def refused(self, error: Refused) -> HttpResponse:
        vars(self).pop("hold", None)  # The pause is read again, because it may have changed.
        try:
            return self.get(str(error))
        except _NotPaused as gone:
            return self.leave(gone, messages.WARNING)


class _NotPaused(Refused):
    """The pause has ended, so there is no form to show."""


def _about(hold: waits.Hold, user: roles.User) -> dict[str, Any]:
    """Return the context of flow/hold.html, and the version of the pause that it shows."""
    by, seen = pausing.paused_by(hold.key, user), pausing.version([hold.key])
    return {"hold": hold, "by": by, "seen": seen}


def _time(text: str) -> datetime | None:
    try:
        until: datetime | None = forms.DateTimeField(required=False).clean(text)
    except ValidationError as error:
        raise Refused(" ".join(error.messages)) from None
    return until
