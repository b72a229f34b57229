"""Writing and reading how far jobs have come."""

from collections.abc import Collection
from dataclasses import dataclass

from ..core.records import Claim
from ..models import Job, JobProgress
from . import db
from .db import JOB
from .sets import id_set

TABLE = JobProgress._meta.db_table


@dataclass(frozen=True)
class Progress:
    """What `get_progress()` returns. Whole numbers are ints."""

    done: float
    total: float | None
    note: str

    @property
    def percent(self) -> int | None:
        """From 0 to 100, or None without a total. It is rounded down, so that 100 means all."""
        if self.total is None:
            return None
        return 100 if self.done >= self.total else int(100 * self.done // self.total)

    def __str__(self) -> str:
        counts = " / ".join(f"{count:,}" for count in (self.done, self.total) if count is not None)
        return f"{counts}: {self.note}" if self.note else counts


def write(claim: Claim, done: float, total: float | None, note: str) -> bool:
    """
    Store a job's progress, and return False if the claim no longer holds.

    It does not lock the job, because the handler's own transaction may have. So a write that began
    just before its claim was lost can end after the next claim's, and its time keeps it out.
    """
    written = db.query(
        f"""INSERT INTO {TABLE} (job_id, done, total, note, written_at)
            SELECT id, %(done)s, CAST(%(total)s AS float8), %(note)s, {db.dialect().now} FROM {JOB}
            WHERE id = %(id)s AND token = %(token)s AND erased_at IS NULL
            ON CONFLICT (job_id) DO UPDATE SET done = excluded.done, total = excluded.total,
                note = excluded.note, written_at = excluded.written_at
            WHERE {TABLE}.written_at <= excluded.written_at RETURNING 1""",
        {"id": claim.id, "token": claim.token, "done": done, "total": total, "note": note},
    )
    return bool(written)


def of_jobs(job_ids: Collection[int]) -> dict[int, Progress]:
    """Return by job the progress of those that have any."""
    kept = Job.objects.filter(pk__in=id_set(job_ids)).values("pk")
    rows = JobProgress.objects.filter(pk__in=kept).values_list("pk", "done", "total", "note")
    return {
        pk: Progress(_plain(done), None if total is None else _plain(total), note)
        for pk, done, total, note in rows
    }


def _plain(count: float) -> float:
    return int(count) if count.is_integer() else count
