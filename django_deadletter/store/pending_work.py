"""One statement that says what maintenance has to do, so that an idle worker asks nothing else."""

import math
from collections.abc import Collection
from typing import NamedTuple

from ..models import AlertDelivery, BulkDecision, CounterBatch, Replay
from . import claims, db, gate, leases, schedules, waiting


class PendingWork(NamedTuple):
    # For each maintenance service by name, the seconds until it has work.
    waits: dict[str, float]
    has_queued: bool
    has_deliveries: bool


def read(queues: Collection[str]) -> PendingWork:
    [(*seconds, has_queued, has_deliveries)] = db.query(
        f"""SELECT
            CASE WHEN EXISTS ({leases.lost_sql()}) THEN 0 END,
            ({claims.next_due_sql()}),
            ({waiting.next_due_sql()}),
            ({gate.next_check_sql()}),
            CASE WHEN EXISTS (
                SELECT 1 FROM {Replay._meta.db_table} WHERE finished_at IS NULL
            ) OR EXISTS (
                SELECT 1 FROM {BulkDecision._meta.db_table} WHERE finished_at IS NULL
            ) THEN 0 END,
            (SELECT CASE WHEN count(*) > 1 OR count(added_at) > 0 THEN 0 END FROM (
                SELECT added_at FROM {CounterBatch._meta.db_table} ORDER BY id LIMIT 2
            ) AS oldest),
            ({schedules.next_due_sql()}),
            ({claims.peek_sql(queues)}) IS NOT NULL,
            EXISTS (SELECT 1 FROM {AlertDelivery._meta.db_table})""",
        rows=db.queue_rows(queues),
    )
    services = "reaped", "promoted", "woken", "admitted", "replayed", "folded", "ticked"
    waits = (math.inf if wait is None else float(wait) for wait in seconds)
    return PendingWork(
        dict(zip(services, waits, strict=True)), bool(has_queued), bool(has_deliveries)
    )
