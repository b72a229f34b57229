"""The alert that counts the others which were past the cap."""

from django.db.models.functions import Now

from ....core.conf import config
from ....models import (
    Watch,
)
from ....models.base import as_aware
from ..alert import Alert, link
from ..storing import store_once
from .base import Interval, detector


@detector("held_back", interval=Interval.FAST)
def held_back() -> int:
    """Send a count of the alerts that were past the cap: at once, and then in each interval."""
    raised = 0
    for watch in Watch.objects.filter(topic="held", mark__gt=0, quiet_until__lte=Now()):
        kind, _, owner = watch.subject.partition(" ")
        summary = f"More {kind} alerts were held back: {watch.mark}. The log has each"
        page = link("overview_changelist")
        alert = Alert("held_back", summary, watch.mark, as_aware(watch.moved_at), page, owner=owner)
        raised += store_once(
            alert, "held", watch.subject, config().ALERT_DIGEST_INTERVAL, watch.mark
        )
    return raised
