"""One durable PostgreSQL for a whole run, and an empty database for each measurement."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg

from tests.support.postgres import Cluster

# An entry of Django's DATABASES.
Database = dict[str, Any]

# Everything else is as initdb leaves it.
SERVER = {
    # The server then knows when a drain ended, so looking for the end can be slow.
    "track_commit_timestamp": "on",
    # For many threads and many workers.
    "max_connections": "300",
    # Loaded, but switched off except where an idle worker's queries are counted.
    "shared_preload_libraries": "pg_stat_statements",
    "compute_query_id": "off",
}


def query(database: Database, sql: str) -> list[tuple[Any, ...]]:
    if "PORT" not in database:
        # Here, so that it adds nothing to the memory of a peer's worker.
        import sqlite3

        with closing(sqlite3.connect(database["NAME"], timeout=30)) as file:
            return file.execute(sql).fetchall()
    address = {key.lower(): database[key] for key in ("HOST", "PORT", "USER")}
    with psycopg.connect(**address, dbname=database["NAME"], autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


def count(database: Database, rows: str) -> int:
    return query(database, f"SELECT count(*) FROM {rows}")[0][0]


def committed(database: Database, rows: str) -> tuple[int, float]:
    """How many `rows` ("table WHERE ...") there are, and when the last of them was committed."""
    if "PORT" not in database:
        # SQLite keeps no such time, so it is when they were seen.
        return count(database, rows), time.time()
    # Counting takes the processor from workers that are still writing, and there is no hurry.
    time.sleep(0.25)
    [(number, last)] = query(
        database, f"SELECT count(*), max(pg_xact_commit_timestamp(xmin)) FROM {rows}"
    )
    return number, last.timestamp() if last else 0.0


@contextmanager
def postgres_server() -> Iterator[Database]:
    with Cluster(durable=True) as cluster:
        server = {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": "127.0.0.1",
            "PORT": cluster.port,
            "USER": "postgres",
            "NAME": "postgres",
        }
        for name, value in SERVER.items():
            query(server, f"ALTER SYSTEM SET {name} = {value}")
        cluster.stop()
        cluster.start()
        yield server


@contextmanager
def postgres(
    server: Database, name: str = "benchmark", template: str = "template1"
) -> Iterator[Database]:
    query(server, f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        yield {**server, "NAME": name}
    finally:
        query(server, f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def sqlite() -> Iterator[Database]:
    with tempfile.TemporaryDirectory() as folder:
        yield {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/benchmark.sqlite3"}
