"""A worker in scaled time."""

from django.db.models import Min

from django_deadletter.maintenance.waker import Waker
from django_deadletter.models import Key
from django_deadletter.store import claims, db, gate, outcomes, waiting
from django_deadletter.store.picking.picker import Picker
from django_deadletter.testing.clock import pass_time
from tests.support import inline


def work_for(seconds, slots=2):
    """
    Be a worker for so long. Each batch of `slots` jobs is claimed, run and then recorded.

    The real time that this takes passes too, so stop well short of a moment that must not come.
    """
    picker = Picker(for_worker=True)
    while True:
        claims.promote(), Waker().run(), gate.check_due()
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
    waits = [due, waiting.seconds_to_next(), None if check is None else check - db.now()]
    return max(min((wait for wait in waits if wait is not None), default=float("inf")), 0)
