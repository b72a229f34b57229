"""pgqueuer on asyncpg and uvloop, with its default tables, which are durable and log each job."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import asyncpg
import uvloop
from asgiref.sync import sync_to_async
from django.conf import settings
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from ..support.databases import committed
from ..support.site import Site

DISTRIBUTION = "pgqueuer"
SETTINGS: dict[str, object] = {}
# It never asks Django to close a connection.
CONNECTION: dict[str, object] = {}
# Jobs for each claim and each write of outcomes. The default, 10, is less than half as fast.
BATCH_SIZE = 1000
# Django's ORM refuses to run in the event loop. `acreate` would use one thread, but with several
# the waits for their commits overlap.
ORM_THREADS = 4


def install(site: Site) -> None:
    site.migrate()
    site.finish(site.call(create_tables))


def create_tables() -> None:
    async def run() -> None:
        await (await _connect()).install()

    uvloop.run(run())


def enqueue(kind: str, count: int) -> None:
    async def run() -> None:
        payloads = [b"%d" % number for number in range(count)]
        await (await _connect()).enqueue([kind] * count, payloads, [0] * count)

    uvloop.run(run())


def start(site: Site) -> None:
    for _ in range(2):
        site.call(work)


def work() -> None:
    from ..app.work import perform

    threads = ThreadPoolExecutor(ORM_THREADS)
    perform_in_thread = sync_to_async(perform, thread_sensitive=False, executor=threads)

    async def run() -> None:
        manager = QueueManager(await _connect())

        @manager.entrypoint("noop")
        async def noop(job: Job) -> None:
            perform("noop", int(job.payload))

        @manager.entrypoint("insert")
        async def insert(job: Job) -> None:
            await perform_in_thread("insert", int(job.payload))

        # Aggregation is optional work, and would rewrite the rows whose commit is timed.
        await manager.run(batch_size=BATCH_SIZE, log_aggregation_interval=timedelta(0))

    uvloop.run(run())


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, "pgqueuer_log WHERE status = 'successful'")


async def _connect() -> Queries:
    database = settings.DATABASES["default"]
    address = {key.lower(): database[key] for key in ("HOST", "PORT", "USER")}
    return Queries(AsyncpgDriver(await asyncpg.connect(**address, database=database["NAME"])))
