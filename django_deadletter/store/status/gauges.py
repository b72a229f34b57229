"""The counts behind the metrics. Each query uses a state's index, so finished jobs cost nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db.models import QuerySet
from django.db.models.expressions import RawSQL
from django.db.transaction import atomic

from ...models import Effect, Job, Replay
from .. import db
from ..db import JOB, LETTER

# This is below Prometheus's default scrape time-out, so that a locked table is reported.
STATEMENT_TIMEOUT = 5


@contextmanager
def reading() -> Iterator[None]:
    """Read from one snapshot on PostgreSQL, so that a job that moves is counted once."""
    connection = db.connection()
    # On SQLite a transaction may be an immediate one, which takes the write lock.
    if db.dialect() is db.SQLITE or not connection.get_autocommit():
        yield
        return
    with atomic(using=connection.alias):
        # Statistics from the time of a backlog would have the planner scan the table long after.
        settings = {"enable_seqscan": "off", "statement_timeout": int(STATEMENT_TIMEOUT * 1000)}
        db.set_up_transaction("ISOLATION LEVEL REPEATABLE READ READ ONLY", settings)
        # The cost that forbids a scan would set off the compiler, for the tables with no index.
        with db.for_large_joins():
            yield


def jobs(state: str) -> list[tuple[str, int, float, float]]:
    """Return by queue a state's count, longest time in the state and longest past `run_at`."""
    sql = db.dialect()
    # The inner groups follow the queued jobs' index, or SQLite would sort a whole backlog.
    return db.query(
        f"""SELECT queue, CAST(sum(jobs) AS bigint), {sql.age("min(since)")}, {sql.age("min(due)")}
            FROM (
                SELECT queue, count(*) AS jobs, min(state_changed_at) AS since, min(run_at) AS due
                FROM {JOB} {sql.indexed_by(f"deadletter_job_{state}")}
                WHERE state = '{state}' GROUP BY is_brokered, queue
            ) AS parts GROUP BY queue"""
    )


def in_unfinished_state(rows: QuerySet[Job], state: str) -> QuerySet[Job]:
    """Filter jobs through a state's index, which SQLite ignores after an ANALYZE of a backlog."""
    if (sql := db.dialect()) is db.POSTGRES:
        return rows.filter(state=state)
    indexed = sql.indexed_by(f"deadletter_job_{state}")
    return rows.filter(pk__in=RawSQL(f"SELECT id FROM {JOB} {indexed} WHERE state = '{state}'", ()))


def open_letters() -> list[tuple[str, int, float]]:
    """Return by queue the number of open dead letters, and the longest since a first death."""
    return db.query(
        f"""SELECT queue, count(*), {db.dialect().age("min(created_at)")}
            FROM {LETTER} {db.dialect().indexed_by("deadletter_letter_state")}
            WHERE state = 'open' GROUP BY queue"""
    )


def effects_in_doubt() -> list[tuple[str, int]]:
    """Count by queue the started effects of open dead letters. Others may still be running."""
    return db.query(
        f"""SELECT queue, count(*) FROM (
                SELECT (
                    SELECT queue FROM {LETTER} WHERE job_id = effect.job_id AND state || '' = 'open'
                ) AS queue
                FROM {Effect._meta.db_table} AS effect
                {db.dialect().indexed_by("deadletter_effect_in_doubt")}
                WHERE state = 'started'
            ) AS started WHERE queue IS NOT NULL GROUP BY queue"""
    )


def unfinished_replays() -> list[tuple[str, int]]:
    return db.query(
        f"""SELECT state, count(*)
            FROM {Replay._meta.db_table} {db.dialect().indexed_by("deadletter_replay_unfinished")}
            WHERE finished_at IS NULL GROUP BY state"""
    )
