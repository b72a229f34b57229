"""How many connections PostgreSQL allows, and how many of them a worker's handlers get."""

import re
from typing import Any, NamedTuple

from django.db import Error

from .postgres_session import is_direct

# The most that a worker's handlers get, unless `runworker --connections` says otherwise.
DEFAULT_BOUND = 20
# The supervisor has up to two connections, and so has maintenance.
_BESIDES_CHILDREN = 4
# A superuser is exempt from the last two limits, and -1 means that there is none.
_LIMITS = """
    SELECT current_setting('max_connections')::int
            - current_setting('superuser_reserved_connections')::int
            - COALESCE(current_setting('reserved_connections', true)::int, 0),
        CASE WHEN rolsuper THEN -1 ELSE rolconnlimit END,
        CASE WHEN rolsuper THEN -1 ELSE datconnlimit END
    FROM pg_roles, pg_database WHERE rolname = session_user AND datname = current_database()
"""
_SOURCES = ("max_connections", "the role's limit", "the database's limit")
# The drivers give no SQLSTATE for a failure to connect. The last text is PgBouncer's.
_REFUSAL = re.compile(
    r"(?:too many (?:connections|clients)|remaining connection slots|no more connections allowed).*"
)


class Limit(NamedTuple):
    connections: int
    source: str


def lowest_limit(db: Any) -> Limit | None:
    """Return the limit that applies first, or None if that is unknown, as behind a pooler."""
    try:
        if not is_direct(db):
            return None
        with db.wrap_database_errors, db.connection.cursor() as cursor:
            cursor.execute(_LIMITS)
            limits = map(Limit, cursor.fetchone() or (), _SOURCES)
    except Error:
        return None
    return min((limit for limit in limits if limit.connections >= 0), default=None)


def too_many_connections(error: BaseException) -> str | None:
    """Return the server's words if it has refused a connection because it has too many."""
    found = _REFUSAL.search(str(error))
    return found[0] if found else None


class Budget(NamedTuple):
    """The connections of one worker to one database."""

    processes: int
    # What `--connections` gives to handlers, or None for the default.
    chosen: int | None

    @property
    def own(self) -> int:
        """How many the engine itself may use. Each child has one."""
        return _BESIDES_CHILDREN + self.processes

    def for_handlers(self, limit: Limit | None) -> int:
        """Return the handlers' bound. The default leaves half of what is free to other clients."""
        bound = self.chosen or DEFAULT_BOUND
        if limit:
            free = limit.connections - self.own
            bound = min(bound, free if self.chosen else free // 2)
        # The children get equal shares, of at least one.
        return max(1, bound // self.processes) * self.processes

    def warning(self, threads: int, limit: Limit | None) -> str | None:
        """Return a warning if the worker could ask for more connections than the limit allows."""
        wanted = max(self.processes, self.chosen or min(self.processes * threads, DEFAULT_BOUND))
        if not limit or self.own + wanted <= limit.connections:
            return None
        bound = self.for_handlers(limit)
        advice = (
            f"Its handlers get only {bound}, and jobs wait their turn for one."
            if self.own + bound <= limit.connections
            else "Lower --processes, or raise the limit."
        )
        return (
            f"This worker could exceed the database's limit of {limit.connections} connections "
            f"({limit.source}): it needs up to {self.own} for itself and {wanted} for handlers. "
            f"{advice}"
        )
