"""dj-queue, which keeps finished jobs by default."""

from ..support.databases import committed
from ..support.site import Site

DISTRIBUTION = "dj-queue"
WORKERS = {
    "processes": 2,
    # The default: enough to overlap the commit that each success waits for.
    "threads": 3,
    # Up to 150 jobs for each claim, not 6. A finished job wakes the poller, so its interval stays.
    "prefetch_multiplier": 50,
}
SETTINGS = {
    "INSTALLED_APPS": ["dj_queue"],
    "TASKS": {
        "default": {"BACKEND": "dj_queue.backend.DjQueueBackend", "OPTIONS": {"workers": [WORKERS]}}
    },
}
# As its README advises. Django's default would reconnect for each job.
CONNECTION = {"CONN_MAX_AGE": None}

install = Site.migrate


def enqueue(kind: str, count: int) -> None:
    from ..app.tasks import perform

    perform.get_backend().enqueue_all([(perform, [kind, n], {}) for n in range(count)])


def start(site: Site) -> None:
    site.manage("dj_queue")


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, "dj_queue_jobs WHERE finished_at IS NOT NULL")
