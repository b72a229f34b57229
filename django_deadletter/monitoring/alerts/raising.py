"""Storing an alert: once, however many workers find the same thing."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec
from django.db.models.functions import Now

from ...conf import config
from ...models import Watch
from ...store import alerts, db
from . import channels
from .alert import Alert

# Describing takes queries, so it is left until an alert is due.
Describe = Callable[[], Alert]
# For each call, so that a step stays short. The others are found again.
MOST_AT_ONCE = 100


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
    alert = replace(alert, environment=config().environment)
    wanted = channels.wanted_for(alert)
    with db.transaction():
        if is_ours := alerts.move_watch(topic, subject, quiet_for, seen, mark, urgent):
            alerts.add_alert(msgspec.json.encode(alert).decode(), wanted)
    return is_ours
