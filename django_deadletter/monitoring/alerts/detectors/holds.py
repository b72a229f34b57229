"""Alerts about what holds jobs back: outages, pauses and stopped ordering keys."""

from collections import defaultdict
from datetime import UTC, datetime
from functools import partial

from django.db.models import Count, Max

from ....core.conf import config
from ....models import (
    DeadLetter,
    Job,
    Key,
    Watch,
)
from ....models.base import as_aware
from ....policy.definitions import find_definition
from ....services.pausing import name_of
from ....store import db, pauses
from ... import waits
from ..alert import Alert, link
from ..storing import store_due, store_once
from .base import DAY, Interval, detector


@detector("breaker_tripped", interval=Interval.FAST)
def tripped_breakers() -> int:
    """Alert once for all of a task's new trips, because each tenant may have its own breaker."""
    trips = defaultdict(list)
    tripped = pauses.in_force().filter(kind=Key.Kind.LIMIT)
    for task, at in tripped.values_list("task", "paused_at"):
        # A watch's mark is an integer, so the times are in microseconds.
        trips[task].append(int((at or 0) * 1e6))
    if not trips:
        return 0
    reported = dict(Watch.objects.filter(topic="breaker").values_list("subject", "mark"))
    raised = 0
    for task, times in trips.items():
        seen = reported.get(task, 0)
        if new := [at for at in times if at > seen]:
            definition = find_definition(task)
            alert = Alert(
                "breaker_tripped",
                f"Breakers of {definition.name} have tripped: {len(new)}. Their jobs wait",
                len(new),
                datetime.fromtimestamp(min(new) / 1e6, UTC),
                link("pause_changelist"),
                task=definition.name,
                owner=definition.policy.owner,
            )
            raised += store_once(alert, "breaker", task, 0, seen, max(new), urgent=True)
    return raised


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
        name, is_task = name_of(key), key.kind != Key.Kind.QUEUE_PAUSE
        what = "The task" if is_task else "The queue"
        if key.kind == Key.Kind.LIMIT:
            what = "A breaker of"
        waiting = sum(p.waiting for p in waits.holds() if (p.key.kind, p.name) == (key.kind, name))
        return Alert(
            "long_pause",
            f"{what} {name} is still paused ({waiting} waiting)",
            waiting,
            datetime.fromtimestamp(key.paused_at or 0, UTC),
            link("pause_changelist"),
            task=name if is_task else "",
            queue="" if is_task else name,
            owner=find_definition(name).policy.owner if is_task else "",
        )

    old = pauses.in_force().filter(paused_at__lt=db.now() - config().ALERT_PAUSE_AGE)
    # The subject includes the time, so a later pause alerts anew. A task's breakers share one.
    since = {key: "" if key.kind == Key.Kind.LIMIT else key.paused_at for key in old}
    problems = {f"{k.kind} {name_of(k)} {at}": partial(describe, k) for k, at in since.items()}
    return store_due("pause", problems, DAY)
