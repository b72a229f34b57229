"""Alerts about work that the workers are not getting done."""

from datetime import UTC, datetime
from functools import partial

from django.db.models import F
from django.db.models.functions import Now

from ....core.conf import config
from ....core.timings import timings
from ....models import (
    Schedule,
    Watch,
)
from ....store import alerts
from ....store.status import stalls
from ... import health
from ...doctor.context import duration
from ..alert import Alert, link
from ..storing import store_due
from .base import DAY, Interval, ago, detector


@detector("stalled_queue", interval=Interval.FAST)
def stalled_queues() -> int:
    def describe(stall: health.Stall) -> Alert:
        summary = f"The queue {stall.queue} is stalled ({stall.jobs} stuck). {stall.explanation}"
        page = link("job_changelist", queue=stall.queue)
        since = ago(stall.seconds)
        return Alert("stalled_queue", summary, stall.jobs, since, page, queue=stall.queue)

    problems = {stall.queue: partial(describe, stall) for stall in health.stalled_queues()}
    return store_due("stall", problems, config().ALERT_DIGEST_INTERVAL)


@detector("overdue_job", interval=Interval.MEDIUM)
def overdue_jobs() -> int:
    """Alert about each queue where a job has waited too long for a worker, even a busy one."""

    def describe(queue: str, waits: list[stalls.LongWait]) -> Alert:
        longest, count = max(waits, key=lambda wait: wait.seconds), sum(w.jobs for w in waits)
        summary = (
            f"Jobs of the queue {queue} are overdue (at least {count}). One with priority "
            f"{longest.priority} has waited {duration(longest.seconds)} for a worker"
        )
        page = link("job_changelist", queue=queue, state__exact="queued")
        since, task = ago(longest.seconds), longest.task
        return Alert("overdue_job", summary, count, since, page, task=task, queue=queue)

    age = config().ALERT_DUE_AGE or max(3600.0, config().STALL_AFTER)
    if not (found := stalls.long_waits(age)):
        return 0
    # A queue whose stall has been told, or is about to be, needs no second alert.
    told = Watch.objects.filter(topic="stall", quiet_until__gt=Now())
    stalled = {*told.values_list("subject", flat=True), *(s.queue for s in health.stalled_queues())}
    problems = {queue: partial(describe, queue, found[queue]) for queue in found.keys() - stalled}
    return store_due("overdue", problems, config().ALERT_DIGEST_INTERVAL)


def keeps_failing(failures: int, seconds: float) -> bool:
    """Return whether a maintenance step's failures in a row are more than a passing hitch."""
    return failures >= 3 and seconds >= timings().lease


@detector("maintenance_failing", interval=Interval.FAST)
def failing_steps() -> int:
    """Alert once for all the steps that keep failing, because one locked table may stop many."""
    failing = {step: span for step, n, span in alerts.failed_steps() if keeps_failing(n, span)}

    def describe() -> Alert:
        summary = f"Maintenance steps keep failing: {', '.join(failing)}. The workers' log says why"
        since, page = ago(max(failing.values())), link("worker_changelist")
        return Alert("maintenance_failing", summary, len(failing), since, page)

    return store_due("steps", {"": describe} if failing else {}, config().ALERT_DIGEST_INTERVAL)


@detector("overdue_tick", interval=Interval.SLOW)
def overdue_ticks() -> int:
    def describe(task: str, owner: str, next_at: float) -> Alert:
        summary = f"A tick of {task} cannot be enqueued. The workers' log says why"
        since = datetime.fromtimestamp(next_at, UTC)
        page = link("schedule_changelist")
        return Alert("overdue_tick", summary, 1, since, page, task=task, owner=owner)

    # A worker saw these after they were due, so they are in the code and not about to catch up.
    overdue = Schedule.objects.filter(seen_at__gt=F("next_at") + config().STALL_AFTER)
    rows = overdue.values_list("task", "owner", "next_at")
    return store_due("tick", {row[0]: partial(describe, *row) for row in rows}, DAY)
