"""Approve, pause, resume or cancel a confirmed replay. The forms are on the replay's page."""

from typing import Any, ClassVar

from django.contrib import messages
from django.core.signing import BadSignature
from django.http import HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext_lazy as _

from ...services import selection
from ...services.exceptions import Refused
from ...services.replay import controls
from ...services.selection import Selection
from .base import RowAction


class ReplayControlAction(RowAction):
    """An action whose `name` is one of `controls.CONTROLS`."""

    # The service asks for more, depending on the replay's size and state.
    permission = "view_replay"
    done: ClassVar[Any]

    def version(self) -> str | None:
        # Stopping is always safe, so only a control that lets jobs run asks again.
        lets_run = controls.CONTROLS[self.name].needs_reason
        return self.row.state_changed_at.isoformat() if lets_run else None

    def get(self, error: str = "") -> HttpResponse:
        return self.leave(error, messages.ERROR) if error else HttpResponseRedirect(self.back_url)

    def post(self) -> HttpResponse:
        self.apply()
        return self.leave(self.done)

    def apply(self, retry: Selection | None = None) -> int:
        how = {"user": self.user, "reason": self.posted("reason"), "retry": retry}
        return controls.apply(self.row.pk, self.name, wait=False, **how)


class ApproveReplayAction(ReplayControlAction):
    name = "approve"
    done = _("Approved. The workers will carry it out.")


class PauseReplayAction(ReplayControlAction):
    name = "pause"
    done = _("Paused. Jobs that were already released still run.")


class ResumeReplayAction(ReplayControlAction):
    name = "resume"
    done = _("Resumed, with a new canary.")

    def post(self) -> HttpResponse:
        try:
            retry = selection.unsign(signed, self.name) if (signed := self.posted("retry")) else {}
        except BadSignature:
            raise Refused(_("That form is not valid, so nothing was done.")) from None
        taken = self.apply(retry)
        if not retry:
            return self.leave(self.done)
        text = _("%(done)s Of the %(all)s that died in it, it has taken back %(taken)s.")
        values = {"done": self.done, "all": len(retry), "taken": taken}
        return self.leave(
            text % values, messages.SUCCESS if taken == len(retry) else messages.WARNING
        )


class CancelReplayAction(ReplayControlAction):
    name = "cancel"
    done = _("Cancelled. The dead letters that had not been released are opened again.")
