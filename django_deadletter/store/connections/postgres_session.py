"""The settings and prepared statements of a PostgreSQL session. A pooler's sessions get neither."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from django.db import Error

# A connection that lasts for one request would only pay for preparing.
_WORTH_PREPARING = 20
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


# Sessions are found by the driver's connection, which a pool hands from thread to thread.
_sessions: WeakKeyDictionary[Any, _Session] = WeakKeyDictionary()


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


def cursor(db: Any, prepare: Prepare) -> Any:
    """Return Django's cursor, set to prepare its statement where that is safe."""
    wrapper = db.cursor()
    if session := _session(db):
        session.writes += prepare is Prepare.ALWAYS
        if session.writes == _WORTH_PREPARING and not session.prepares and not db.needs_rollback:
            session.writes += 1
            is_safe = _may_prepare(db) and notices_discards(db.Database.__version__)
            session.prepares = is_safe and is_direct(db)
        # A wrapper may put a statement before ours, and two cannot be prepared as one. In the
        # query log of Django 5.2, a prepared statement has no text.
        is_observed = db.execute_wrappers or db.queries_logged
        is_wanted = session.is_dedicated or prepare is Prepare.ALWAYS
        if session.prepares and is_wanted and not is_observed:
            wrapper.cursor = _preparing_cursor()(db.connection)
    return wrapper


def _session(db: Any) -> _Session | None:
    """Return what is known of the connection's session, or None unless it uses psycopg 3."""
    if not hasattr(db.connection, "prepare_threshold"):
        return None
    return _sessions.get(db.connection) or _sessions.setdefault(db.connection, _Session())


def _may_prepare(db: Any) -> bool:
    return db.settings_dict["OPTIONS"].get("prepare_threshold", 0) is not None


def notices_discards(psycopg_version: str) -> bool:
    """Return whether psycopg forgets the statements that a project's DISCARD ALL has dropped."""
    return tuple(map(int, re.findall(r"\d+", psycopg_version))) >= (3, 3, 11)


@cache
def _preparing_cursor() -> Any:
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
