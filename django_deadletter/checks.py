"""System checks, so that wrong settings fail at start-up and not in the first job."""

from collections.abc import Iterable, Iterator
from typing import Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from . import middleware, values
from .backend import DeadLetterBackend
from .compat import task_backends
from .conf import config
from .policy.options import build_policy
from .store import db

TAG = "django_deadletter"


@checks.register(TAG)
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    try:
        for name in ["", *config().OVERRIDES]:
            build_policy(name, {})
        middleware.hooks("wrap")
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="django_deadletter.E001")]
    return []


@checks.register(TAG)
def check_database(**kwargs: Any) -> list[checks.CheckMessage]:
    connection = db.connection()
    if connection.vendor == "postgresql" or (
        connection.vendor == "sqlite" and connection.Database.sqlite_version_info >= (3, 35)
    ):
        return []
    problem = f"Jobs need PostgreSQL, or SQLite 3.35 or later. {connection.alias!r} is neither."
    hint = "A database router can send the app django_deadletter to another database."
    return [checks.Error(problem, hint, id="django_deadletter.E002")]


def unknown_queues(queues: Iterable[str]) -> Iterator[str]:
    """A warning for each queue that no backend has. It may still hold jobs from older code."""
    ours = [backend for backend in task_backends.all() if isinstance(backend, DeadLetterBackend)]
    if all(backend.queues for backend in ours):
        known = {name for backend in ours for name in backend.queues}
        yield from (
            f"Warning: {values.unknown('queue', q, known)}" for q in queues if q not in known
        )
