"""Operations that the migrations share."""

from typing import Any

from django.db import migrations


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


def _is_concurrent(connection: Any) -> bool:
    return connection.vendor == "postgresql" and not connection.in_atomic_block


def _drop_index(schema_editor: Any, name: str) -> None:
    how = "CONCURRENTLY " * _is_concurrent(schema_editor.connection)
    schema_editor.execute(f"DROP INDEX {how}IF EXISTS {schema_editor.quote_name(name)}")
