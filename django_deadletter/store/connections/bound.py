"""
The bound on the PostgreSQL connections that the handlers in one child have open.

A thread needs a place to connect. When none is free it takes over a connection that is idle, and
failing that it waits in line. Django's pool would not do: it needs psycopg_pool, lends a connection
for a whole job however little that uses it, and fails a job whose wait is long.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol
from weakref import WeakSet

from django.db import connections

from ...core.timings import timings
from .limits import Budget, Limit, lowest_limit, too_many_connections
from .usage import Job, Taken, TrackedConnection, close_fully, until_server_closes

logger = logging.getLogger("django_deadletter")

# How often idle connections are looked for while a thread waits, and while none does.
_TEND_SECONDS = 0.025
_TIDY_SECONDS = 1.0
# After the server has refused a connection, one more is tried at this interval.
_RETRY_SECONDS = 0.5


class Child(Protocol):
    """What the bound needs to know of the process that it is in."""

    def children(self) -> int:
        """Return how many children share the worker's bound."""

    def job_here(self) -> Job | None:
        """Return the attempt that the calling thread works for."""

    def is_in_effect(self) -> bool:
        """Return whether the calling thread is running an effect's function."""

    def before_connecting(self) -> None:
        """Open the engine's own connection, before a handler's can take its place on the server."""


@dataclass(eq=False)
class _Waiter:
    connection: TrackedConnection
    is_in_effect: bool
    since: float = field(default_factory=time.monotonic)
    has_place: threading.Event = field(default_factory=threading.Event)
    # The connection whose place it was given, unless the place was free.
    taken: Taken | None = None


@dataclass
class _Database:
    """The places for one alias."""

    alias: str
    # The references are weak, so that a connection which a project drops still closes.
    holders: WeakSet[TrackedConnection] = field(default_factory=WeakSet)
    line: list[_Waiter] = field(default_factory=list)
    # The first connection opens alone, and reads the server's limit.
    has_connected: bool = False
    limit: Limit | None = None
    # How many places the server was found to have, since it refused one in these words.
    ceiling: float = math.inf
    refusal: str = ""
    retry_at: float = 0.0
    # The places beyond the bound, for jobs that would otherwise wait for each other for ever.
    extra: int = 0
    served_at: float = 0.0


class ConnectionBound:
    def __init__(self, budget: Budget, child: Child) -> None:
        self.child = child
        self._budget = budget
        self._reset()

    def _reset(self) -> None:
        self._databases: dict[str, _Database] = {}
        # It is re-entrant, because a finaliser may close a connection at any time.
        self._lock = threading.RLock()
        self._is_tended = False
        self._tidy_at = 0.0
        self._logged_at: dict[str, float] = {}

    def install(self) -> None:
        """Apply the bound to this thread's connections, and to those that any thread makes."""
        create = connections.create_connection
        connections.create_connection = lambda alias: self._track(create(alias))  # type: ignore[method-assign]
        for db in connections.all(initialized_only=True):
            self._track(db)
        # A process that a handler forks has none of our threads, and starts with free places.
        os.register_at_fork(after_in_child=self._reset)

    def _track(self, db: Any) -> Any:
        if db.vendor == "postgresql":
            db._deadletter_bounded = _BoundedConnection(db, self)
        return db

    def _database(self, alias: str) -> _Database:
        return self._databases.get(alias) or self._databases.setdefault(alias, _Database(alias))

    # Places

    def acquire(
        self, connection: TrackedConnection, was_refused: bool, on_wait: Callable[[], None]
    ) -> Taken | None:
        """Wait for a place. Return the connection that had it, which is now the caller's."""
        database = self._database(connection.db.alias)
        waiter = _Waiter(connection, self.child.is_in_effect())
        with self._lock:
            database.holders.discard(connection)
            database.line.insert(0 if was_refused else len(database.line), waiter)
            self._serve(database)
            if waiter.has_place.is_set():
                return waiter.taken
        try:
            self._start_tending()
            on_wait()
            waiter.has_place.wait()
        except BaseException:  # The handler's own signal handler has raised.
            with self._lock:
                database.line[:] = [other for other in database.line if other is not waiter]
            if waiter.taken:
                close_fully(waiter.taken.driver)
            raise
        return waiter.taken

    def release(self, connection: TrackedConnection) -> None:
        database = self._database(connection.db.alias)
        with self._lock:
            database.holders.discard(connection)
            self._serve(database)

    def offer(self, alias: str) -> None:
        """Pass a connection that has just become idle to the next in line, if there is one."""
        if self.is_wanted(alias):
            with self._lock:
                self._serve(self._database(alias))

    def is_wanted(self, alias: str) -> bool:
        return bool(self._database(alias).line)

    def note_connected(self, db: Any) -> None:
        database = self._database(db.alias)
        if not database.has_connected:
            database.limit, database.has_connected = lowest_limit(db), True
            self.offer(db.alias)

    def note_refusal(self, alias: str, refusal: str) -> None:
        """Make do with one place fewer than are held, until the server is tried again."""
        database = self._database(alias)
        with self._lock:
            database.ceiling, database.refusal = max(0, len(database.holders) - 1), refusal
            database.retry_at = time.monotonic() + _RETRY_SECONDS

    def make_room(self, alias: str, refusal: str) -> None:
        """Give up an idle connection, because the server has refused the engine's own."""
        self.note_refusal(alias, refusal)
        self._close_unneeded(database := self._database(alias))
        self._log_wait(database, "Jobs wait for the worker's own connection")

    def _share(self, database: _Database) -> int:
        if not database.has_connected:
            return 1
        return max(1, self._budget.for_handlers(database.limit) // self.child.children())

    def _places(self, database: _Database, with_extra: bool) -> float:
        return min(self._share(database) + database.extra * with_extra, database.ceiling)

    def _serve(self, database: _Database) -> None:
        """Give out the places that are free or idle. Call it under the lock."""
        while database.line:
            holding = self._jobs_with_places()
            # A job that holds a place may not free it without another. One that is killed in the
            # middle of an effect leaves a doubt.
            waiter = max(database.line, key=lambda w: (w.connection.job in holding, w.is_in_effect))
            places = self._places(database, with_extra=waiter.connection.job in holding)
            if len(database.holders) == places:
                waiter.taken = _take_idle(database)
            if not holding:  # What is left belongs to threads that have outlived their jobs.
                places = self._places(database, with_extra=True)
            if len(database.holders) >= places:
                return
            database.line.remove(waiter)
            database.holders.add(waiter.connection)
            database.served_at = time.monotonic()
            waiter.has_place.set()
        database.extra = 0

    def _jobs_with_places(self) -> set[Job]:
        jobs = (holder.job for each in list(self._databases.values()) for holder in each.holders)
        return {job for job in jobs if job and not job.has_ended}

    # What no thread's own action brings about

    def tidy(self) -> None:
        """Close the connections that nothing needs. Slots call it as they loop."""
        if (now := time.monotonic()) >= self._tidy_at:
            self._tidy_at = now + _TIDY_SECONDS
            for database in list(self._databases.values()):
                self._close_unneeded(database)
                with self._lock:
                    self._try_one_more(database)

    def _start_tending(self) -> None:
        with self._lock:
            if not self._is_tended:
                threading.Thread(target=self._tend, daemon=True).start()
                self._is_tended = True

    def _tend(self) -> None:
        """Look after the lines, for as long as anybody is in one."""
        while True:
            time.sleep(_TEND_SECONDS)
            with self._lock:
                waited_for = [each for each in list(self._databases.values()) if each.line]
                self._is_tended = bool(waited_for)
            if not waited_for:
                return
            for database in waited_for:
                try:
                    self._tend_line(database)
                except Exception as error:  # Without this thread, the line could stand for ever.
                    self._log(f"Idle connections were not taken back: {type(error).__name__}.")

    def _tend_line(self, database: _Database) -> None:
        self._close_unneeded(database)
        with self._lock:
            self._try_one_more(database)
            self._serve(database)
            if self._is_deadlocked(database):
                database.extra += 1
                self._log(
                    f"Jobs that hold all the connections to {database.alias!r} need more to "
                    f"finish, so a child opens {database.extra} beyond its bound. "
                    "Raise --connections."
                )
                self._serve(database)
            if database.line and (database.has_connected or database.refusal):
                self._log_wait(database, "Jobs wait for a connection")

    def _close_unneeded(self, database: _Database) -> None:
        with self._lock:
            holders = list(database.holders)
        for holder in holders:
            is_surplus = len(database.holders) > self._places(database, with_extra=True)
            if is_surplus or database.line:
                holder.look_up_functions()
            if is_surplus or holder.is_abandoned or holder.is_stale:
                with self._lock:
                    if taken := holder.take():
                        database.holders.discard(holder)
                if taken:
                    close_fully(taken.driver)

    def _try_one_more(self, database: _Database) -> None:
        if database.refusal and (now := time.monotonic()) >= database.retry_at:
            database.ceiling, database.retry_at = database.ceiling + 1, now + _RETRY_SECONDS
            if database.ceiling > self._share(database) + database.extra:
                database.ceiling, database.refusal = math.inf, ""

    def _is_deadlocked(self, database: _Database) -> bool:
        """Return whether the line stands still, and no time-out will end that."""
        if not database.line or database.refusal:
            return False
        still_since = max(database.served_at, database.line[0].since)
        if time.monotonic() - still_since < timings().connection_deadlock:
            return False
        everyone = (waiter for each in list(self._databases.values()) for waiter in each.line)
        waiting = {waiter.connection.job for waiter in everyone}
        # A statement proves no progress: it may be waiting for a row that one of these has locked.
        jobs = [holder.job for holder in database.holders if not holder.is_executing]
        return bool(jobs) and all(not job or job.has_ended or job in waiting for job in jobs)

    def _log_wait(self, database: _Database, what: str) -> None:
        why = (
            f"The server says: {database.refusal}."
            if database.refusal
            else f"A child's share of --connections, {self._share(database)}, is in use."
        )
        self._log(f"{what} to {database.alias!r}. {why} Their time-outs stand still meanwhile.")

    def _log(self, warning: str) -> None:
        """Warn, unless the same was said lately."""
        now = time.monotonic()
        if now > self._logged_at.get(warning, -math.inf) + timings().connection_wait_log:
            self._logged_at[warning] = now
            # It needs a thread, because a project's log handler may itself wait for a connection.
            threading.Thread(target=logger.warning, args=[warning], daemon=True).start()


class _BoundedConnection(TrackedConnection):
    """A connection that holds a place for as long as it is open."""

    def __init__(self, db: Any, bound: ConnectionBound) -> None:
        self._bound = bound
        super().__init__(db, bound.child.job_here)

    def open(self) -> None:
        bound, db, refusal = self._bound, self.db, None
        # Once a wait has begun it lasts until the connection is open, through every refusal.
        waits = ExitStack()

        @cache
        def begin_wait() -> None:
            if self.job:
                waits.enter_context(self.job.waiting())

        try:
            bound.child.before_connecting()
            while True:
                taken = bound.acquire(self, bool(refusal), begin_wait)
                if taken and self.take_over(taken):
                    return None
                if not (refusal := self._try_to_open()):
                    return bound.note_connected(db)
                bound.note_refusal(db.alias, refusal)
        finally:
            waits.close()
            if db.connection is None:
                bound.release(self)

    def _try_to_open(self) -> str | None:
        """Connect, or return the words in which the server refused."""
        try:
            super().open()
        except self.db.Database.OperationalError as error:
            if self.db.connection is None and (refusal := too_many_connections(error)):
                return refusal
            raise
        return None

    def close(self) -> None:
        db = self.db
        is_wanted = self._bound.is_wanted(db.alias)
        try:
            with until_server_closes(db.connection) if is_wanted else nullcontext():
                super().close()
        finally:
            if db.connection is None or db.closed_in_transaction:
                self._bound.release(self)

    def end_job(self) -> None:
        super().end_job()
        self._bound.offer(self.db.alias)


def of_this_thread() -> list[TrackedConnection]:
    """Return the calling thread's bounded connections, whether or not they are open."""
    tracked = (getattr(db, "_deadletter_bounded", None) for db in connections.all())
    return [each for each in tracked if each]


def _take_idle(database: _Database) -> Taken | None:
    """Free a place. A slot that is between jobs gives up its connection before any job does."""
    for only_if_resting in True, False:
        for holder in list(database.holders):
            if taken := holder.take(only_if_resting):
                database.holders.discard(holder)
                return taken
    return None
