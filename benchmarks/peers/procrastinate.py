"""procrastinate, through its Django integration. It keeps finished jobs by default."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from ..support.databases import committed, count
from ..support.site import Site
from . import THREADS

REQUIREMENTS = ["procrastinate[django]"]
SETTINGS = {"INSTALLED_APPS": ["procrastinate.contrib.django"]}
# Django's default would reconnect for each job that uses the ORM.
CONNECTION = {"CONN_MAX_AGE": None}
JOBS = {"noop": 1_200, "insert": 1_000, "sleep": 1_200}
BULK = 10_000
# With the default, 1, the next job is not fetched until the last one's success is committed.
CONCURRENCY = 8


def enqueue_one(kind: str, number: int) -> None:
    from ..app.on_procrastinate import perform

    perform.defer(kind=kind, number=number)


def enqueue(kind: str, count: int) -> None:
    from ..app.on_procrastinate import perform

    perform.batch_defer(*({"kind": kind, "number": n} for n in range(count)))


def start(site: Site, kind: str = "noop") -> None:
    for _ in range(2):
        site.call(work, THREADS if kind == "sleep" else CONCURRENCY)


def work(concurrency: int) -> None:
    """What its `worker` command does, but with no lines for a success and with enough threads."""
    from ..app.on_procrastinate import app

    async def run() -> None:
        # asyncio's own pool has only four threads more than the machine has cores.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(concurrency))
        with app.replace_connector(app.connector.get_worker_connector()):
            async with app.open_async():
                await app.run_worker_async(concurrency=concurrency)

    asyncio.run(run())


def stored(site: Site) -> int:
    return count(site.database, "procrastinate_jobs")


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, "procrastinate_jobs WHERE status = 'succeeded'")
