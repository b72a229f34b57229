"""Samples of each task's queued and blocked jobs, of which each period keeps the largest."""

from collections import defaultdict

from ..models import BacklogPeak
from . import db
from .activity import SHORTEST, SPANS
from .db import JOB

_TABLE = BacklogPeak._meta.db_table


def sample() -> bool:
    """
    Count the backlog, unless the shortest period has a sample. Return whether it counted.

    It takes no lock. Workers that sample at the same moment store nearly the same counts.
    """
    now = db.now()
    starts = {span.seconds: span.start_of(now) for span in SPANS.values()}
    current = BacklogPeak.objects.filter(seconds__in=starts, start__in=starts.values())
    peaks = {row.seconds: row.by_task for row in current if row.start == starts[row.seconds]}
    if SHORTEST.seconds in peaks:
        return False
    counted, rows = _count(), []
    for span in SPANS.values():
        start, peak = starts[span.seconds], peaks.get(span.seconds, {})
        peak |= {task: max(size, peak.get(task, size)) for task, size in counted.items()}
        expiry = start + span.kept_for
        rows.append({"seconds": span.seconds, "start": start, "expiry": expiry, "by_task": peak})
    sql = db.dialect()
    values = sql.rows(seconds="integer", start="bigint", expiry="bigint", by_task="jsonb")
    db.query(
        f"""INSERT INTO {_TABLE} (seconds, start, expires_at, by_task)
            SELECT seconds, start, {sql.from_epoch("expiry")}, by_task FROM {values} WHERE true
            ON CONFLICT (seconds, start) DO UPDATE SET by_task = excluded.by_task""",
        rows=rows,
    )
    return True


def _count() -> dict[str, list[int]]:
    """Return by task the size of its backlog, and how many of those jobs are blocked."""
    sql = db.dialect()
    # Each state is counted by itself, from its partial index.
    by_state = (
        f"""SELECT task, '{state}', count(*) FROM {JOB} {sql.indexed_by(f"deadletter_job_{state}")}
            WHERE state = '{state}' GROUP BY task"""
        for state in ("queued", "blocked")
    )
    counted: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for task, state, count in db.query(" UNION ALL ".join(by_state)):
        counted[task][0] += count
        counted[task][1] += count if state == "blocked" else 0
    return counted
