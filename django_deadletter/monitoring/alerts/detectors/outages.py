"""Alerts about the beginning and the end of an outage."""

from collections import defaultdict
from datetime import UTC, datetime
from functools import partial

from ....core.conf import config
from ....core.figures import interval
from ....models import Watch
from ....policy.definitions import find_definition
from ....store import db, gate, pauses
from ....store.gate.rules import BreakerKey, LimitKey, breaker_of
from ..alert import Alert, link
from ..storing import store_due, store_once
from .base import DAY, Interval, detector


@detector("outage", "breaker_tripped", "outage_limit", "outage_over", interval=Interval.FASTEST)
def outages() -> int:
    """
    Alert once for a task's or a service's new trips, and once when they are all over.

    A subject is a scope and a name. Its watch's mark is when the latest outage began, in
    microseconds, or 0 once that is over.
    """
    tripped = defaultdict(list)
    for key in pauses.tripped():
        tripped[f"{key.scope} {key.task}"].append(breaker_of(key))
    watches = Watch.objects.filter(topic="outage", mark__gt=0)
    reported = dict(watches.values_list("subject", "mark"))
    if not (tripped or reported):
        return 0

    raised, now = 0, db.now()
    for subject, breakers in tripped.items():
        seen = reported.get(subject, 0)
        if new := [breaker for breaker in breakers if _mark(breaker) > seen]:
            latest = max(map(_mark, new))
            raised += store_once(_began(subject, new), "outage", subject, 0, seen, latest, True)
    late = {
        f"{subject} {first.began_at}": partial(_past_limit, subject, first)
        for subject, (first, *_) in tripped.items()
        if first.is_past_limit(now)
    }
    raised += store_due("outage_limit", late, DAY)

    # It is over once its backlog is back, because that may bring the provider down again.
    returning = {f"{key.scope} {key.task}" for key in gate.recovering()}
    for subject in reported.keys() - tripped.keys() - returning:
        began_at = reported[subject] / 1e6
        text = "The outage of {name} is over, and nothing waits for it any more"
        alert = _alert("outage_over", text, subject, began_at)
        raised += store_once(alert, "outage", subject, 0, reported[subject], 0, urgent=True)
    return raised


def _mark(breaker: BreakerKey) -> int:
    return int(breaker.began_at * 1e6)


def _began(subject: str, breakers: list[BreakerKey]) -> Alert:
    first = min(breakers, key=_mark)
    if isinstance(first, LimitKey):  # Each tenant may have its own.
        text = f"Breakers of {{name}} have tripped: {len(breakers)}. Their jobs wait"
        return _alert("breaker_tripped", text, subject, first.began_at, len(breakers))
    held = "jobs" if first.holds(is_retry=False, now=first.began_at) else "retries"
    text = f"An outage of {{name}} has begun. Its {held} wait, and go on by themselves when it ends"
    return _alert("outage", text, subject, first.began_at)


def _past_limit(subject: str, breaker: BreakerKey) -> Alert:
    limit = interval(config().OUTAGE_LIMIT)
    text = f"The outage of {{name}} has lasted {limit}. Its retries now go on and die as usual"
    if breaker.state.doubts:
        text += ", and jobs that never ran stay held"
    return _alert("outage_limit", text, subject, breaker.began_at)


def _alert(kind: str, text: str, subject: str, began_at: float, count: int = 1) -> Alert:
    scope, _, name = subject.partition(" ")
    since, page = datetime.fromtimestamp(began_at, UTC), link("pause_changelist")
    if scope == "service":
        return Alert(kind, text.format(name=f"the service {name}"), count, since, page)
    task = find_definition(name)
    summary = text.format(name=task.name)
    return Alert(kind, summary, count, since, page, task=task.name, owner=task.policy.owner)
