"""
Finding out whether the database takes writes.

One write that succeeds proves little. A full disk still has room in pages that are half empty, so
a heartbeat gets through while jobs cannot be recorded.
"""

import errno
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from uuid import uuid4

from django.db import Error, connections, transaction

from ..core.conf import KIB, MIB
from . import db, leases
from .connections import discard, read_only, shared
from .db import JOB, Refusal

# A disk with less room than this counts as full.
_ROOM = MIB
_READ_ONLY = "SELECT pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool"


class Refused(Exception):
    """The database can be reached, and does not take writes."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.explanation)
        self.refusal = refusal


def refusal() -> Refusal | None:
    """Return why the database takes no writes, or None. It raises if the database is down."""
    try:
        return _try_postgres() if db.dialect() is db.POSTGRES else _try_sqlite()
    except Error as error:
        if found := db.refusal_in(error):
            return found
        if db.is_outage(error):
            raise
        return None  # This role may not write, or its `temp_file_limit` is lower.


def is_to_blame(chain: Iterable[BaseException]) -> bool:
    """
    Return whether a job's write was refused because of an outage, and not through its own fault.

    `chain` is the error and its causes. A job that writes to a replica, writes in its own READ ONLY
    transaction or fills the disk by itself would meet the same error in every attempt.
    """
    with suppress(Error):
        if alias := next(filter(None, map(read_only.blamed_alias, chain)), None):
            return alias == db.connection().alias or _has_new_primary(alias)
        with shared.borrow():
            return refusal() is not None
    return False


def _has_new_primary(alias: str) -> bool:
    if not (connection := connections[alias]).in_atomic_block:
        discard(connection)
    with connection.cursor() as cursor:
        cursor.execute(_READ_ONLY)
        return not cursor.fetchone()[0]


def _try_postgres() -> Refusal | None:
    """Write a temporary file beside our tables, and a lease. Neither is kept."""
    if db.query(_READ_ONLY)[0][0]:
        return Refusal.READ_ONLY
    with db.transaction():
        db.query(
            f"""SELECT set_config('work_mem', '64kB', true), set_config('temp_tablespaces', (
                SELECT COALESCE(max(quote_ident(spcname)), '') FROM pg_class, pg_tablespace AS space
                WHERE pg_class.oid = '{JOB}'::regclass AND space.oid = reltablespace
                    AND has_tablespace_privilege(space.oid, 'CREATE')
            ), true)"""
        )
        # A function's rows go to a file once they exceed `work_mem`.
        rows = f"array_fill(repeat('x', {KIB}), ARRAY[{_ROOM // KIB}])"
        db.query(f"SELECT count(*) FROM unnest({rows})")
        # A hosted server may keep its tables elsewhere, or have a quota for them.
        leases.renew(uuid4().hex, (), (), after_outage=False)
        transaction.set_rollback(True, db.connection().alias)
    return None


def _try_sqlite() -> Refusal | None:
    """Write a file beside the database, and read its limit. Neither waits for the write lock."""
    if not (connection := db.connection()).is_in_memory_db():
        path = str(connection.settings_dict["NAME"]).removeprefix("file:").partition("?")[0]
        try:
            with tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))) as file:
                file.write(os.urandom(_ROOM))  # A file system may compress zeros.
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return Refusal.FULL
    most, used, free, size = (
        db.query(f"PRAGMA {name}")[0][0]
        for name in ("max_page_count", "page_count", "freelist_count", "page_size")
    )
    return Refusal.FULL if (most - used + free) * size < _ROOM else None
