"""The pauses and tripped breakers, and the pages that start and end them."""

from datetime import datetime
from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path
from django.utils import timezone
from django.utils.translation import gettext as _

from ..models import DeadLetter, Key
from ..monitoring import trends, waits
from ..services import pausing, roles
from ..services.exceptions import Refused
from .base import ReadOnlyAdmin

_KINDS = {"queue": Key.Kind.QUEUE_PAUSE, "task": Key.Kind.TASK_PAUSE}
_A_PAGE = 50


def listed(request: HttpRequest, page: str | None = None) -> dict[str, Any]:
    """For parts/pauses.html. A breaker for each tenant can make thousands, so people's go first."""
    user = request.user
    holds = sorted(waits.holds(user), key=lambda hold: hold.kind == "breaker")
    shown = Paginator(holds, _A_PAGE).get_page(page)
    rows = [(h, bool(pausing.permitted(user, Key.Kind(h.key.kind), [h.name]))) for h in shown]
    return {"holds": rows, "holds_page": shown}


class PauseAdmin(ReadOnlyAdmin):
    list_display_links = []
    view_permission = roles.VIEW

    def get_urls(self) -> list[URLPattern]:
        name = "django_deadletter_pause"
        return [
            path("", self.guarded(self.pauses), name=f"{name}_changelist"),
            path("new/", self.guarded(self.pause, roles.CONTROL), name=f"{name}_new"),
            path(
                "<key_id>/resume/", self.guarded(self.resume, roles.CONTROL), name=f"{name}_resume"
            ),
        ]

    def pauses(self, request: HttpRequest) -> HttpResponse:
        stopping = roles.within(request.user, roles.VIEW, waits.stopping_letters())
        first: list[DeadLetter] = list(stopping.order_by("died_at")[:_A_PAGE])
        context = {
            **listed(request, request.GET.get("page")),
            "now": trends.now(),
            "stopping": first,
            "stopped": stopping.count(),
            "may_pause": roles.may(request.user, roles.CONTROL),
        }
        return self.page(request, "flow/pauses.html", _("Pauses"), context)

    def pause(self, request: HttpRequest) -> HttpResponse:
        user: Any = request.user
        given, error = request.POST if request.method == "POST" else request.GET, ""
        word, _colon, name = given.get("what", "").partition(":")
        if request.method == "POST":
            try:
                if word not in _KINDS:
                    raise Refused(_("Choose a queue or a task."))
                reason, until = given.get("reason", ""), _time(given.get("until", ""))
                pausing.pause(_KINDS[word], name, user=user, reason=reason, until=until)
                return self._leave(request, _("%(name)s is paused.") % {"name": name})
            except Refused as refusal:
                error = str(refusal)
        # A job's page may name one that only stored jobs know.
        names = {w: {*pausing.known(k), *([name] if w == word else [])} for w, k in _KINDS.items()}
        labels = {"queue": _("Queues"), "task": _("Tasks")}
        context = {
            "error": error,
            "back_url": self.url("pause_changelist"),
            "choices": [
                (labels[w], [(f"{w}:{n}", n) for n in pausing.permitted(user, k, sorted(names[w]))])
                for w, k in _KINDS.items()
            ],
            "what": given.get("what", ""),
            "zone": timezone.get_current_timezone_name(),
        }
        return self.page(request, "flow/pause.html", _("Pause a queue or a task"), context)

    def resume(self, request: HttpRequest, key_id: str) -> HttpResponse:
        user: Any = request.user
        hold = next((hold for hold in waits.holds(user) if str(hold.key.pk) == key_id), None)
        if hold is None:
            return self._leave(request, _("That is no longer paused."), messages.WARNING)
        pausing.require(user, Key.Kind(hold.key.kind), hold.name)
        error = ""
        if request.method == "POST":
            try:
                pausing.resume(hold.key, user=user, reason=request.POST.get("reason", ""))
                return self._leave(request, _("%(name)s was resumed.") % {"name": hold.name})
            except Refused as refusal:
                error = str(refusal)
        context = {"hold": hold, "error": error, "back_url": self.url("pause_changelist")}
        title = _("Reset the breaker") if hold.kind == "breaker" else _("Resume")
        return self.page(request, "flow/resume.html", title, context)

    def _leave(
        self, request: HttpRequest, text: str, level: int = messages.SUCCESS
    ) -> HttpResponse:
        self.message_user(request, text, level)
        return HttpResponseRedirect(self.url("pause_changelist"))


def _time(text: str) -> datetime | None:
    try:
        until: datetime | None = forms.DateTimeField(required=False).clean(text)
    except ValidationError as error:
        raise Refused(" ".join(error.messages)) from None
    return until
