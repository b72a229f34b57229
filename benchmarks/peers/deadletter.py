"""django-deadletter, with nothing tuned. It is imported from this checkout."""

from ..support.databases import committed, count
from ..support.site import Process, Site
from . import THREADS

REQUIREMENTS = ["--editable=.[postgres]"]
SETTINGS = {
    "INSTALLED_APPS": ["django.contrib.auth", "django.contrib.contenttypes", "django_deadletter"],
    "TASKS": {"default": {"BACKEND": "django_deadletter.backend.DeadLetterBackend"}},
}
CONNECTION: dict[str, object] = {}
JOBS = {"noop": 60_000, "insert": 6_000, "sleep": 2_000}
BULK = 20_000
SUCCEEDED = "django_deadletter_job WHERE state = 'succeeded'"


def enqueue_one(kind: str, number: int) -> None:
    from ..app.tasks import perform

    perform.enqueue(kind, number)


def enqueue(kind: str, count: int) -> None:
    from django_deadletter import enqueue_many

    from ..app.tasks import perform

    for first in range(0, count, 100_000):
        numbers = range(first, min(count, first + 100_000))
        enqueue_many(perform, [{"kind": kind, "number": n} for n in numbers])


def start(site: Site, kind: str = "noop") -> Process:
    threads = ["--threads", str(THREADS)] if kind == "sleep" else []
    return site.manage("runworker", "--processes", "2", *threads)


def stored(site: Site) -> int:
    return count(site.database, "django_deadletter_job")


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, SUCCEEDED)
