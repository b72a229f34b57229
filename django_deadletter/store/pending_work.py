"""One statement that says what maintenance has to do, so that an idle worker asks nothing else."""

import math
from collections.abc import Collection
from typing import NamedTuple

from ..models import AlertDelivery, CounterBatch, Replay
from . import claims, db, gate, leases


class Agenda(NamedTuple):
    # By the name of each step, the seconds until it has work.
    waits: dict[str, float]
    has_queued: bool
    has_deliveries: bool


def read(queues: Collection[str]) -> Agenda:
    def now_if(rows: str) -> str:
        return f"CASE WHEN EXISTS ({rows}) THEN 0 END"

    waits = {
        "reaped": now_if(leases.lost_sql()),
        "promoted": claims.next_due_sql(),
        "admitted": gate.next_check_sql(),
        "replayed": now_if(f"SELECT 1 FROM {Replay._meta.db_table} WHERE finished_at IS NULL"),
        "folded": "SELECT CASE WHEN max(id) > min(id) THEN 0 END "
        f"FROM {CounterBatch._meta.db_table}",
    }
    [(*seconds, has_queued, has_deliveries)] = db.query(
        f"""SELECT {", ".join(f"({wait})" for wait in waits.values())},
            ({claims.peek_sql(queues)}) IS NOT NULL,
            EXISTS (SELECT 1 FROM {AlertDelivery._meta.db_table})""",
        rows=db.queue_rows(queues),
    )
    known = (math.inf if wait is None else float(wait) for wait in seconds)
    return Agenda(dict(zip(waits, known, strict=True)), bool(has_queued), bool(has_deliveries))
