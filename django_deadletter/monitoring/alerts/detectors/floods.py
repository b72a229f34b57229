"""The alert that counts the others which were past the cap."""

from django.db.models import Q
from django.db.models.functions import Now

from ....core.conf import config
from ....models import (
    Watch,
)
from ....models.base import as_aware
from ..alert import Alert, link
from ..storing import FLOOD, store_once
from .base import Interval, detector


@detector("held_back", interval=Interval.FASTEST)
def held_back() -> int:
    """Send a count of the alerts that were past the cap: at once, and then in each interval."""
    # A flood does not wait behind a count of a few. `gain` is minus the count that was sent last.
    due = Q(quiet_until__lte=Now()) | Q(mark__gt=FLOOD, gain__gte=-FLOOD)
    interval, raised = config().ALERT_DIGEST_INTERVAL, 0
    for watch in Watch.objects.filter(due, topic="held", mark__gt=0):
        kind, _, owner = watch.subject.partition(" ")
        summary = f"More {kind} alerts were held back: {watch.mark}"
        page = link("overview_changelist")
        alert = Alert("held_back", summary, watch.mark, as_aware(watch.moved_at), page, owner=owner)
        raised += store_once(alert, "held", watch.subject, interval, watch.mark, urgent=True)
    return raised
