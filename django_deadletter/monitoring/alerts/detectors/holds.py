"""Alerts about what holds jobs back: pauses and stopped ordering keys."""

from datetime import UTC, datetime
from functools import partial

from django.db.models import Count, Max

from ....core.conf import config
from ....models import (
    DeadLetter,
    Job,
    Key,
)
from ....models.base import as_aware
from ....models.key import BREAKERS
from ....policy.definitions import find_definition
from ....services.pausing import name_of
from ....store import db, pauses
from ....store.gate.rules import breaker_of
from ... import waits
from ..alert import Alert, link
from ..storing import store_due
from .base import DAY, Interval, detector


@detector("ordering_key_stopped", interval=Interval.FAST)
def stopped_ordering_keys() -> int:
    def describe(count: int, latest: int) -> Alert:
        letter = DeadLetter.objects.get(pk=latest)
        return Alert(
            "ordering_key_stopped",
            f"Ordering keys of {letter.task} have stopped behind a dead job: {count}",
            count,
            as_aware(letter.died_at),
            link("deadletter_change", latest) if count == 1 else link("pause_changelist"),
            task=letter.task,
            queue=letter.queue,
            job_id=letter.job_id,
            attempt=Job.objects.values_list("attempts", flat=True).get(pk=letter.job_id),
            category=letter.category,
            owner=letter.owner,
        )

    rows = waits.stopping_letters().values_list("task").annotate(n=Count("*"), latest=Max("pk"))
    problems = {task: partial(describe, count, latest) for task, count, latest in rows}
    return store_due("ordering", problems, config().ALERT_DIGEST_INTERVAL)


@detector("long_pause", interval=Interval.SLOW)
def long_pauses() -> int:
    def describe(key: Key) -> Alert:
        name, is_task = name_of(key), key.scope == "task"
        what = "A breaker of" if key.kind == Key.Kind.LIMIT else f"The {key.scope}"
        waiting = sum(p.waiting for p in waits.holds() if (p.key.kind, p.name) == (key.kind, name))
        return Alert(
            "long_pause",
            f"{what} {name} is still paused ({waiting} waiting)",
            waiting,
            datetime.fromtimestamp(key.paused_at or 0, UTC),
            link("pause_changelist"),
            task=name if is_task else "",
            queue=name if key.scope == "queue" else "",
            owner=find_definition(name).policy.owner if is_task else "",
        )

    old = pauses.in_force().filter(paused_at__lt=db.now() - config().ALERT_PAUSE_AGE)
    # The subject includes the time, so a later pause alerts anew. A task's breakers share one.
    since = {
        key: "" if key.kind == Key.Kind.LIMIT else key.paused_at
        for key in old
        if not _has_limit(key)
    }
    problems = {f"{k.kind} {name_of(k)} {at}": partial(describe, k) for k, at in since.items()}
    return store_due("pause", problems, DAY)


def _has_limit(key: Key) -> bool:
    """Return whether a hold is an outage that `OUTAGE_LIMIT` bounds, with an alert of its own."""
    return key.kind in BREAKERS and not breaker_of(key).threshold
