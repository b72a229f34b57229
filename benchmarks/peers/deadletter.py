"""django-deadletter, with nothing tuned. It is imported from this checkout."""

from ..support.databases import committed, count
from ..support.site import Process, Site
from . import THREADS

REQUIREMENTS = ["--editable=.[postgres]"]
SETTINGS = {
    "INSTALLED_APPS": ["django.contrib.auth", "django.contrib.contenttypes", "django_deadletter"],
    "TASKS": {"default": {"BACKEND": "django_deadletter.backend.DeadLetterBackend"}},
    "DEADLETTER": {"TASK_MODULES": ["benchmarks.app.on_deadletter"]},
}
CONNECTION: dict[str, object] = {}
JOBS = {
    "noop": 60_000,
    "insert": 6_000,
    "sleep": 2_000,
    "protected": 3_000,
    "steps": 3_000,
    "keyed": 25_000,
    "fair": 40_000,
    "ordered": 8_000,
    "serial": 1_500,
    "atomic": 4_000,
}
BULK = 20_000
SUCCEEDED = "django_deadletter_job WHERE state = 'succeeded'"


def enqueue_one(kind: str, number: int) -> None:
    from ..app.tasks import perform

    perform.enqueue(kind, number)


def enqueue(kind: str, count: int) -> None:
    from django_deadletter import enqueue_many

    from ..app.on_deadletter import TASKS
    from ..app.tasks import perform

    for first in range(0, count, 100_000):
        numbers = range(first, min(count, first + 100_000))
        enqueue_many(TASKS.get(kind, perform), [{"kind": kind, "number": n} for n in numbers])


def start(site: Site, kind: str = "noop", threads: int = 1) -> Process:
    threads = THREADS if kind == "sleep" else threads
    options = ["--threads", str(threads)] if threads > 1 else []
    return site.manage("runworker", "--processes", "2", *options)


def stored(site: Site) -> int:
    return count(site.database, "django_deadletter_job")


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, SUCCEEDED)


def steps_done(site: Site) -> int:
    return count(site.database, "django_deadletter_effect WHERE state = 'done'")
