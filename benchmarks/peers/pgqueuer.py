"""
pgqueuer on asyncpg and uvloop, with its default tables, which are durable and log each job.
Its no-op job is a coroutine, which never leaves the event loop.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache
from typing import Any

from django.conf import settings

from ..support.databases import committed, count
from ..support.site import Site
from . import THREADS

REQUIREMENTS = ["pgqueuer[asyncpg]"]
SETTINGS: dict[str, object] = {}
# It never asks Django to close a connection.
CONNECTION: dict[str, object] = {}
JOBS = {"noop": 60_000, "insert": 6_000, "sleep": 2_000}
BULK = 20_000
# Threads for jobs that block, and the options of `QueueManager.run`.
TUNING = {
    # Jobs for each claim and each write of outcomes. The default, 10, is less than half as fast.
    "noop": (1, {"batch_size": 1000}),
    # Django's ORM refuses to run in the event loop. `acreate` would use one thread, but with
    # several the waits for their commits overlap. Larger batches split the jobs unevenly.
    "insert": (4, {"batch_size": 250}),
    # Without a limit, the process that starts first takes most of the jobs.
    "sleep": (THREADS, {"batch_size": THREADS, "max_concurrent_tasks": 8 * THREADS}),
}


@cache
def _client() -> tuple[Any, Any]:
    """An event loop and a connection, which are kept as an async application would keep them."""
    import asyncpg
    import uvloop
    from pgqueuer import AsyncpgDriver, Queries

    async def connect() -> Queries:
        database = settings.DATABASES["default"]
        address = {key.lower(): database[key] for key in ("HOST", "PORT", "USER")}
        return Queries(AsyncpgDriver(await asyncpg.connect(**address, database=database["NAME"])))

    wait = uvloop.new_event_loop().run_until_complete
    return wait, wait(connect())


def create_tables() -> None:
    wait, queries = _client()
    wait(queries.install())


def enqueue_one(kind: str, number: int) -> None:
    wait, queries = _client()
    wait(queries.enqueue(kind, b"%d" % number))


def enqueue(kind: str, count: int) -> None:
    wait, queries = _client()
    wait(queries.enqueue([kind] * count, [b"%d" % n for n in range(count)], [0] * count))


def start(site: Site, kind: str = "noop") -> None:
    for _ in range(2):
        site.call(work, kind, *TUNING[kind])


def work(kind: str, threads: int, options: dict[str, int]) -> None:
    from pgqueuer import Job, QueueManager

    from ..app.work import perform

    pool = ThreadPoolExecutor(threads)
    wait, queries = _client()

    async def run() -> None:
        manager, loop = QueueManager(queries), asyncio.get_running_loop()

        @manager.entrypoint(kind)
        async def handle(job: Job) -> None:
            if kind == "noop":
                perform(kind, int(job.payload))
            else:
                # Cheaper than `sync_to_async`.
                await loop.run_in_executor(pool, perform, kind, int(job.payload))

        # Aggregation is optional work, and would rewrite the rows whose commit is timed.
        await manager.run(**options, log_aggregation_interval=timedelta(0))

    wait(run())


def stored(site: Site) -> int:
    return count(site.database, "pgqueuer")


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, "pgqueuer_log WHERE status = 'successful'")
