"""On PostgreSQL, `migrate` leaves a site running, and can be run again after it has failed."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from django.contrib.contenttypes.models import ContentType
from django.core.management import CommandError, call_command
from django.db import OperationalError, connection

from django_deadletter.migrations import _operations
from tests.stored.make import APP, address
from tests.support.workers import wait_until

pytestmark = pytest.mark.postgres

ENQUEUE = f"INSERT INTO {APP}_job (state, task, payload) VALUES ('queued', 'shop.ship', '')"
FILES = "SELECT relname, relfilenode FROM pg_class WHERE relkind = 'r'"
UNFINISHED = """SELECT indexrelid::regclass::text FROM pg_index WHERE NOT indisvalid
    UNION ALL SELECT conname FROM pg_constraint WHERE NOT convalidated"""


@pytest.fixture
def connect(transactional_db, cluster):
    """Turns to a new database with the tables of 0.1.0. Returns a way to connect to it."""
    usual = connection.settings_dict["NAME"]

    def turn_to(name):
        connection.close()
        connection.settings_dict["NAME"] = name
        ContentType.objects.clear_cache()

    with psycopg.connect(address(cluster, "postgres"), autocommit=True) as server:
        server.execute("CREATE DATABASE upgraded")
        turn_to("upgraded")
        try:
            migrate("0001")
            yield lambda **options: psycopg.connect(address(cluster, "upgraded"), **options)
        finally:
            turn_to(usual)
            server.execute("DROP DATABASE upgraded WITH (FORCE)")


def migrate(*target):
    try:
        call_command("migrate", APP, *target, verbosity=0, skip_checks=True)
    finally:
        connection.close()


def waiting_in(site, statement):
    """Returns the server's process that waits for a lock in such a statement."""
    find = "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE %s"
    return wait_until(lambda: site.execute(find, [statement]).fetchone())[0]


def test_the_site_does_not_queue_behind_a_migration_that_waits(connect, monkeypatch):
    with connect(autocommit=True) as site, ThreadPoolExecutor() as pool, connect() as report:
        site.execute("SET lock_timeout = '20s'")
        files = set(site.execute(FILES))
        report.execute(f"SELECT FROM {APP}_effect")

        with monkeypatch.context() as patch, pytest.raises(CommandError, match="long transaction"):
            patch.setattr(_operations, "_LOCK_TRIES", 1)
            patch.setattr(_operations, "_LOCK_PAUSE", 0)
            migrate()
        assert set(site.execute(FILES)) == files

        migrating = pool.submit(migrate, "0002")
        waiting_in(site, "LOCK TABLE % ACCESS EXCLUSIVE MODE")
        site.execute(ENQUEUE)
        assert not migrating.done()
        report.commit()
        migrating.result()
        # No table was rewritten, and no job was read.
        assert files < set(site.execute(FILES))
        assert site.execute(UNFINISHED).fetchall() == [("deadletter_job_state",)]


def test_a_migration_that_is_interrupted_in_an_index_can_be_run_again(connect):
    migrate("0002")
    with connect(autocommit=True) as site, ThreadPoolExecutor() as pool, connect() as request:
        site.execute("SET lock_timeout = '20s'")
        request.execute(ENQUEUE)
        migrating = pool.submit(migrate)
        builder = waiting_in(site, "CREATE INDEX CONCURRENTLY %")
        site.execute(ENQUEUE)
        site.execute("SELECT pg_terminate_backend(%s)", [builder])
        with pytest.raises(OperationalError):
            migrating.result()
        assert site.execute(UNFINISHED).fetchall() == [("deadletter_job_parent",)]

        request.commit()
        migrate()
        assert site.execute(UNFINISHED).fetchall() == []
