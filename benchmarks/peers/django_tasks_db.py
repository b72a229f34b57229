"""django-tasks-db. Its worker runs one job at a time, and has no batches or threads to tune."""

from django.db import transaction

from ..support.databases import committed, count
from ..support.site import Site

REQUIREMENTS = ["django-tasks-db"]
SETTINGS = {
    "INSTALLED_APPS": ["django_tasks_db"],
    "TASKS": {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
}
# Django's default would reconnect for each job.
CONNECTION = {"CONN_MAX_AGE": None}
JOBS = {"noop": 1_000, "insert": 800}
BULK = 0
_TABLE = "django_tasks_database_dbtaskresult"


def enqueue_one(kind: str, number: int) -> None:
    from ..app.tasks import perform

    perform.enqueue(kind, number)


def enqueue(kind: str, count: int) -> None:
    with transaction.atomic():
        for number in range(count):
            enqueue_one(kind, number)


def start(site: Site, kind: str = "noop") -> None:
    for _ in range(2):
        # No lines for a success, like the others. The delay would hold a worker back for 1 s.
        site.manage("db_worker", "--verbosity", "0", "--no-startup-delay")


def stored(site: Site) -> int:
    return count(site.database, _TABLE)


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, f"{_TABLE} WHERE status = 'SUCCESSFUL'")
