"""Stores each alert once, however many workers detect the same problem."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import UTC

import msgspec
from django.db.models.functions import Now

from ...core.conf import config
from ...models import Watch
from ...store import alerts, db
from . import channels
from .alert import Alert

# The most alerts that one call stores, so that it stays short. The next call finds the others.
MOST_PER_CALL = 100
# The most alerts of one kind that one owner gets by email or webhook in a digest interval.
_MOST_FOR_PEOPLE = 10
# The same for the log and the signal. More than this are a flood.
FLOOD = 100


def store_due(topic: str, problems: Mapping[str, Callable[[], Alert]], repeat_after: float) -> int:
    """
    Store an alert for each problem that is new or due for a reminder, and return how many.

    `problems` maps each subject, such as a queue's name, to a function that builds its alert.
    Building takes queries, so it waits until the alert is due. `topic` is a short name that keeps
    these subjects apart from other detectors'. It is stored, so it must not change.
    """
    if not problems:
        return 0
    quiet = Watch.objects.filter(topic=topic, quiet_until__gt=Now())
    if not (due := sorted(problems.keys() - set(quiet.values_list("subject", flat=True)))):
        return 0
    with db.transaction():
        alerts.forget_spent_watches(topic)
    due = due[:MOST_PER_CALL]
    return sum(store_once(problems[subject](), topic, subject, repeat_after) for subject in due)


def store_once(
    alert: Alert,
    topic: str,
    subject: str,
    quiet_for: float,
    seen: int = 0,
    mark: int = 0,
    urgent: bool = False,
) -> bool:
    """
    Store an alert and move its subject's `Watch`. Return False if another worker was first.

    A detector that counts something passes the count that it read from the `Watch` as `seen`, and
    the new count as `mark`. An `urgent` alert does not wait for the last quiet period to end.
    """
    first_seen = alert.first_seen.astimezone(UTC)
    alert = replace(alert, first_seen=first_seen, environment=config().environment)
    wanted = channels.wanted_for(alert)
    with db.transaction():
        if is_first := alerts.move_watch(topic, subject, quiet_for, seen, mark, urgent):
            body, is_doubt = msgspec.json.encode(alert).decode(), alert.kind == "effect_in_doubt"
            alerts.add_alert(body, _apply_cap(alert, wanted), goes_first=is_doubt)
    return is_first


def hold_back(
    kind: str, owner: str, topic: str, marks: Iterable[tuple[str, int, int]], quiet_for: float
) -> int:
    """
    Count a flood of alerts for the `held_back` summary, without building any. Return how many.

    Each item of `marks` has the `subject`, `seen` and `mark` of `store_once`.
    """
    with db.transaction():
        if count := alerts.move_watches(topic, marks, quiet_for):
            alerts.count_up("held", f"{kind} {owner}", by=count)
    return count


def _apply_cap(alert: Alert, wanted: list[str]) -> list[str]:
    """
    Return the channels that get an alert: past one cap not people's, and past another none.

    Caps are by kind and owner, so that a flood hides neither another problem nor another team's.
    """
    if alert.kind == "held_back":
        return wanted
    subject = f"{alert.kind} {alert.owner}"
    count = alerts.count_up("sent", subject, config().ALERT_DIGEST_INTERVAL)
    left = [
        channel
        for channel in wanted
        if count <= (_MOST_FOR_PEOPLE if channel in channels.FOR_PEOPLE else FLOOD)
    ]
    if left != wanted:
        alerts.count_up("held", subject)
    return left
