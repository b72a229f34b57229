"""django-q2 on its ORM broker."""

from django.db import transaction

from ..support.databases import committed, count
from ..support.site import Site

REQUIREMENTS = ["django-q2"]
SETTINGS = {
    "INSTALLED_APPS": ["django_q"],
    "Q_CLUSTER": {
        "orm": "default",
        "workers": 2,
        # The defaults, 1 and 4, cost a SELECT for each job. `poll` only times an empty queue.
        "bulk": 100,
        "queue_limit": 200,
        # Keep every result. The default keeps 250, and is slower: each save locks them all.
        "save_limit": 0,
        # By default a worker is replaced after 500 jobs, and its slot is idle for up to 0.5 s.
        "recycle": 10**9,
        # The same time-out as ours. Results queue up to be saved, and must not be retried there.
        "timeout": 300,
        "retry": 3600,
        # No lines for a success, like the others.
        "log_level": "WARNING",
        "scheduler": False,
    },
}
# Django's default would reconnect several times for each job.
CONNECTION = {"CONN_MAX_AGE": None}
JOBS = {"noop": 700, "insert": 700}
BULK = 0


def enqueue_one(kind: str, number: int) -> None:
    from django_q.tasks import async_task

    from ..app.work import perform

    # The function itself, because a dotted name is looked up again for each job.
    async_task(perform, kind, number)


def enqueue(kind: str, count: int) -> None:
    with transaction.atomic():
        for number in range(count):
            enqueue_one(kind, number)


def start(site: Site, kind: str = "noop") -> None:
    site.manage("qcluster")


def stored(site: Site) -> int:
    return count(site.database, "django_q_ormq")


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, "django_q_task WHERE success")
