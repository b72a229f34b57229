"""Findings about the database itself."""

from collections.abc import Iterator

from django.db import DEFAULT_DB_ALIAS

from ...payloads.redaction import Redactor
from ...store import db
from ...store.status import server
from .context import Context, Finding, duration

# Autovacuum starts when the dead rows are a fifth of the live ones. A small busy table passes any
# ratio between two of its runs, so the number has to be large too.
_MANY_DEAD_ROWS = 100_000
# An atomic job may hold a transaction until its time-out. This is twice the default time-out.
_LONG_TRANSACTION = 600.0


def unreadable(error: Exception) -> Finding:
    return Finding(
        "error",
        "database_unreadable",
        db.connection().alias,
        f"The history and the stored jobs were not examined in full. {Redactor().brief(error)}",
        "Check that the database is up, and run `manage.py migrate django_deadletter`.",
    )


def atomic_across_databases(context: Context) -> Iterator[Finding]:
    if (alias := db.connection().alias) == DEFAULT_DB_ALIAS:
        return
    for definition in context.definitions:
        if definition.policy.atomic:
            yield Finding(
                "warning",
                "atomic_across_databases",
                definition.name,
                f"It is atomic, but a router keeps the jobs in {alias!r}. Its writes to 'default' "
                "commit before its success does, so a crash between the two repeats them.",
                "Keep the app django_deadletter in 'default', or make the writes safe to repeat, "
                "such as with a unique constraint.",
            )


def steps_across_databases(context: Context) -> Iterator[Finding]:
    if (alias := db.connection().alias) == DEFAULT_DB_ALIAS:
        return
    for name, calls in context.calls.items():
        if calls.kinds & {"step", "gather"}:
            yield Finding(
                "error",
                "steps_across_databases",
                name,
                f"It has a step or a gather, which fails while a router keeps jobs in {alias!r}.",
                "Keep the app django_deadletter in 'default'.",
            )


def sqlite_options(context: Context) -> Iterator[Finding]:
    connection = db.connection()
    if connection.vendor != "sqlite":
        return
    options = f'DATABASES["{connection.alias}"]["OPTIONS"]'
    if server.journal_mode() != "wal":
        yield Finding(
            "warning",
            "sqlite_without_wal",
            connection.alias,
            "Without WAL mode, the site's reads and a worker's writes block each other.",
            f'Add "init_command": "PRAGMA journal_mode=WAL" to {options}.',
        )
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
    if mode.upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        yield Finding(
            "warning",
            "sqlite_without_immediate",
            connection.alias,
            'A request that reads and then writes in one transaction can fail with "database is '
            'locked" while a worker runs.',
            f'Add "transaction_mode": "IMMEDIATE" to {options}.',
        )


def bloat(context: Context) -> Iterator[Finding]:
    for table, live, dead in server.row_counts() if db.dialect() is db.POSTGRES else ():
        if dead >= _MANY_DEAD_ROWS and dead > live:
            yield Finding(
                "warning",
                "table_bloated",
                table,
                f"It has about {dead:,} dead rows and {live:,} live ones, which slows its queries.",
                f"Run VACUUM {table}. If they stay, look for a long transaction, a prepared "
                "transaction or an unused replication slot. If they return, check autovacuum.",
            )


def long_transactions(context: Context) -> Iterator[Finding]:
    for name, details, seconds in server.snapshot_holders(_LONG_TRANSACTION):
        age = f"over {duration(_LONG_TRANSACTION)}" if seconds is None else duration(seconds)
        yield Finding(
            "warning",
            "long_transaction",
            name,
            f"It has held a snapshot for {age} ({details}). Until it ends, vacuum cannot remove "
            "the rows that jobs leave behind, and claims get slower.",
            "End a process with pg_terminate_backend, and set idle_in_transaction_session_timeout. "
            "Commit or roll back a prepared transaction. Drop a slot that nothing uses. For a "
            "standby, end its long query.",
        )
