"""The settings and prepared statements of a PostgreSQL session. A pooler's sessions get neither."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any

from django.db import Error

# A connection that lasts for one request would only pay for preparing.
_WORTH_PREPARING = 20
# A cursor holds on to its parameters and its rows, so it is kept only after small ones.
_KEPT_ROWS, _KEPT_CHARACTERS = 100, 100_000
_DEDICATED_SETTINGS = {
    "default_transaction_isolation": "'read committed'",
    # A plan that was made for an empty table has to serve when it holds millions.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
}


class Prepare(Enum):
    """Where the server keeps the plan of a frequent statement. The statement has to return rows."""

    # For a statement that reads no table, so that any plan will do.
    ALWAYS = auto()
    # For one whose plan needs `_DEDICATED_SETTINGS`.
    IF_DEDICATED = auto()


@dataclass
class _Session:
    writes: int = 0
    prepares: bool = False
    is_dedicated: bool = False
    # For a dedicated session, the driver's cursor that last ran each prepared statement.
    cursors: dict[str, Any] = field(default_factory=dict)


def is_direct(db: Any) -> bool:
    """
    Return whether the connection reaches PostgreSQL without a pooler in between.

    A pooler gives itself away by making up the process id that it reports.
    """
    if db.vendor != "postgresql":
        return False
    db.ensure_connection()
    # The driver's own cursor never shows in a project's count of queries.
    with db.wrap_database_errors, db.connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] == db.connection.info.backend_pid)


def end_statements_with_their_client(connection: Any, **kwargs: Any) -> None:
    """Have the server end a killed process's query, which would run on with its locks."""
    if is_direct(connection):
        with suppress(Error), connection.cursor() as cursor:  # A server on Windows refuses.
            cursor.execute("SET client_connection_check_interval = 1000")


def dedicate(db: Any, timeouts: Mapping[str, int]) -> None:
    """Configure a connection that runs only our statements, so that no transaction has to."""
    if is_direct(db) and (session := _session(db)):
        settings = {**_DEDICATED_SETTINGS, **timeouts}
        with db.cursor() as cursor:
            for name, value in settings.items():
                cursor.execute(f"SET {name} = {value}")
        db.connection.isolation_level = None
        # With `server_side_binding`, every plan would be generic, and blind to partial indexes.
        db.connection.cursor_factory = db.Database.ClientCursor
        session.prepares, session.is_dedicated = _may_prepare(db), True


def is_dedicated(db: Any) -> bool:
    return bool((session := _session(db)) and session.is_dedicated)


def run_if_dedicated(db: Any, sql: str, params: dict[str, Any]) -> list[Any] | None:
    """
    Run a prepared statement on a dedicated session and return its rows, or else return None.

    The statement's cursor is used again, which takes a third of the CPU time of a new one.
    """
    session = _session(db)
    if not (session and session.is_dedicated and session.prepares) or _is_observed(db):
        return None
    # psycopg keeps a cursor's converters only while it is given the very same string.
    sql = sys.intern(sql)
    with db.wrap_database_errors:
        cursor = session.cursors.pop(sql, None) or _cursor_class()(db.connection)
        cursor.execute(sql, params)
        rows: list[Any] = cursor.fetchall() if cursor.pgresult.nfields else []
    texts = (value for value in params.values() if isinstance(value, str))
    if len(rows) <= _KEPT_ROWS and sum(map(len, texts)) <= _KEPT_CHARACTERS:
        session.cursors[sql] = cursor
    return rows


def preparing_cursor(db: Any) -> Any:
    """Return Django's cursor on a project's connection, set to prepare where that is safe."""
    wrapper = db.cursor()
    if session := _session(db):
        session.writes += 1
        if session.writes == _WORTH_PREPARING and not session.prepares and not db.needs_rollback:
            is_safe = _may_prepare(db) and notices_discards(db.Database.__version__)
            session.prepares = is_safe and is_direct(db)
        if session.prepares and not _is_observed(db):
            wrapper.cursor = _cursor_class()(db.connection)
    return wrapper


def _is_observed(db: Any) -> bool:
    # A wrapper may put a statement before ours, and two cannot be prepared as one. In the query
    # log of Django 5.2, a prepared statement has no text.
    return bool(db.execute_wrappers or db.queries_logged)


def _session(db: Any) -> _Session | None:
    """Return what is known of the connection's session, or None unless it uses psycopg 3."""
    if not hasattr(db.connection, "prepare_threshold"):
        return None
    # It is kept on the driver's connection, which a pool hands from thread to thread.
    attributes = vars(db.connection)
    return attributes.get("_deadletter") or attributes.setdefault("_deadletter", _Session())  # type: ignore[no-any-return]


def _may_prepare(db: Any) -> bool:
    return db.settings_dict["OPTIONS"].get("prepare_threshold", 0) is not None


def notices_discards(psycopg_version: str) -> bool:
    """Return whether psycopg forgets the statements that a project's DISCARD ALL has dropped."""
    return tuple(map(int, re.findall(r"\d+", psycopg_version))) >= (3, 3, 11)


@cache
def _cursor_class() -> Any:
    import psycopg

    class Preparing(psycopg.Cursor[Any]):
        def execute(self, query: Any, params: Any = None, **kwargs: Any) -> Any:
            # The threshold is set only for this call, because with one psycopg keeps the text of
            # the last 100 statements.
            driver = self.connection
            usual, driver.prepare_threshold = driver.prepare_threshold, sys.maxsize
            try:
                return super().execute(query, params, prepare=True, binary=True)
            finally:
                driver.prepare_threshold = usual

    return Preparing
