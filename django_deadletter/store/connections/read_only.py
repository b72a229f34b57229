"""Noticing that a PostgreSQL connection leads to a read-only server, as after a failover."""

from typing import Any

_ALIAS = "_deadletter_read_only_alias"


def is_on_standby(driver: Any) -> bool:
    return _is_on(driver, "in_hot_standby")


def is_read_only(driver: Any) -> bool:
    """Return whether the session is read-only, not just its transaction. It runs no statement."""
    return is_on_standby(driver) or _is_on(driver, "default_transaction_read_only")


def blame_server(error: BaseException, alias: str) -> None:
    """Mark an error as caused by this database's server, and not by a READ ONLY transaction."""
    vars(error)[_ALIAS] = alias


def blamed_alias(error: BaseException) -> str | None:
    return getattr(error, _ALIAS, None)


def _is_on(driver: Any, setting: str) -> bool:
    """Read a setting that the server reports whenever it changes."""
    if driver.closed:
        return False
    if pgconn := getattr(driver, "pgconn", None):  # psycopg's `info` is made anew each time.
        return bool(pgconn.parameter_status(setting.encode()) == b"on")
    return bool(driver.get_parameter_status(setting) == "on")
