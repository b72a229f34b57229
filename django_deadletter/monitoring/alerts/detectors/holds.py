"""Alerts about what holds jobs back: pauses, stopped ordering keys, dead members, deadlocks."""

from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from operator import attrgetter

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
from ....store.status import deadlocks, held
from ... import waits
from ..alert import Alert, link
from ..storing import store_due
from .base import DAY, Interval, ago, detector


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


@detector("waiting_for_person", interval=Interval.MEDIUM)
def jobs_waiting_for_a_person() -> int:
    def describe(task: str, by_queue: list[held.Held]) -> Alert:
        count, first = sum(each.jobs for each in by_queue), min(by_queue, key=attrgetter("first"))
        return Alert(
            "waiting_for_person",
            f"Jobs of {task} wait for a person, behind a dead member or undo job: {count}",
            count,
            ago(max(each.seconds for each in by_queue)),
            link("job_change", first.first),
            task=task,
            queue=first.queue,
            job_id=first.first,
            owner=find_definition(task).policy.owner,
        )

    by_task = groupby(sorted(held.by_task_and_queue()), attrgetter("task"))
    problems = {task: partial(describe, task, list(rows)) for task, rows in by_task}
    stuck = deadlocks.parents_by_task().items()
    problems |= {f"deadlock {task}": partial(_describe_deadlock, ids) for task, ids in stuck}
    return store_due("person", problems, config().ALERT_DIGEST_INTERVAL)


def _describe_deadlock(job_ids: list[int]) -> Alert:
    first = Job.objects.only("task", "queue", "state_changed_at").get(pk=job_ids[0])
    return Alert(
        "waiting_for_person",
        f"Jobs of {first.task} wait for a person, because their members need keys that waiting "
        f"parents hold: {len(job_ids)}",
        len(job_ids),
        as_aware(first.state_changed_at),
        link("job_change", first.pk),
        task=first.task,
        queue=first.queue,
        job_id=first.pk,
        owner=find_definition(first.task).policy.owner,
    )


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
