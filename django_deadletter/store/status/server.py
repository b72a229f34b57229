"""What the database says about itself: SQLite's journal, and PostgreSQL's need of vacuum."""

from typing import NamedTuple

from ...core.text import one_line
from ...models.job import FINISHED_SQL
from .. import db, task_names
from ..db import JOB


class SnapshotHolder(NamedTuple):
    """Something that keeps vacuum from removing the rows that jobs leave behind."""

    # Such as "process 12", "prepared transaction pay" or "replication slot standby".
    name: str
    # Whose it is. It never has a query's text.
    details: str
    # Its age. A slot and a standby have none, and PostgreSQL hides that of another role's session.
    seconds: float | None


def journal_mode() -> str:
    return str(db.query("PRAGMA journal_mode")[0][0])


def row_counts() -> list[tuple[str, int, int]]:
    """Return each of our tables, with its numbers of live rows and dead rows."""
    return db.query(
        """SELECT relname, n_live_tup, n_dead_tup FROM pg_stat_user_tables
           WHERE starts_with(relname, 'django_deadletter_') AND pg_table_is_visible(relid)"""
    )


def snapshot_holders(seconds: float, jobs: int = 0) -> list[SnapshotHolder]:
    """Return what has held back vacuum for this long and this many finished jobs, oldest first."""
    sql = db.dialect()
    if sql is not db.POSTGRES:
        return []
    long_ago = f"finished_at < {sql.after('-%(seconds)s')}"

    def predates(condition: str, offset: int) -> str:
        # A job's row has the id of the transaction that finished it, which dates a snapshot.
        return f"""xids >= (
            WITH RECURSIVE {task_names.table_sql(JOB, FINISHED_SQL)}, found AS (
                SELECT task, finished_at FROM names, LATERAL (
                    SELECT finished_at FROM {JOB}
                    WHERE {FINISHED_SQL} AND task = names.task AND {condition}
                    ORDER BY finished_at DESC LIMIT {offset + 1}
                ) AS latest ORDER BY finished_at DESC OFFSET {offset} LIMIT 1
            )
            SELECT age(xmin) FROM {JOB} WHERE {FINISHED_SQL} AND task = (SELECT task FROM found)
                AND finished_at = (SELECT finished_at FROM found)
            LIMIT 1
        )"""

    # A snapshot counts only in this database, or from a standby, whose session has no database.
    # A transaction that has written counts in any, because every later snapshot reaches back to it.
    holders = """
        SELECT 'process ' || pid AS name,
            concat_ws(', ', CASE WHEN datname IS NULL THEN 'a standby' END, 'user ' || usename,
                'application ' || nullif(application_name, ''), 'database ' || datname, state
            ) AS details,
            xact_start AS since, xids, xids = age(backend_xid) AS is_writer
        FROM pg_stat_activity, greatest(age(backend_xid), CASE
            WHEN datname IS NULL OR datname = current_database() THEN age(backend_xmin)
        END) AS xids
        WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
        UNION ALL
        SELECT 'prepared transaction ' || gid, 'user ' || owner || ', database ' || database,
            prepared, age(transaction), true
        FROM pg_prepared_xacts
        UNION ALL
        SELECT 'replication slot ' || slot_name, CASE WHEN active THEN 'in use' ELSE 'unused' END,
            NULL, age(xmin), false
        FROM pg_replication_slots"""
    # Of those that reach back equally far, the writer is the cause.
    statement = f"""SELECT name, details, seconds FROM (
                SELECT DISTINCT ON (xids) name, details, {sql.age("since")} AS seconds, xids
                FROM ({holders}) AS holders WHERE xids IS NOT NULL
                ORDER BY xids, is_writer IS NOT TRUE, since
            ) AS causes
            WHERE CASE WHEN coalesce(seconds > %(seconds)s, {predates(long_ago, 0)})
                THEN {predates("true", jobs - 1) if jobs else "true"} END
            ORDER BY xids DESC LIMIT 10"""
    # The planner prices the jobs of every task, and would compile for seconds.
    with db.for_large_joins(parallel=False):
        rows = db.query(statement, {"seconds": seconds})
    return [SnapshotHolder(one_line(name), one_line(details), age) for name, details, age in rows]
