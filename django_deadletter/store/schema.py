"""Whether the database has been migrated for this release."""

from importlib import import_module
from pkgutil import iter_modules

from django.apps import apps
from django.db import ProgrammingError
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from . import db

_APP = "django_deadletter"


def require_migrations() -> None:
    """Raise a database error unless each table has all its columns, and `migrate` has finished."""
    for model in apps.get_app_config(_APP).get_models():
        columns = (f'"{model._meta.db_table}"."{field.column}"' for field in model._meta.fields)
        db.query(f"SELECT {', '.join(columns)} FROM {model._meta.db_table} WHERE false")
    # Data and indexes follow the columns. The names are enough, and loading the graph would import
    # the migrations of every app.
    if package := MigrationLoader.migrations_module(_APP)[0]:
        modules = iter_modules(import_module(package).__path__)
        last = max(module.name for module in modules if module.name[0].isdigit())
        if (_APP, last) not in MigrationRecorder(db.connection()).applied_migrations():
            raise ProgrammingError(f"the migration {last} has not been applied")
