"""Errors that real databases raise."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db.utils import ConnectionHandler

from django_deadletter.policy.recognise import recognise
from tests.support.failures import raised, verdict
from tests.support.network import find_pgbouncer, pgbouncer
from tests.support.ports import free_port


@pytest.fixture
def connect(transactional_db, settings):
    """Opens further connections to the test database, each as a function that runs SQL."""
    opened = []

    def connect(**changes):
        database = ConnectionHandler({"default": settings.DATABASES["default"] | changes})[
            "default"
        ]
        database.inc_thread_sharing()
        opened.append(database)
        return lambda sql: database.commit() if sql == "COMMIT" else database.cursor().execute(sql)

    yield connect
    for database in opened:
        database.close()


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM no_such_table",
        'SELECT * FROM "database is locked"',
        "NONSENSE",
        "INSERT INTO auth_group (name) VALUES (NULL)",
    ],
)
def test_a_mistake_in_a_query_is_not_transient(connect, sql):
    assert recognise(raised(connect(), sql)) is None


@pytest.mark.sqlite
def test_a_locked_sqlite_database_is_transient(connect):
    connect()("BEGIN IMMEDIATE")
    error = raised(connect(OPTIONS={"timeout": 0}), "BEGIN IMMEDIATE")
    assert verdict(error) == verdict(error.__cause__) == ("transient", "database_locked", None)


@pytest.mark.postgres
def test_a_database_that_is_down_is_transient(connect):
    error = raised(connect(PORT=free_port()), "SELECT 1")
    assert verdict(error) == ("transient", "database_unavailable", None)


@pytest.mark.postgres
def test_a_lost_connection_is_transient_and_so_is_its_next_use(connect):
    run = connect()
    for sql in ["SELECT pg_terminate_backend(pg_backend_pid())", "SELECT 1"]:
        assert verdict(raised(run, sql)) == ("transient", "database_unavailable", None)


@pytest.mark.postgres
def test_a_connection_that_is_lost_in_its_commit_behind_a_pooler_is_transient(connect, cluster):
    if not find_pgbouncer() and not os.environ.get("CI"):
        pytest.skip("PgBouncer is not installed")
    with pgbouncer(cluster.port) as port:
        run = connect(PORT=port)
        # A cursor that outlives its transaction is run by the commit.
        ending = "SELECT pg_terminate_backend(pg_backend_pid())"
        run(f"BEGIN; DECLARE ending CURSOR WITH HOLD FOR {ending}")
        error = raised(run, "COMMIT")
    assert verdict(error) == ("transient", "database_unavailable", None)


@pytest.mark.postgres
@pytest.mark.parametrize("limit", ["lock_timeout", "statement_timeout"])
def test_a_time_out_in_the_database_is_transient(connect, limit):
    connect()("BEGIN; LOCK auth_group")
    waiter = connect()
    waiter(f"SET {limit} = 200")
    error = raised(waiter, "SELECT * FROM auth_group")
    assert verdict(error) == verdict(error.__cause__) == ("transient", limit, None)


@pytest.mark.postgres
def test_a_serialisation_failure_is_transient(connect):
    first, second = connect(), connect()
    first("INSERT INTO auth_group (name) VALUES ('old')")
    first("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT * FROM auth_group")
    second("UPDATE auth_group SET name = 'new' WHERE name = 'old'")
    error = raised(first, "DELETE FROM auth_group WHERE name = 'old'")
    assert verdict(error) == ("transient", "serialization_failure", None)


@pytest.mark.postgres
def test_a_deadlock_is_transient(connect):
    first, second = connect(), connect()
    lock = "SELECT pg_advisory_xact_lock({})".format
    first(f"BEGIN; {lock(1)}")
    second(f"BEGIN; {lock(2)}")
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(first, lock(2)), pool.submit(second, lock(1))]
    (error,) = filter(None, [wait.exception() for wait in waits])
    assert verdict(error) == ("transient", "deadlock", None)
