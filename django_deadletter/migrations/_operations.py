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
            is_concurrent = connection.vendor == "postgresql" and not connection.in_atomic_block
            how = {"concurrently": True} if is_concurrent else {}
            # A run that was interrupted may have left the index, or an invalid one.
            name = schema_editor.quote_name(self.index.name)
            schema_editor.execute(f"DROP INDEX {'CONCURRENTLY ' * is_concurrent}IF EXISTS {name}")
            schema_editor.add_index(model, self.index, **how)
