"""Approve, pause, resume or cancel a confirmed replay. The forms are on the replay's page."""

from typing import Any, ClassVar

from django.contrib import messages
from django.http import HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext_lazy as _

from ...services.exceptions import Refused
from ...services.replay import controls
from .base import RowAction


class ReplayControlAction(RowAction):
    """An action whose `name` is one of `controls.CONTROLS`."""

    # The service asks for more, depending on the replay's size and state.
    permission = "view_replay"
    done: ClassVar[Any]

    def get(self, error: str = "") -> HttpResponse:
        return HttpResponseRedirect(self.back_url)

    def post(self) -> HttpResponse:
        controls.apply(self.row.pk, self.name, user=self.user, reason=self.posted("reason"))
        return self.leave(self.done)

    def refused(self, error: Refused) -> HttpResponse:
        return self.leave(error, messages.ERROR)


class ApproveReplayAction(ReplayControlAction):
    name = "approve"
    done = _("Approved. The workers will carry it out.")


class PauseReplayAction(ReplayControlAction):
    name = "pause"
    done = _("Paused. Jobs that were already released still run.")


class ResumeReplayAction(ReplayControlAction):
    name = "resume"
    done = _("Resumed, with a new canary.")


class CancelReplayAction(ReplayControlAction):
    name = "cancel"
    done = _("Cancelled. The dead letters that had not been released are open again.")
