"""The connection, transactions, and the few places where the two databases' SQL differs."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.transaction import atomic

from ..core.timings import timings
from ..errors import Category
from ..models.base import database
from ..policy.recognise import recognise
from .connections import postgres_session
from .connections.postgres_session import Prepare as Prepare

JOB = "django_deadletter_job"
ATTEMPT = "django_deadletter_attempt"
EFFECT = "django_deadletter_effect"
EVENT = "django_deadletter_event"
MEMBER = "django_deadletter_member"
LETTER = "django_deadletter_deadletter"
KEY = "django_deadletter_key"
WORKER = "django_deadletter_worker"
# Queries name this index, because after ANALYZE on a full queue SQLite would scan and sort instead.
QUEUED_INDEX = "deadletter_job_queued"


@dataclass(frozen=True, eq=False)
class Dialect:
    """The SQL that differs by database. Times are added as seconds, so no time zone applies."""

    now: str
    # Unlike `now`, this moves on while a statement waits for a lock.
    clock: str
    _epoch: str
    _from_epoch: str
    _size: str
    _among: str
    _matches: str
    _indexed_by: str
    _column: str
    _rows: str
    for_update: str
    skip_locked: str

    def epoch(self, time: str) -> str:
        return self._epoch.format(time)

    def from_epoch(self, seconds: str) -> str:
        return self._from_epoch.format(seconds)

    def age(self, time: str) -> str:
        return f"({self.epoch(self.now)} - {self.epoch(time)})"

    def after(self, seconds: str) -> str:
        return self.from_epoch(f"{self.epoch(self.now)} + {seconds}")

    def size(self, text: str) -> str:
        return self._size.format(text)

    def among(self, select: str) -> str:
        """Return `IN (select)`, in a form that uses an index however few rows a table has."""
        return self._among.format(select)

    def matches(self, column: str, value: str) -> str:
        """Return `column = value` for a join that has to look up each value in an index."""
        return self._matches.format(column, value)

    def indexed_by(self, index: str) -> str:
        return self._indexed_by.format(index)

    def rows(self, parameter: str = "rows", /, **types: str) -> str:
        """Return a table `v` that is read from a parameter, a batch of any size."""
        columns = (self._column.format(name=name, type=type_) for name, type_ in types.items())
        return self._rows.format(parameter=parameter, columns=", ".join(columns))


POSTGRES = Dialect(
    # now() would stand still in a caller's long transaction.
    now="statement_timestamp()",
    clock="clock_timestamp()",
    _epoch="date_part('epoch', {})",
    _from_epoch="to_timestamp({})",
    _size="octet_length({})",
    _among="= ANY(ARRAY({}))",
    # With `=`, a plan that was made for a small table may read a whole index, to merge or hash it.
    _matches="{} = ANY(ARRAY[{}])",
    _indexed_by="",
    _column="{name} {type}",
    _rows="json_to_recordset(CAST(%({parameter})s AS json)) AS v({columns})",
    for_update="FOR UPDATE",
    skip_locked="FOR NO KEY UPDATE SKIP LOCKED",
)
SQLITE = Dialect(
    now="strftime('%%Y-%%m-%%d %%H:%%M:%%f', 'now')",
    clock="'now'",
    _epoch="round((julianday({}) - 2440587.5) * 86400.0, 3)",
    _from_epoch="strftime('%%Y-%%m-%%d %%H:%%M:%%f', {}, 'unixepoch')",
    _size="length({})",
    _among="IN ({})",
    _matches="{} = {}",
    _indexed_by="INDEXED BY {}",
    _column="json_extract(value, '$.{name}') AS {name}",
    _rows="(SELECT {columns} FROM json_each(%({parameter})s)) AS v",
    # An immediate transaction already keeps every other writer out.
    for_update="",
    skip_locked="",
)


def connection() -> Any:
    return connections[database()]


def dialect() -> Dialect:
    vendor = connection().vendor
    if vendor not in ("postgresql", "sqlite"):
        raise ImproperlyConfigured(f"django-deadletter needs PostgreSQL or SQLite, not {vendor}.")
    return POSTGRES if vendor == "postgresql" else SQLITE


def query(
    sql: str,
    params: Mapping[str, Any] | None = None,
    rows: Any = None,
    prepare: Prepare | None = None,
) -> list[Any]:
    """Run one statement. `rows` is a list of dictionaries or structs for `Dialect.rows`."""
    db = connection()
    params = {**(params or {}), "rows": to_json(rows)}
    if prepare and (found := postgres_session.run_if_dedicated(db, sql, params)) is not None:
        return found
    is_always = prepare is Prepare.ALWAYS
    with postgres_session.preparing_cursor(db) if is_always else db.cursor() as cursor:
        cursor.execute(sql, params)
        # psycopg's `description` makes an object for each column, so its result is asked first.
        result = getattr(cursor, "pgresult", None)
        return cursor.fetchall() if (result.nfields if result else cursor.description) else []


def to_json(rows: Any) -> str:
    return msgspec.json.encode(rows).decode()


def keep_session(lock_timeout: float) -> None:
    """Set up this thread's connection for running only our statements."""
    postgres_session.dedicate(connection(), _timeouts(lock_timeout))


def by_id(table: str) -> str:
    """Return the condition that joins `Dialect.rows` to a table."""
    # With `+ 0` the planner expects one row, so it looks each up and reads no small table whole.
    return f"{dialect().matches(f'{table}.id', 'v.id')} AND v.id + 0 = v.id"


def queue_rows(queues: Collection[str]) -> list[dict[str, str]]:
    """Return queue names as the `rows` of a query."""
    return [{"name": name} for name in set(queues)]


def in_queues(queues: Collection[str]) -> str:
    """Return the condition that a job is in `queue_rows`. With no queues, every job is."""
    return f"queue IN (SELECT name FROM {dialect().rows(name='text')})" if queues else "true"


def now() -> float:
    """Return the database's time, in seconds since the epoch."""
    sql = dialect()
    return float(query(f"SELECT {sql.epoch(sql.now)}")[0][0])


@contextmanager
def transaction(lock_timeout: float | None = None) -> Iterator[None]:
    """Open a write transaction whose locks behave the same under any project's settings."""
    db = connection()
    if db.in_atomic_block or not db.get_autocommit():
        with atomic(using=db.alias):
            yield
    elif db.vendor == "sqlite":
        # A deferred transaction that reads and then writes fails at once if another wrote between.
        usual, db.transaction_mode = db.transaction_mode, "IMMEDIATE"
        try:
            with atomic(using=db.alias):
                yield
        finally:
            db.transaction_mode = usual
    else:
        with atomic(using=db.alias):
            if not postgres_session.is_dedicated(db):
                set_up_transaction("ISOLATION LEVEL READ COMMITTED", _timeouts(lock_timeout))
            yield


def set_up_transaction(mode: str, settings: Mapping[str, object]) -> None:
    """Give a new PostgreSQL transaction its mode and settings, in one round trip if possible."""
    statements = [f"SET TRANSACTION {mode}"]
    statements += [f"SET LOCAL {name} = {value}" for name, value in settings.items()]
    # With this option psycopg may prepare whatever it is given, which has to be one statement.
    may_prepare = connection().settings_dict["OPTIONS"].get("server_side_binding")
    for statement in statements if may_prepare else ["; ".join(statements)]:
        query(statement)


def after_commit(work: Callable[[], object]) -> None:
    """Do some work in a transaction of its own once this one has committed. A failure is logged."""

    def in_a_transaction() -> None:
        with transaction():
            work()

    connection().on_commit(in_a_transaction, robust=True)


def lock_name(name: str) -> None:
    """Keep others who lock this name waiting until the transaction ends, as SQLite does anyway."""
    if dialect() is POSTGRES:
        name = f"django_deadletter {name}"
        query("SELECT pg_advisory_xact_lock(hashtextextended(%(name)s, 0))", {"name": name})


@contextmanager
def for_large_joins(parallel: bool = True) -> Iterator[None]:
    """
    Raise `work_mem` and switch off the JIT compiler, until the transaction ends.

    PostgreSQL's defaults would join 100,000 rows on disk, and compile a query that is used once.
    Work on dead letters is not `parallel`, because its many short queries would each start helper
    processes and copy long lists of ids to them.
    """
    if dialect() is not POSTGRES:
        yield
        return
    with atomic(using=connection().alias, savepoint=False):
        alone = "" if parallel else ", set_config('max_parallel_workers_per_gather', '0', true)"
        query(f"SELECT set_config('work_mem', '64MB', true), set_config('jit', 'off', true){alone}")
        yield


def limit_idling_sql() -> str:
    """Return an expression that limits how long a project's transaction may idle with our locks."""
    ((name, value),) = _timeouts(None).items()
    return f"set_config('{name}', '{value}', true)"


def _timeouts(lock_timeout: float | None) -> dict[str, int]:
    # The idle time-out frees our row locks if this process freezes or its host vanishes.
    idle = timings().idle_transaction_timeout
    timeouts = {"idle_in_transaction_session_timeout": int(idle * 1000)}
    if lock_timeout:
        timeouts["lock_timeout"] = int(lock_timeout * 1000) + 1
    return timeouts


def in_transaction() -> bool:
    """Return whether a transaction is open, other than one that a `TestCase` opened."""
    db = connection()
    if db.in_atomic_block:
        return not all(block._from_testcase for block in db.atomic_blocks)
    return db.connection is not None and not db.get_autocommit()


class Refusal(StrEnum):
    """Why a database that can be reached takes no writes. The values are failures' reasons."""

    FULL = "database_full"
    READ_ONLY = "database_read_only"

    @property
    def explanation(self) -> str:
        is_full = self is Refusal.FULL
        return "The database's disk is full." if is_full else "The database is read-only."


def refusal_in(error: BaseException) -> Refusal | None:
    """Return the refusal that an error stands for, if any. Its write was certainly not made."""
    # On a full disk, SQLite cannot even open a database that is in WAL mode.
    if getattr(error.__cause__, "sqlite_errorname", None) == "SQLITE_IOERR_SHMSIZE":
        return Refusal.FULL
    known = recognise(error)
    return next((each for each in Refusal if known and known.reason == each), None)


def is_outage(error: Exception) -> bool:
    """Return whether the database is down, busy, full or read-only, and no statement is wrong."""
    known = recognise(error)
    return (known is not None and known.category == Category.TRANSIENT) or bool(refusal_in(error))
