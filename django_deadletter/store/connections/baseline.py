"""A connection's state before a job, so that nothing the job leaves reaches the next one."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from django.db import Error
from django.utils.functional import cached_property

from . import read_only, session_changes
from .lifecycle import cut_if_silent

# These attributes describe the open connection and its transaction, so an old value would be false.
_BOOKKEEPING = {
    *("connection", "autocommit", "errors_occurred", "close_at", "closed_in_transaction"),
    *("health_check_enabled", "health_check_done", "_named_cursor_idx", "_thread_sharing_count"),
    *("in_atomic_block", "atomic_blocks", "savepoint_ids", "savepoint_state", "commit_on_exit"),
    *("needs_rollback", "rollback_exc", "run_on_commit", "run_commit_hooks_on_set_autocommit_on"),
    "search_path_set_schemas",  # The path that django-tenants last sent.
}
# The settings that say where a connection leads. Others, such as a rotated password, may change.
_DESTINATION = ("NAME", "HOST", "PORT", "OPTIONS")
_ABSENT = object()
# The project's own functions that are allowed side effects.
_VOLATILE_FUNCTIONS = """
    SELECT COALESCE(array_agg(lower(proname)), '{}')
    FROM pg_proc JOIN pg_language ON pg_language.oid = prolang
    WHERE lower(proname) = ANY(%s) AND provolatile = 'v' AND lanname NOT IN ('c', 'internal')
        AND pronamespace <> 'pg_catalog'::regnamespace
"""
# A scope is a role and a search path, which decide what a table's name means and who may use it.
_READ_SCOPE = "SELECT current_setting('role'), current_setting('search_path')"
_SET_SCOPE = "SELECT set_config('role', %s, true), set_config('search_path', %s, true)"


def in_usual_scope(db: Any) -> AbstractContextManager[None]:
    """Set aside, within a job's transaction, the role, search path and tenant that it chose."""
    state = getattr(db, "_deadletter_state", None)
    return state.in_usual_scope() if state and db.vendor == "postgresql" else nullcontext()


class Session(NamedTuple):
    """An open PostgreSQL connection, and what was noted as it opened."""

    driver: Any
    scope: tuple[str, str]
    cursor_class: Any


class ConnectionState:
    """
    Watches one thread's connection to one database, and undoes what a job does to it.

    The attributes of Django's wrapper are put back. State on the server is not: the caller closes
    the connection, which is the one reset that is complete and that repeats the project's own
    setup. Changes are noticed in the driver, so a job that makes none costs no round trip.
    """

    def __init__(self, db: Any) -> None:
        self.db = db
        # Whoever uses or cleans the connection holds this, so that no other thread takes it away.
        self.lock = threading.RLock()
        # Nothing is known about a connection that is already open.
        self._session_changed = True
        self._driver_options: tuple[Any, ...] = ()
        # The functions that were called and have yet to be looked up, and those that have been.
        self._called: set[str] = set()
        self._is_volatile: dict[str, bool] = {}
        # django-tenants sends its search path for every cursor, and can send the usual one again.
        self._has_tenants = hasattr(db, "set_tenant") and hasattr(db, "include_public_schema")
        self._usual_path = self._last_path = ""
        self._left_usual_path = False
        self._usual_scope = ("", "")
        self._cursor_class: Any = None
        self._changed_scope = False
        # Whether a job had changed where the open connection leads.
        self._is_redirected = False
        # Whether its server has refused a write, because it is read-only.
        self.was_refused = False

        db._deadletter_state = self
        db.connect = self._connect_and_watch
        if db.vendor == "sqlite":
            self._open, db.get_new_connection = db.get_new_connection, self._open_sqlite
        self._settings = _copy_of(db.settings_dict)
        self.record()

    @classmethod
    def of(cls, db: Any) -> "ConnectionState":
        return getattr(db, "_deadletter_state", None) or cls(db)

    def record(self) -> None:
        """Remember the present attributes of Django's wrapper as the ones to restore."""
        self._attributes = vars(self.db).copy()
        self._execute_wrappers = self.db.execute_wrappers.copy()
        self._changed_scope = False

    @contextmanager
    def in_usual_scope(self) -> Iterator[None]:
        """
        Switch to the scope that the connection opened with, for the length of the block.

        The job's own scope comes back afterwards, for its deferred triggers and commit hooks.
        """
        db, usual = self.db, self._attributes
        with ExitStack() as stack:
            jobs_scope = None
            # Any function may have changed it, until the server has said that it is harmless.
            if self._changed_scope or self._session_changed or self.needs_server:
                jobs_scope = self._execute(_READ_SCOPE)
            if self._has_tenants and db.tenant is not usual["tenant"]:
                jobs_scope = jobs_scope or self._execute(_READ_SCOPE)
                stack.callback(db.set_tenant, db.tenant, db.include_public_schema)
                db.set_tenant(usual["tenant"], usual["include_public_schema"])
            if jobs_scope:
                self._execute(_SET_SCOPE, self._usual_scope)
                if self._has_tenants:
                    db.search_path_set_schemas = None  # It sends the usual path itself.
            yield
            if jobs_scope:
                self._execute(_SET_SCOPE, jobs_scope)

    def _execute(self, sql: str, params: Any = None) -> Any:
        """Run SQL on the driver's cursor, which project wrappers and django-tenants do not see."""
        with self.db.wrap_database_errors, self.db.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchone()

    def restore_wrapper(self) -> None:
        """Put back the attributes, execute wrappers and settings of Django's wrapper."""
        db, usual = self.db, self._attributes
        if vars(db) != usual:
            changed = _differences(vars(db), usual)
            restored = {name: changed[name] for name in changed if self._should_restore(name)}
            _assign(vars(db), restored)
            self._left_usual_path |= self._has_tenants and "tenant" in changed
        db.execute_wrappers[:] = self._execute_wrappers
        if self._destination_changed():
            db.settings_dict.update(_copy_of(self._settings))
        if self._left_usual_path:
            # This also empties the caches that depend on the tenant.
            db.set_tenant(db.tenant, db.include_public_schema)

    @property
    def session_changed(self) -> bool:
        """Whether the open connection is known to need closing."""
        return self._session_changed or _options_of(self.db.connection) != self._driver_options

    @property
    def needs_server(self) -> bool:
        """Whether `restore_session` has a function to look up or a search path to send."""
        return bool(self._called) or self._left_usual_path

    def restore_session(self) -> bool:
        """Finish the clean-up on the server, and return whether the connection may be kept."""
        try:
            # django-tenants sends the search path when a cursor is made.
            with self.db.cursor():
                self._usual_path, self._left_usual_path = self._last_path, False
        except Error:
            return False
        self.look_up_functions()
        return not self._session_changed

    def look_up_functions(self) -> None:
        """Ask the server whether any function that was called may have changed the session."""
        if not (called := list(self._called)):
            return
        try:
            with cut_if_silent(self.db):
                (volatile,) = self._execute(_VOLATILE_FUNCTIONS, [called])
            self._is_volatile |= {name: name in volatile for name in called}
            self._session_changed |= bool(volatile)
        except Error:
            self._session_changed = True
        self._called.clear()

    @property
    def is_as_opened(self) -> bool:
        """Whether a new connection is known to be as good as the open one."""
        return not self.session_changed and not self._called

    @property
    def session(self) -> Session:
        return Session(self.db.connection, self._usual_scope, self._cursor_class)

    def adopt(self, session: Session) -> bool:
        """
        Go on with the clean connection of another thread, or return False.

        The project's `connection_created` receivers have set up its session. They may set up
        Django's wrapper too, so one that has never connected has to do that itself.
        """
        db = self.db
        is_unused = db.autocommit and not db.closed_in_transaction and not db.needs_rollback
        if not self._cursor_class or not is_unused or self._destination_changed():
            return False
        db.connection, self._usual_scope, self._cursor_class = session
        db.errors_occurred = self._is_redirected = self.was_refused = False
        self._cursor_class.state = self
        self._session_changed, self._left_usual_path = False, self._has_tenants
        self._driver_options = _options_of(db.connection)
        return True

    def _should_restore(self, attribute: str) -> bool:
        is_cached = isinstance(getattr(type(self.db), attribute, None), cached_property)
        return not is_cached and attribute not in _BOOKKEEPING

    def _destination_changed(self) -> bool:
        now, usual = self.db.settings_dict, self._settings
        return now != usual and any(now.get(name) != usual.get(name) for name in _DESTINATION)

    def _connect_and_watch(self) -> None:
        """Connect, and keep whatever the project sets up while connecting, even during a job."""
        db = self.db
        attributes, wrappers = vars(db).copy(), db.execute_wrappers.copy()
        destination_changed = self._is_redirected = self._destination_changed()
        self.was_refused = False
        try:
            type(db).connect(db)
        finally:
            _assign(self._attributes, _differences(attributes, vars(db)))
            self._execute_wrappers = [
                each
                for each in db.execute_wrappers
                if each in self._execute_wrappers or each not in wrappers
            ]
            # A receiver that raises leaves the connection open, unwatched and half set up.
            self._session_changed = True
        if not destination_changed:
            self._settings = _copy_of(db.settings_dict)
        self._session_changed, self._left_usual_path = destination_changed, self._has_tenants
        self._driver_options = _options_of(db.connection)
        if db.vendor == "postgresql":
            self._usual_scope = self._execute(_READ_SCOPE)
            usual = db.connection.cursor_factory or db.Database.extensions.cursor
            self._cursor_class = _reporting_cursor(usual, self)
            db.connection.cursor_factory = self._cursor_class

    def _inspect_statement(self, sql: str) -> None:
        if sql in (_READ_SCOPE, _SET_SCOPE):
            return
        if self._has_tenants and sql.startswith("SET search_path = ") and ";" not in sql:
            self._last_path = sql
            self._left_usual_path |= sql != self._usual_path
        elif session_changes.changes_session(sql):
            self._session_changed = True
        else:
            self._changed_scope |= session_changes.changes_scope(sql)
            for name in session_changes.functions_called(sql):
                if name not in self._is_volatile:
                    self._called.add(name)
                elif self._is_volatile[name]:
                    self._session_changed = True

    def _inspect_error(self, error: Exception) -> None:
        """Note that a read-only server has refused a write, even if the job catches the error."""
        if (getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)) != "25006":
            return
        driver = self.db.connection
        if driver is None or not read_only.is_read_only(driver):
            return
        # A job may have made its own session read-only, or pointed it at a replica.
        may_be_jobs_doing = self.session_changed and not read_only.is_on_standby(driver)
        if not may_be_jobs_doing and not self._is_redirected:
            read_only.blame_server(error, self.db.alias)
        self.was_refused = True

    def _open_sqlite(self, parameters: dict[str, Any]) -> Any:
        """Open a connection and watch it at once, so that a project's own authorizer wins."""
        driver = self._open(parameters)
        driver.set_authorizer(self._inspect_sqlite_action)
        return driver

    def _inspect_sqlite_action(self, action: int, _: Any, value: Any, schema: Any, __: Any) -> int:
        if (
            action in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH)
            or (action == sqlite3.SQLITE_PRAGMA and value is not None)
            or (action == sqlite3.SQLITE_INSERT and schema == "temp")
        ):
            self._session_changed = True
        return sqlite3.SQLITE_OK


def _reporting_cursor(base: Any, owner: ConnectionState) -> Any:
    """Return a subclass of a psycopg or psycopg2 cursor that reports each statement and error."""

    class Reporting(base):  # type: ignore[misc]
        # A thread that adopts the connection puts its own here.
        state = owner

        def execute(self, query: Any, *args: Any, **kwargs: Any) -> Any:
            return self._report(_text_of(query, self), super().execute, query, *args, **kwargs)

        def executemany(self, query: Any, *args: Any, **kwargs: Any) -> Any:
            return self._report(_text_of(query, self), super().executemany, query, *args, **kwargs)

        def callproc(self, name: Any, *args: Any, **kwargs: Any) -> Any:
            sql = f"SELECT {_text_of(name, self)}()"
            return self._report(sql, super().callproc, name, *args, **kwargs)

        def _report(self, sql: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self.state._inspect_statement(sql)
            try:
                return run(*args, **kwargs)
            except Exception as error:
                self.state._inspect_error(error)
                raise

    return Reporting


def _text_of(query: Any, cursor: Any) -> str:
    if isinstance(query, str):
        return query
    if isinstance(query, bytes):
        return query.decode(errors="replace")
    if hasattr(query, "as_string"):
        return str(query.as_string(cursor))
    return " ".join(getattr(query, "strings", ()))  # A template string, from Python 3.14.


def _options_of(driver: Any) -> tuple[Any, ...]:
    """Return what the driver applies to each transaction that it begins."""
    return getattr(driver, "isolation_level", None), getattr(driver, "read_only", None)


def _copy_of(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: {**value} if name == "OPTIONS" else value for name, value in settings.items()}


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    pairs = ((name, new.get(name, _ABSENT)) for name in old.keys() | new.keys())
    return {name: value for name, value in pairs if value is not old.get(name, _ABSENT)}


def _assign(target: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is _ABSENT:
            target.pop(name, None)
        else:
            target[name] = value
