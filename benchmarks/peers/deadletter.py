"""django-deadletter, with nothing tuned."""

import django_deadletter

from ..support.databases import committed
from ..support.site import Process, Site

DISTRIBUTION = "django-deadletter"
SETTINGS = {
    "INSTALLED_APPS": ["django.contrib.auth", "django.contrib.contenttypes", "django_deadletter"],
    "TASKS": {"default": {"BACKEND": "django_deadletter.backend.DeadLetterBackend"}},
}
CONNECTION: dict[str, object] = {}

install = Site.migrate


def enqueue(kind: str, count: int) -> None:
    from ..app.tasks import perform

    django_deadletter.enqueue_many(perform, [{"kind": kind, "number": n} for n in range(count)])


def start(site: Site) -> Process:
    return site.manage("runworker", "--processes", "2")


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, "django_deadletter_job WHERE state = 'succeeded'")
