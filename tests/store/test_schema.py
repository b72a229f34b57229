"""What a worker asks of the database before it starts."""

import pytest
from django.db import ProgrammingError
from django.db.migrations.recorder import MigrationRecorder

from django_deadletter.store import schema


def test_columns_are_not_enough_while_the_last_migration_runs(db, settings):
    schema.require_migrations()
    MigrationRecorder.Migration.objects.filter(app="django_deadletter").latest("name").delete()
    with pytest.raises(ProgrammingError, match="has not been applied"):
        schema.require_migrations()

    settings.MIGRATION_MODULES = {"django_deadletter": None}
    schema.require_migrations()
