"""Alerts about the database server."""

from functools import partial

from ....core.conf import config
from ....core.timings import timings
from ....store.status import server
from ...doctor.context import duration
from ..alert import Alert
from ..storing import store_due
from .base import Interval, ago, detector

# Each job leaves at least two dead rows, so this matches the doctor's mark for a bloated table.
_MANY_JOBS = 50_000
# A younger snapshot is left alone, however many jobs pass.
_OLD_LEASES = 2


@detector("old_snapshot", interval=Interval.MEDIUM)
def old_snapshots() -> int:
    """Alert about what holds the oldest snapshot, once many jobs have finished behind it."""
    least = _OLD_LEASES * timings().lease

    def describe(holder: server.SnapshotHolder) -> Alert:
        age = f"over {duration(least)}" if holder.seconds is None else duration(holder.seconds)
        summary = (
            f"Vacuum has been held back for {age} by {holder.name} ({holder.details}), "
            f"while at least {_MANY_JOBS:,} jobs finished"
        )
        return Alert("old_snapshot", summary, 1, ago(holder.seconds or least))

    oldest = server.snapshot_holders(least, _MANY_JOBS)[:1]
    problems = {holder.name: partial(describe, holder) for holder in oldest}
    return store_due("snapshot", problems, config().ALERT_DIGEST_INTERVAL)
