"""One durable PostgreSQL for a whole run, and an empty database for each measurement."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from tests.support.postgres import Cluster

# An entry of Django's DATABASES.
Database = dict[str, Any]


def query(database: Database, sql: str) -> list[tuple[Any, ...]]:
    address = {key.lower(): database[key] for key in ("HOST", "PORT", "USER")}
    with psycopg.connect(**address, dbname=database["NAME"], autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


def committed(database: Database, rows: str) -> tuple[int, float]:
    """How many `rows` ("table WHERE ...") there are, and when the last of them was committed."""
    [(count, last)] = query(
        database, f"SELECT count(*), max(pg_xact_commit_timestamp(xmin)) FROM {rows}"
    )
    return count, last.timestamp() if last else 0.0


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
        # The server then knows when a drain ended, so polling for the end can be slow.
        query(server, "ALTER SYSTEM SET track_commit_timestamp = on")
        cluster.stop()
        cluster.start()
        yield server


@contextmanager
def postgres(server: Database, name: str = "benchmark") -> Iterator[Database]:
    query(server, f"CREATE DATABASE {name}")
    try:
        yield {**server, "NAME": name}
    finally:
        query(server, f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def sqlite() -> Iterator[Database]:
    with tempfile.TemporaryDirectory() as folder:
        yield {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/benchmark.sqlite3"}
