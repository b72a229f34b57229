"""The waiting jobs that only a person can move, because an open dead letter holds them."""

from collections.abc import Collection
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


@db.for_large_joins(parallel=False)
def by_task_and_queue() -> list[Held]:
    rows = db.query(
        f"""SELECT task, queue, count(*), min(id), {db.dialect().age("min(since)")}
            FROM {_held()} GROUP BY task, queue"""
    )
    return [Held(*row) for row in rows]


@db.for_large_joins(parallel=False)
def among(job_ids: Collection[int]) -> set[int]:
    """Return those of these jobs that are held."""
    return {pk for (pk,) in db.query(f"SELECT id FROM {_held()}")}.intersection(job_ids)


def _held() -> str:
    """Return a table of the held parents and undo jobs. It reads no job that merely waits."""
    letters = f"{LETTER} AS letter {db.dialect().indexed_by('deadletter_letter_state')}"
    # While no job waits for another, no dead letter has to be read.
    first = f"SELECT waits_for FROM {JOB} WHERE waits_for IS NOT NULL ORDER BY waits_for LIMIT 1"
    may_hold = f"letter.state = 'open' AND ({first}) IS NOT NULL"
    return f"""(
        SELECT job.id, job.task, job.queue, since FROM (
            SELECT gather_id, min(died_at) AS since
            FROM {letters} {_look_up(MEMBER, "member", "job_id", "letter.job_id")}
            WHERE {may_hold} GROUP BY gather_id
        ) AS dead {_look_up(EFFECT, "gather", "id", "dead.gather_id")}
            {_look_up(JOB, "job", "id", "gather.job_id")}
        WHERE NOT accepts_dead AND job.waits_in = gather.id
        UNION ALL
        SELECT job.id, job.task, job.queue, died_at
        FROM {letters} {_look_up(JOB, "job", "waits_for", "letter.job_id")}
        WHERE {may_hold} AND job.waits_in IS NULL
    ) AS held"""


def _look_up(table: str, alias: str, column: str, value: str) -> str:
    """
    Return a join that looks each value up by itself.

    After an outage the statistics still say that dead letters are few, and a plain join would read
    all of one table for each row of the other.
    """
    if db.dialect() is db.SQLITE:
        return f"CROSS JOIN {table} AS {alias} ON {alias}.{column} = {value}"
    rows = f"SELECT * FROM {table} WHERE {column} = {value} OFFSET 0"
    return f"CROSS JOIN LATERAL ({rows}) AS {alias}"
