"""django-absurd, for the protected job only. Its job is a plain function like ours, with no key."""

from django.db import transaction

from ..support.databases import committed, count
from ..support.site import Site

REQUIREMENTS = ["django-absurd"]
SETTINGS = {
    "INSTALLED_APPS": ["django_absurd"],
    "TASKS": {"default": {"BACKEND": "django_absurd.backends.AbsurdBackend"}},
    # No lines for a success or a step, like the others.
    "LOGGING": {"version": 1, "loggers": {"django_absurd": {"level": "WARNING"}}},
}
# Its worker keeps a connection of its own, and the job does not use Django's.
CONNECTION: dict[str, object] = {}
JOBS = {"protected": 1_500}


def enqueue(kind: str, count: int) -> None:
    from ..app.on_absurd import protected

    with transaction.atomic():
        for number in range(count):
            protected.enqueue(kind, number)


def start(site: Site, kind: str) -> None:
    for _ in range(2):
        # The defaults are one job at a time and 0.25 s.
        site.manage("absurd_worker", "--concurrency", "8", "--poll-interval", "0.02")


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, "absurd.t_default WHERE state = 'completed'")


def steps_done(site: Site) -> int:
    return count(site.database, "absurd.c_default")
