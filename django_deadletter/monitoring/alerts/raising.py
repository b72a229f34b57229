"""Storing an alert: once, however many workers find the same thing."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC

import msgspec
from django.db.models.functions import Now

from ...core.conf import config
from ...models import Watch
from ...models.base import as_aware
from ...store import alerts, db
from . import channels
from .alert import Alert, link

# Describing takes queries, so it is left until an alert is due.
Describe = Callable[[], Alert]
# For each call, so that a step stays short. The others are found again.
MOST_AT_ONCE = 100
# The pace of reminders about what waits for a person and is not getting worse.
DAILY = 24 * 3600.0
# Of one kind, for one owner, in a digest interval. Enough to show what the rest have in common.
MOST_FOR_PEOPLE = 10


def remind(topic: str, troubles: Mapping[str, Describe], every: float) -> int:
    """Alert about each subject now, and again at this pace while it lasts. Returns how many."""
    if not troubles:
        return 0
    quiet = Watch.objects.filter(topic=topic, quiet_until__gt=Now())
    if not (due := sorted(troubles.keys() - set(quiet.values_list("subject", flat=True)))):
        return 0
    with db.transaction():
        alerts.forget_spent_watches(topic)
    return sum(store(troubles[subject](), topic, subject, every) for subject in due[:MOST_AT_ONCE])


def store(
    alert: Alert,
    topic: str,
    subject: str,
    quiet_for: float,
    seen: int = 0,
    mark: int = 0,
    urgent: bool = False,
) -> bool:
    """False if another worker was first."""
    first_seen = alert.first_seen.astimezone(UTC)
    alert = replace(alert, first_seen=first_seen, environment=config().environment)
    wanted = channels.wanted_for(alert)
    with db.transaction():
        if is_ours := alerts.move_watch(topic, subject, quiet_for, seen, mark, urgent):
            alerts.add_alert(msgspec.json.encode(alert).decode(), _within_the_cap(alert, wanted))
    return is_ours


def _within_the_cap(alert: Alert, wanted: list[str]) -> list[str]:
    """By kind and owner, so that a flood hides neither another trouble nor another team's."""
    for_programs = [channel for channel in wanted if channel not in channels.FOR_PEOPLE]
    if for_programs == wanted or alert.kind == "held_back":
        return wanted
    subject = f"{alert.kind} {alert.owner}"
    if alerts.count_up("sent", subject, config().ALERT_DIGEST_INTERVAL) <= MOST_FOR_PEOPLE:
        return wanted
    alerts.count_up("held", subject)
    return for_programs


def held_back() -> int:
    """One alert for those past the cap: at once, and then for later ones in each interval."""
    raised = 0
    for watch in Watch.objects.filter(topic="held", mark__gt=0, quiet_until__lte=Now()):
        kind, _, owner = watch.subject.partition(" ")
        summary = f"More {kind} alerts were held back: {watch.mark}. The log has each"
        page = link("overview_changelist")
        alert = Alert("held_back", summary, watch.mark, as_aware(watch.moved_at), page, owner=owner)
        raised += store(alert, "held", watch.subject, config().ALERT_DIGEST_INTERVAL, watch.mark)
    return raised
