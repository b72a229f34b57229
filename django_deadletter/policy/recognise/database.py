"""The errors of database drivers that pass by themselves."""

import re

from ... import errors
from .libraries import class_names

# Each pattern is matched against the SQLSTATE, or the message where the driver gives none.
DATABASE = {
    "deadlock": r"40P01|deadlock detected",
    "serialization_failure": r"40001|could not serialize",
    "lock_timeout": r"55P03",
    "statement_timeout": r"57014",
    "database_locked": r"database (table |schema )?is locked",
    "database_full": r"53100|database or disk is full",
    # After a failover, a kept connection may lead to a server that is now a replica.
    "database_read_only": r"25006",
    "database_unavailable": r"08\w{3}$|25P0[34]|53300|57P0[1235]|server closed the connection"
    r"|(the )?connection (is|already) closed"
    # psycopg's words when both the server and a pooler report a loss during a COMMIT.
    r"|received \d+ results from command",
}


def recognise(error: BaseException) -> errors.JobError | None:
    classes = class_names(error)
    if not classes & {"django.Error", "psycopg.Error", "psycopg2.Error", "sqlite3.Error"}:
        return None
    # Django's wrapper keeps only the message. The driver's error is its cause.
    driver = (error.__cause__ or error) if "django.Error" in classes else error
    state = getattr(driver, "sqlstate", None) or getattr(driver, "pgcode", None)
    for reason, pattern in DATABASE.items():
        if re.match(pattern, state or str(driver)):
            return errors.Transient(reason=reason)
    # With no SQLSTATE, the server never answered.
    operational = {"psycopg.OperationalError", "psycopg2.OperationalError"}
    if not state and class_names(driver) & operational:
        return errors.Transient(reason="database_unavailable")
    return None
