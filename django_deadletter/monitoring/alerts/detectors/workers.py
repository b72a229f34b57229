"""Alerts about work that the workers are not getting done."""

from datetime import UTC, datetime
from functools import partial

from django.db.models import F

from ....core.conf import config
from ....models import (
    Schedule,
)
from ... import health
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
