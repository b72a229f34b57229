"""What the database says about itself: SQLite's journal, and PostgreSQL's need of vacuum."""

from .. import db


def journal_mode() -> str:
    return str(db.query("PRAGMA journal_mode")[0][0])


def row_counts() -> list[tuple[str, int, int]]:
    """Return each of our tables, with its numbers of live rows and dead rows."""
    return db.query(
        """SELECT relname, n_live_tup, n_dead_tup FROM pg_stat_user_tables
           WHERE starts_with(relname, 'django_deadletter_') AND pg_table_is_visible(relid)"""
    )


def long_transactions(seconds: float) -> list[tuple[int, str, float]]:
    """Return the process id, state and age of the transactions that hold back vacuum."""
    age = db.POSTGRES.age("xact_start")
    return db.query(
        f"""SELECT pid, state, {age} FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend'
                AND pid <> pg_backend_pid() AND COALESCE(backend_xmin, backend_xid) IS NOT NULL
                AND query !~* '^ *vacuum' AND {age} > %(seconds)s
            ORDER BY xact_start LIMIT 10""",
        {"seconds": seconds},
    )
