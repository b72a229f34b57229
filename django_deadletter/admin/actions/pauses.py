"""Pause a queue or a task, and end a pause or reset a breaker."""

from datetime import datetime

from django import forms
from django.contrib import messages
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...models import Key
from ...monitoring import waits
from ...services import pausing, roles
from ...services.exceptions import Refused
from .base import ConsoleAction

# The form sends its choice as "queue:<name>" or "task:<name>".
_KINDS = {"queue": Key.Kind.QUEUE_PAUSE, "task": Key.Kind.TASK_PAUSE}
_LABELS = {"queue": _("Queues"), "task": _("Tasks")}


class PauseAction(ConsoleAction):
    name = "new"
    title = _("Pause a queue or a task")
    template = "flow/pause.html"
    permission = roles.CONTROL
    routes = ("{name}/",)

    def get(self, error: str = "") -> HttpResponse:
        what = self.posted("what") if error else self.request.GET.get("what", "")
        chosen_word, _colon, chosen_name = what.partition(":")
        choices = []
        for word, kind in _KINDS.items():
            names = set(pausing.in_use(kind))
            if word == chosen_word:
                # A job's page may link here with a name that only stored jobs have.
                names.add(chosen_name)
            permitted = pausing.permitted(self.user, kind, sorted(names))
            choices.append((_LABELS[word], [(f"{word}:{name}", name) for name in permitted]))
        zone = timezone.get_current_timezone_name()
        return self.render(self.template, error=error, choices=choices, what=what, zone=zone)

    def post(self) -> HttpResponse:
        word, _colon, name = self.posted("what").partition(":")
        if word not in _KINDS:
            raise Refused(gettext("Choose a queue or a task."))
        reason, until = self.posted("reason"), _time(self.posted("until"))
        pausing.pause(_KINDS[word], name, user=self.user, reason=reason, until=until)
        return self.leave(gettext("%(name)s is paused.") % {"name": name})


class ResumeAction(ConsoleAction):
    name = "resume"
    title = _("Resume")
    template = "flow/resume.html"
    permission = roles.CONTROL

    def respond(self) -> HttpResponse:
        self.check_permission()
        found = [hold for hold in waits.holds(self.user) if str(hold.key.pk) == self.object_id]
        if not found:
            return self.leave(gettext("That is no longer paused."), messages.WARNING)
        (self.hold,) = found
        pausing.require(self.user, Key.Kind(self.hold.key.kind), self.hold.name)
        return super().respond()

    def get(self, error: str = "") -> HttpResponse:
        title = _("Reset the breaker") if self.hold.kind == "breaker" else self.title
        return self.render(self.template, title=title, error=error, hold=self.hold)

    def post(self) -> HttpResponse:
        pausing.resume(self.hold.key, user=self.user, reason=self.posted("reason"))
        return self.leave(gettext("%(name)s was resumed.") % {"name": self.hold.name})


def _time(text: str) -> datetime | None:
    try:
        until: datetime | None = forms.DateTimeField(required=False).clean(text)
    except ValidationError as error:
        raise Refused(" ".join(error.messages)) from None
    return until
