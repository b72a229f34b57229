"""Letting time pass in a test. The stored times move back, as the database's clock cannot move."""

import math
from datetime import timedelta

from django.db.models import F, Min, QuerySet

from ..models import Effect, Event, Job, Key, Replay
from ..models.base import as_aware
from ..models.key import BREAKERS
from ..store import db
from ..store.gate.rules import breaker_of

# SQLite rounds times to the millisecond.
_MARGIN = 0.002


def pass_time(seconds: float) -> None:
    """Make it so much later for every delay, wait, window, limit and pause."""
    seconds += _MARGIN
    back = timedelta(seconds=seconds)
    Job.objects.filter(state__in=[Job.State.SCHEDULED, Job.State.WAITING]).update(
        run_at=F("run_at") - back, window_since=F("window_since") - back
    )
    # The latest time of a debounced job follows from these.
    Job.objects.filter(unique_digest__isnull=False, order_digest__gt="").update(
        enqueued_at=F("enqueued_at") - back, scheduled_at=F("scheduled_at") - back
    )
    Job.objects.exclude(expires_at=None).update(
        expires_at=F("expires_at") - seconds, state_changed_at=F("state_changed_at") - back
    )
    Effect.objects.filter(state=Effect.State.WAITING).update(due_at=F("due_at") - seconds)
    Effect.objects.update(started_at=F("started_at") - back)
    Event.objects.update(sent_at=F("sent_at") - back)
    Replay.objects.filter(finished_at=None).update(start_at=F("start_at") - back)
    for key in Key.objects.exclude(kind__in=[Key.Kind.IDEMPOTENCY, Key.Kind.ORDERING]):
        key.paused_at = key.paused_at and key.paused_at - seconds
        key.paused_until = key.paused_until and key.paused_until - seconds
        key.starts = [[until - seconds, count] for until, count in key.starts]
        if key.kind in BREAKERS and key.breaker:
            key.breaker = breaker_of(key).state.earlier_by(seconds)
        key.save()
    Key.objects.exclude(check_at=None).update(check_at=F("check_at") - seconds)


def seconds_to_next(jobs: QuerySet[Job]) -> float:
    """Return the seconds until one of these jobs or a replay may be able to go on."""
    now = db.now()
    scheduled = jobs.filter(state=Job.State.SCHEDULED).aggregate(at=Min("run_at"))["at"]
    replays = Replay.objects.filter(finished_at=None).values_list("start_at", flat=True)
    times = [as_aware(moment).timestamp() for moment in (scheduled, *replays) if moment]
    waits = Effect.objects.filter(pk__in=jobs.values("waits_in"))
    times += filter(None, waits.values_list("due_at", flat=True))
    for key in Key.objects.filter(pk__in=jobs.values("blocked_on")):
        times += [key.paused_until or 0, *(until for until, _ in key.starts)]
        if key.kind in BREAKERS:
            times.append(breaker_of(key).opens_at(now))
    return min((time - now for time in times if time > now), default=math.inf)
