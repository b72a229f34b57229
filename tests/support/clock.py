"""Scaled time: the stored times move back, so that the engine finds that time has passed."""

from datetime import timedelta

from django.db.models import F, Min

from django_deadletter.models import Job, Key
from django_deadletter.store import claims, db, gate, outcomes
from django_deadletter.store.gate.rules import breaker_of
from django_deadletter.store.picking.picker import Picker
from tests.support import inline


def pass_time(seconds):
    back = timedelta(seconds=seconds)
    Job.objects.filter(state="scheduled").update(
        run_at=F("run_at") - back, window_since=F("window_since") - back
    )
    Job.objects.exclude(expires_at=None).update(expires_at=F("expires_at") - seconds)
    for key in Key.objects.all():
        for name in "paused_at", "paused_until", "check_at":
            setattr(key, name, getattr(key, name) and getattr(key, name) - seconds)
        key.starts = [[until - seconds, count] for until, count in key.starts]
        if key.breaker:
            breaker = breaker_of(key)
            times = {name: getattr(breaker.state, name) for name in ("began_at", "failed_at")}
            breaker._change(**{name: at and at - seconds for name, at in times.items()})
            key.breaker = breaker.row.breaker
        key.save()


def work_for(seconds, slots=2):
    """Be a worker for so long. Each batch of `slots` jobs is claimed, run and then recorded."""
    picker = Picker(for_worker=True)
    while True:
        claims.promote(), gate.check_due()
        admitted, _, claimed = claims.take("inline", (), slots, range(100), picker)
        outcomes.record([o for o in map(inline.execute, admitted) if not o.is_recorded])
        if claimed:
            continue
        if (wait := _until_next_event()) > seconds:
            return pass_time(seconds)
        pass_time(wait)
        seconds -= wait


def _until_next_event():
    due = db.query(claims.next_due_sql())[0][0]
    check = Key.objects.aggregate(at=Min("check_at"))["at"]
    waits = [due, None if check is None else check - db.now()]
    return max(min((wait for wait in waits if wait is not None), default=float("inf")), 0) + 0.002
