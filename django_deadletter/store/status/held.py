"""The waiting jobs that only a person can move, because an open dead letter holds them."""

from typing import NamedTuple

from .. import db
from ..db import EFFECT, JOB, LETTER, MEMBER


class Held(NamedTuple):
    task: str
    queue: str
    jobs: int
    # The id of the first of them, and the seconds since the first of those dead letters died.
    first: int
    seconds: float


def by_task_and_queue() -> list[Held]:
    """Count the held parents and undo jobs. It starts from dead letters, and not from all waits."""
    sql = db.dialect()
    letters = f"{LETTER} AS letter {sql.indexed_by('deadletter_letter_state')}"
    rows = db.query(
        f"""SELECT task, queue, count(*), min(id), {sql.age("min(since)")} FROM (
                SELECT job.id, job.task, job.queue, since FROM (
                    SELECT gather_id, min(died_at) AS since FROM {letters} CROSS JOIN {MEMBER} AS m
                    WHERE letter.state = 'open' AND m.job_id = letter.job_id GROUP BY gather_id
                ) AS dead CROSS JOIN {EFFECT} AS gather CROSS JOIN {JOB} AS job
                WHERE {sql.matches("gather.id", "gather_id")} AND NOT accepts_dead
                    AND {sql.matches("job.id", "gather.job_id")} AND job.waits_in = gather.id
                UNION ALL
                SELECT job.id, job.task, job.queue, died_at FROM {letters} CROSS JOIN {JOB} AS job
                WHERE letter.state = 'open' AND {sql.matches("job.waits_for", "letter.job_id")}
                    AND job.waits_in IS NULL
            ) AS held GROUP BY task, queue"""
    )
    return [Held(*row) for row in rows]
