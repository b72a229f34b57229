"""A database that can be reached and takes no writes: it is read-only, or its disk is full."""

import json
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from django_deadletter.bridges.streams import consume
from django_deadletter.models import Attempt, Effect, Job
from django_deadletter.store import db
from django_deadletter.testing import run_jobs
from tests.support.database import sql
from tests.support.disks import SmallDisk, can_make_disks
from tests.support.metrics import TOKEN, WITH_TOKEN
from tests.support.workers import wait_for, wait_until
from tests.testapp.models import Entry

from . import writing_tasks as tasks

READY = "The database is ready."


def databases(workers, **more):
    """Settings with more aliases for the test's database, each with these OPTIONS."""
    ours = json.loads(workers.environment()["TEST_SETTINGS"])["DATABASES"]["default"]
    return {"default": ours} | {alias: ours | {"OPTIONS": more[alias]} for alias in more}


@contextmanager
def demoted():
    """Make every session read-only. It yields a function after which new sessions can write."""
    sql("SET default_transaction_read_only = off")
    sql("ALTER SYSTEM SET default_transaction_read_only = on")
    sql("SELECT pg_reload_conf()")
    setting = "SELECT reset_val FROM pg_settings WHERE name = 'default_transaction_read_only'"
    wait_until(lambda: sql(setting) == [("on",)])
    name = connection.settings_dict["NAME"]
    try:
        yield lambda: sql(f"ALTER DATABASE {name} SET default_transaction_read_only = off")
    finally:
        sql("ALTER SYSTEM RESET default_transaction_read_only")
        sql("SELECT pg_reload_conf()")
        wait_until(lambda: sql(setting) == [("off",)])
        sql(f"ALTER DATABASE {name} RESET default_transaction_read_only")


@pytest.mark.postgres
def test_connections_kept_through_a_failover_are_replaced_and_cost_no_attempt(workers):
    results = [tasks.writes.enqueue(), tasks.writes.enqueue("shop")]
    results += tasks.has_two_effects.enqueue(), tasks.writes_atomically.enqueue()
    worker = workers.start("--threads", 2, lease=6, DATABASES=databases(workers, shop={}))
    workers.wait_for_marks("connected", 4)

    with demoted() as promote:
        promote()
        workers.release("connected")
        assert [wait_for(result, "succeeded").attempts for result in results] == [1] * 4
        # Only maintenance queues a job that is due later.
        soon = timezone.now() + timedelta(seconds=0.3)
        wait_for(tasks.writes.using(run_after=soon).enqueue(), "succeeded")

    assert (Entry.objects.count(), Attempt.objects.count()) == (4, 0)
    assert [len(workers.marks(name)) for name in ("first", "second")] == [1, 1]
    assert "was handed back: attempt=1 reason='database_read_only'" in worker.log


@pytest.mark.postgres
def test_a_job_that_writes_where_it_cannot_uses_up_its_attempts(workers):
    results = [tasks.is_at_fault.enqueue(how) for how in ("replica", "transaction", "session")]
    replica = {"options": "-c default_transaction_read_only=on"}

    worker = workers.burst("--processes", 1, DATABASES=databases(workers, replica=replica))

    for result in results:
        job = wait_for(result, "dead")
        assert job.attempts == 2 and job.reason.startswith("database_read_only")
    assert "Waiting for the database" not in worker.log


@pytest.mark.postgres
@pytest.mark.parametrize("first", ["write", "effect"])
def test_a_consumers_kept_connection_is_replaced_and_costs_no_attempt(transactional_db, first):
    sql("SET default_transaction_read_only = on")

    consume(tasks.consumes, json.dumps({"first": first}), source="failover", offset=first)
    run_jobs()

    assert list(Job.objects.values_list("state", "attempts")) == [("succeeded", 1)]
    assert (Entry.objects.count(), Effect.objects.get().state) == (1, "done")


@pytest.mark.postgres
def test_health_names_a_read_only_database_but_not_a_kept_connection(workers, client, settings):
    settings.DEADLETTER = WITH_TOKEN
    sql("SET default_transaction_read_only = on")
    assert client.get("/health").status_code == 200
    with demoted():
        connection.close()
        answer = client.get("/health", headers=TOKEN)
        sql("SET default_transaction_read_only = off")
    assert (answer.status_code, answer.json()["status"]) == (503, "database_read_only")


@pytest.fixture
def full_disk(workers):
    """Yields the workers' database settings, and a context in which the database cannot grow."""
    if connection.vendor == "sqlite":
        yield from _sqlite_at_its_limit()
    elif can_make_disks():
        yield from _tables_on_a_small_disk()
    else:
        pytest.skip("A small disk needs user namespaces")


def _sqlite_at_its_limit():
    @contextmanager
    def filled():
        sql("CREATE TABLE ballast (data)")
        left = limit - sql("PRAGMA page_count")[0][0] + sql("PRAGMA freelist_count")[0][0]
        sql(f"INSERT INTO ballast VALUES (zeroblob({(left - 2) * 4092}))")
        yield
        sql("DROP TABLE ballast")

    limit = sql("PRAGMA page_count")[0][0] + 1000
    sql(limited := f"PRAGMA max_page_count = {limit}")
    yield {"OPTIONS": {"init_command": limited}}, filled
    connection.close()


def _tables_on_a_small_disk():
    @contextmanager
    def filled():
        disk.fill()
        yield
        disk.free()

    def move(space):
        for model in Job, Effect, Entry:
            sql(f"ALTER TABLE {model._meta.db_table} SET TABLESPACE {space}")

    with SmallDisk(8) as disk:
        sql(f"CREATE TABLESPACE small LOCATION '{disk.path}'")
        move("small")
        yield {}, filled
        move("pg_default")
        sql("DROP TABLESPACE small")


def test_a_full_disk_is_a_named_outage_that_costs_no_job_and_no_result(
    workers, full_disk, client, deadletter, settings
):
    settings.DEADLETTER = WITH_TOKEN
    database, filled = full_disk
    results = [tasks.writes_much.enqueue()]
    worker = workers.start(database=database, lease=3)
    workers.wait_for_marks("connected")
    results.append(tasks.charges.enqueue())
    workers.wait_for_marks("charging")

    with filled():
        began = db.now()
        workers.release("connected"), workers.release("charging")
        wait_until(lambda: "The database's disk is full." in worker.log)
        answer = client.get("/health", headers=TOKEN)
        assert (answer.status_code, answer.json()["status"]) == (503, "database_full")
        code, output = deadletter("health")
        assert code == 1 and "The database's disk is full." in output
        wait_until(lambda: db.now() > began + 2.2)  # Past the effect's time-out.
        assert READY not in worker.log
        assert len(workers.marks("connected")) == 1

    assert [wait_for(result, "succeeded").attempts for result in results] == [1, 1]
    assert (len(workers.marks("charging")), workers.marks("charged")[0]["size"]) == (1, 40_000)
    assert (worker.log.count("Waiting for the database"), worker.log.count(READY)) == (1, 1)
    assert client.get("/health").status_code == 200
    worker.stop()


@pytest.mark.postgres
def test_a_result_outlasts_a_lease_that_a_read_only_database_cannot_renew(workers):
    result = tasks.charges.enqueue()
    worker = workers.start("--processes", 1, lease=1.5)
    workers.wait_for_marks("charging")

    with demoted():
        began = db.now()
        workers.release("charging")
        wait_until(lambda: db.now() > began + 2)
        assert "The database is read-only." in worker.log and READY not in worker.log

    assert wait_for(result, "succeeded").attempts == 1
    assert len(workers.marks("charging")) == 1
