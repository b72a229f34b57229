"""
DBOS, for the protected job only: a queued workflow with two steps, and no key.
It exports no telemetry, and without a key for Conductor it connects only to the database.
"""

import signal

from django.conf import settings

from ..support.databases import committed, count
from ..support.site import Site

REQUIREMENTS = ["dbos"]
SETTINGS: dict[str, object] = {}
# It has a pool of its own, and the job does not use Django's connection.
CONNECTION: dict[str, object] = {}
JOBS = {"protected": 1_000}
QUEUE = "benchmark"
# By default it looks once a second, and the first process to look takes every job.
TUNING = {"worker_concurrency": 32, "polling_interval_sec": 0.02}


def _url() -> str:
    return "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**settings.DATABASES["default"])


def create_tables() -> None:
    from dbos import DBOS

    DBOS.migrate(_url())


def enqueue(kind: str, count: int) -> None:
    from dbos import DBOSClient
    from sqlalchemy import create_engine

    engine = create_engine(_url().replace("postgresql:", "postgresql+psycopg:"))
    client = DBOSClient(system_database_engine=engine, application_name="benchmark")
    client.register_queue(QUEUE, **TUNING)
    options = {"queue_name": QUEUE, "workflow_name": "protected"}
    with engine.begin() as connection:
        for number in range(count):
            client.enqueue_in_transaction(connection, options, kind, number)
    client.destroy()


def start(site: Site, kind: str) -> None:
    # With one name, the second to start would "recover" the jobs that the first is running.
    for name in "first", "second":
        site.call(work, name)


def work(name: str) -> None:
    from dbos import DBOS

    from ..app import on_dbos  # noqa: F401

    config = {"name": "benchmark", "system_database_url": _url(), "executor_id": name}
    DBOS(config={**config, "enable_otlp": False, "log_level": "WARNING"})
    DBOS.launch()
    signal.pause()


def successes(site: Site) -> tuple[int, float]:
    return committed(site.database, "dbos.workflow_status WHERE status = 'SUCCESS'")


def steps_done(site: Site) -> int:
    return count(site.database, "dbos.operation_outputs")
