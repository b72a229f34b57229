"""Supply the event that a dead job waited for."""

from django.contrib import messages
from django.http import HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...services import late_events, roles
from .base import LetterAction


class SupplyEventAction(LetterAction):
    name = "supply_event"
    title = _("Supply the event")
    template = "casework/supply_event.html"
    permission = roles.SETTLE

    def get(self, error: str = "") -> HttpResponse:
        event = late_events.awaited(self.letter)
        if event is None or event.sent_at:
            return self.leave(error or gettext("No event is missing."), messages.WARNING)
        others = event.other_jobs().count()
        return self.render(self.template, error=error, event=event, others=others)

    def post(self) -> HttpResponse:
        value, reason = self.posted("value"), self.posted("reason")
        late_events.supply(self.letter, value, user=self.user, reason=reason)
        return self.leave(gettext("The event was sent. This job goes on when you replay it."))
