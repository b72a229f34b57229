"""Operations that change large tables while a site uses them."""

import sys
import time
from typing import Any

from django.core.management import CommandError
from django.db import OperationalError, migrations, transaction
from django.db.migrations.operations.base import Operation

# It is under PostgreSQL's `deadlock_timeout`, so in a deadlock we give way and the site does not.
_LOCK_WAIT = "500ms"
_LOCK_TRIES = 40
_LOCK_PAUSE = 1.0


class _ForwardsOnly(Operation):
    """An operation that changes no model, and has nothing to undo."""

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_backwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        pass


class LockTables(_ForwardsOnly):
    """
    On PostgreSQL, takes all the locks that a migration needs, or none.

    Every query queues behind a request for such a lock. So this asks only briefly, and lets the
    queue through before it asks again.
    """

    def __init__(self, model_names: list[str]) -> None:
        self.model_names = model_names

    def describe(self) -> str:
        return f"Lock the tables of {', '.join(self.model_names)}"

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        connection = schema_editor.connection
        models = (from_state.apps.get_model(app_label, name) for name in self.model_names)
        names = [m._meta.db_table for m in models if self.allow_migrate_model(connection.alias, m)]
        if connection.vendor != "postgresql" or not names:
            return
        tables = ", ".join(map(schema_editor.quote_name, names))
        # Autovacuum gives way only to a long wait. No query queues behind this one.
        schema_editor.execute(f"LOCK TABLE {tables} IN SHARE UPDATE EXCLUSIVE MODE")
        for tried in range(_LOCK_TRIES):
            if _try_to_lock(schema_editor, tables):
                return
            if not tried:
                sys.stderr.write("\n  Waiting for other transactions on the job tables to end...")
            time.sleep(_LOCK_PAUSE)
        raise CommandError(
            "A long transaction uses django_deadletter's tables, so this migration has changed "
            "nothing. Stop the workers, look in pg_stat_activity for a backup or a session that is "
            "idle in a transaction, and run migrate again."
        )


class RunDeferredSQL(_ForwardsOnly):
    """
    Runs now what Django keeps for the end of a migration, such as the indexes of new tables.

    If none is left at the end, Django records the migration in the same transaction.
    """

    def describe(self) -> str:
        return "Run the deferred SQL"

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        while schema_editor.deferred_sql:
            schema_editor.execute(schema_editor.deferred_sql.pop(0), None)


class AddCheckWithoutScan(migrations.AddConstraint):
    """On PostgreSQL, checks only new writes. A later migration needs a `ValidateCheck`."""

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if schema_editor.connection.vendor != "postgresql":
            super().database_forwards(app_label, schema_editor, from_state, to_state)
        elif self.allow_migrate_model(schema_editor.connection.alias, model):
            statement = self.constraint.create_sql(model, schema_editor)
            schema_editor.execute(f"{statement} NOT VALID", None)


class ValidateCheck(_ForwardsOnly):
    """Checks the rows that `AddCheckWithoutScan` left out, while the table is written."""

    def __init__(self, model_name: str, name: str) -> None:
        self.model_name, self.name = model_name, name

    def describe(self) -> str:
        return f"Validate constraint {self.name} on model {self.model_name}"

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        connection = schema_editor.connection
        if connection.vendor == "postgresql" and self.allow_migrate_model(connection.alias, model):
            table, name = map(schema_editor.quote_name, (model._meta.db_table, self.name))
            schema_editor.execute(f"ALTER TABLE {table} VALIDATE CONSTRAINT {name}")


class AddIndexWithoutLock(migrations.AddIndex):
    """On PostgreSQL, builds the index while the table is written. Use it with `atomic = False`."""

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model, connection = (
            to_state.apps.get_model(app_label, self.model_name),
            schema_editor.connection,
        )
        if self.allow_migrate_model(connection.alias, model):
            how = {"concurrently": True} if _is_concurrent(connection) else {}
            # A run that was interrupted may have left the index, or an invalid one.
            _drop_index(schema_editor, self.index.name)
            schema_editor.add_index(model, self.index, **how)


class RemoveIndexWithoutLock(migrations.RemoveIndex):
    """On PostgreSQL, drops the index while the table is used. Use it with `atomic = False`."""

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model = from_state.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(schema_editor.connection.alias, model):
            _drop_index(schema_editor, self.name)


def _try_to_lock(schema_editor: Any, tables: str) -> bool:
    connection = schema_editor.connection
    with connection.cursor() as cursor:
        cursor.execute("SHOW statement_timeout")
        (usual,) = cursor.fetchone()
    try:
        # Going back to the savepoint frees the tables that were locked before the time ran out.
        with transaction.atomic(connection.alias):
            # `lock_timeout` would start again for each table.
            schema_editor.execute(f"SET LOCAL statement_timeout = '{_LOCK_WAIT}'")
            schema_editor.execute(f"LOCK TABLE {tables} IN ACCESS EXCLUSIVE MODE")
            schema_editor.execute("SET LOCAL statement_timeout = %s", [usual])
    except OperationalError:
        if connection.needs_rollback:  # The connection is lost.
            raise
        return False
    return True


def _is_concurrent(connection: Any) -> bool:
    return connection.vendor == "postgresql" and not connection.in_atomic_block


def _drop_index(schema_editor: Any, name: str) -> None:
    how = "CONCURRENTLY " * _is_concurrent(schema_editor.connection)
    schema_editor.execute(f"DROP INDEX {how}IF EXISTS {schema_editor.quote_name(name)}")
