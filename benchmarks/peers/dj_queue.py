"""dj-queue, which keeps finished jobs by default."""

from ..support.databases import committed, count
from ..support.site import Site
from . import THREADS

REQUIREMENTS = ["dj-queue[postgres]"]
WORKERS = {
    "processes": 2,
    # The default: enough to overlap the commit that each success waits for.
    "threads": 3,
    # Up to 150 jobs for each claim, not 6. A finished job wakes the poller, so its interval stays.
    "prefetch_multiplier": 50,
}
# No more than its default share for each thread, or one process would be left with a long tail.
WAITING_WORKERS = {"processes": 2, "threads": THREADS, "prefetch_multiplier": 2}


def _tasks(workers: dict[str, int]) -> dict[str, object]:
    return {
        "default": {"BACKEND": "dj_queue.backend.DjQueueBackend", "OPTIONS": {"workers": [workers]}}
    }


SETTINGS = {"INSTALLED_APPS": ["dj_queue"], "TASKS": _tasks(WORKERS)}
# As its README advises. Django's default would reconnect for each job.
CONNECTION = {"CONN_MAX_AGE": None}
JOBS = {"noop": 3_000, "insert": 1_800, "sleep": 1_500}
BULK = 5_000


def enqueue_one(kind: str, number: int) -> None:
    from ..app.tasks import perform

    perform.enqueue(kind, number)


def enqueue(kind: str, count: int) -> None:
    from ..app.tasks import perform

    perform.get_backend().enqueue_all([(perform, [kind, n], {}) for n in range(count)])


def start(site: Site, kind: str = "noop") -> None:
    if kind == "sleep":
        site.settings["TASKS"] = _tasks(WAITING_WORKERS)
    site.manage("dj_queue")


def stored(site: Site) -> int:
    return count(site.database, "dj_queue_jobs")


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, "dj_queue_jobs WHERE finished_at IS NOT NULL")
