"""What a job leaves on its database connection does not reach the next job."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.db.models import Count
from psycopg.sql import SQL, Identifier

from django_deadletter.store import db
from django_deadletter.store.connections import ConnectionCleaner
from tests.support.database import sql
from tests.support.workers import job_of
from tests.testapp import session_tasks, tasks
from tests.testapp.models import Entry

TENANTS = "django_tenants.postgresql_backend"
with_tenants = pytest.mark.skipif(
    not find_spec("django_tenants"), reason="django-tenants is not installed"
)


@pytest.fixture
def run(transactional_db):
    """Run a function as the next job of one slot, which is a thread with its own connection."""
    cleaners = []

    def as_job(function, *arguments):
        cleaners[:] = cleaners or [ConnectionCleaner()]
        with cleaners[0]:
            return function(*arguments)

    with ThreadPoolExecutor(1) as thread:
        yield lambda *call: thread.submit(as_job, *call).result()
        thread.submit(connections.close_all).result()


@pytest.fixture
def configure(transactional_db, monkeypatch):
    """Change the database's settings, for the connections that other threads make from now on."""
    usual = connections.settings["default"]
    return lambda **given: monkeypatch.setitem(connections.settings, "default", usual | given)


@pytest.fixture
def acme(transactional_db):
    sql(
        """CREATE SCHEMA acme;
           CREATE FUNCTION acme.enter() RETURNS text LANGUAGE sql
               AS $$ SELECT set_config('app.tenant', 'acme', false) $$"""
    )
    yield
    sql("DROP SCHEMA acme CASCADE")


def driver():
    connection.ensure_connection()
    return connection.connection


def passing_on(execute, *arguments):
    return execute(*arguments)


TENANT = "SELECT current_setting('app.tenant', true)"
TEMPORARY = "SELECT to_regclass('scratch')"
ON_POSTGRES = [
    ("SET search_path = acme", "SHOW search_path"),
    ("/* why; */ set\nrole pg_monitor", "SELECT current_user"),
    ("SELECT 1; SET TIME ZONE 'Asia/Tokyo'", "SHOW timezone"),
    ("SET SESSION statement_timeout = 9000", "SHOW statement_timeout"),
    ("SELECT set_config('app.tenant', 'true', false)", TENANT),
    ("SELECT set_config('app.x', 'x', true), set_config('app.tenant', 'a', false)", TENANT),
    ("DO $$ BEGIN SET app.tenant = 'acme'; END $$", TENANT),
    ("SELECT acme.enter()", TENANT),
    ("CREATE TEMPORARY TABLE scratch (n int)", TEMPORARY),
    ("SELECT 1 AS n INTO TEMP scratch", TEMPORARY),
    ("SELECT pg_try_advisory_lock(7)", "SELECT pg_advisory_unlock(7)"),
    ("LISTEN news", "SELECT count(*) FROM pg_listening_channels()"),
    ("PREPARE mine AS SELECT 1", "SELECT count(*) FROM pg_prepared_statements"),
]
ON_SQLITE = [
    ("PRAGMA foreign_keys = OFF", "PRAGMA foreign_keys"),
    ("ATTACH ':memory:' AS other", "SELECT count(*) FROM pragma_database_list WHERE seq > 1"),
    ("CREATE TEMP TABLE scratch (n int)", "SELECT count(*) FROM sqlite_temp_master"),
]


def assert_left_and_gone(run, leave, question):
    before = run(sql, question)
    # Twice, because the second time a function is already known.
    for _ in range(2):
        assert run(lambda: (leave(), sql(question))[1]) != before
        run(leave)
        assert run(sql, question) == before


@pytest.mark.postgres
def test_state_in_a_postgresql_session_is_gone(run, acme, subtests):
    for statement, question in ON_POSTGRES:
        with subtests.test(statement):
            assert_left_and_gone(run, lambda s=statement: sql(s), question)


@pytest.mark.sqlite
def test_state_in_an_sqlite_connection_is_gone(run, subtests):
    for statement, question in ON_SQLITE:
        with subtests.test(statement):
            assert_left_and_gone(run, lambda s=statement: sql(s), question)


@pytest.mark.postgres
def test_state_is_gone_whichever_way_it_was_sent(run):
    for leave in (
        lambda: driver().execute("SET app.tenant = 'acme'"),
        lambda: sql(SQL("SET app.tenant = {}").format(Identifier("acme"))),
        lambda: connection.cursor().callproc("set_config", ["app.tenant", "acme", False]),
    ):
        assert_left_and_gone(run, leave, TENANT)
    run(lambda: setattr(driver(), "read_only", True))
    run(transaction.atomic(lambda: Entry.objects.create(label="written")))


def test_attributes_of_the_wrapper_are_put_back_without_reconnecting(run):
    def leave():
        connection.force_debug_cursor, connection.customer = True, "acme"
        connection.execute_wrappers.append(passing_on)
        return driver()

    def look():
        has_customer = hasattr(connection, "customer")
        return connection.force_debug_cursor, has_customer, connection.execute_wrappers, driver()

    opened = run(leave)
    assert run(look) == (False, False, [], opened)


def test_a_job_that_moves_its_connection_to_another_database_moves_no_other_job(
    run, configure, tmp_path
):
    def move():
        is_sqlite = connection.vendor == "sqlite"
        connection.settings_dict["NAME"] = str(tmp_path / "other") if is_sqlite else "postgres"
        connection.close()
        return connection.introspection.table_names()

    configure()
    assert run(move) == []
    assert run(Entry.objects.count) == 0


def test_what_the_project_sets_up_on_connecting_stays(run, configure):
    is_sqlite = connection.vendor == "sqlite"
    change, question = (
        ("PRAGMA cache_size = {}", "PRAGMA cache_size")
        if is_sqlite
        else ("SET app.tenant = {}", "SELECT current_setting('app.tenant')::int, current_user")
    )
    usual = [(123,)] if is_sqlite else [(123, "pg_monitor")]

    def set_up(connection, **kwargs):
        connection.region = "north"
        if passing_on not in connection.execute_wrappers:
            connection.execute_wrappers.append(passing_on)
        sql(change.format(123))

    def leave_and_then_connect():
        connection.execute_wrappers.append(lambda *arguments: passing_on(*arguments))
        sql(change.format(456))

    def look():
        return connection.region, connection.execute_wrappers.copy(), sql(question), driver()

    configure(OPTIONS={} if is_sqlite else {"assume_role": "pg_monitor"})
    connection_created.connect(set_up)
    try:
        run(leave_and_then_connect)
        assert run(look) == ("north", [passing_on], usual, run(driver))
    finally:
        connection_created.disconnect(set_up)


def test_an_ordinary_job_keeps_its_connection_and_costs_no_statement(run):
    def ordinary():
        with transaction.atomic(), db.transaction():
            Entry.objects.update_or_create(label="a; SET ROLE b")
            Entry.objects.update(label="c")
            assert Entry.objects.aggregate(n=Count("pk")) == {"n": 1}
            if connection.vendor == "postgresql":
                sql("SET LOCAL statement_timeout = 9000")
        assert len(list(Entry.objects.iterator())) == 1
        tasks.echo.enqueue()
        Entry.objects.all().delete()
        sent.clear()

    def note(execute, statement, *arguments):
        sent.append(statement)
        return execute(statement, *arguments)

    sent = []
    connection_created.connect(receiver := lambda **kw: connection.execute_wrappers.append(note))
    try:
        opened = run(driver)
    finally:
        connection_created.disconnect(receiver)
    run(ordinary)
    run(lambda: None)
    assert sent == []
    assert run(lambda: (driver(), connection.execute_wrappers)) == (opened, [note])


@pytest.mark.postgres
def test_hand_written_sql_that_leaves_nothing_keeps_its_connection(run):
    opened = run(driver)
    for statement in (
        "SELECT set_config('app.tenant', lower('A)'), true), now(), random()",
        "SELECT pg_advisory_xact_lock(7)",
        "SELECT count(*) AS temperature FROM testapp_entry",
        "UPDATE testapp_entry\nSET label = 'a'",
    ):
        run(sql, statement)
        assert run(driver) is opened, statement


@pytest.mark.postgres
@with_tenants
@pytest.mark.parametrize("limit_set_calls", [False, True])
def test_a_tenant_is_left_without_reconnecting(run, configure, acme, settings, limit_set_calls):
    from django_tenants.utils import schema_context

    def visit():
        with schema_context("acme"):
            sql("SELECT 1")

    def look():
        path = driver().execute("SHOW search_path").fetchall()
        return connection.schema_name, path, sql("SHOW search_path"), driver()

    settings.TENANT_LIMIT_SET_CALLS = limit_set_calls
    configure(ENGINE=TENANTS)
    opened = run(lambda: connection.set_schema("acme") or driver())
    for leave in (
        lambda: None,
        lambda: connection.set_schema("acme"),
        lambda: connection.set_schema("acme") or sql("SELECT 1"),
        lambda: sql("SET search_path = acme"),
        visit,
    ):
        run(leave)
        assert run(look) == ("public", [("public",)], [("public",)], opened)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("sqlite", marks=pytest.mark.sqlite),
        pytest.param("postgres", marks=pytest.mark.postgres),
        pytest.param("tenants", marks=[pytest.mark.postgres, with_tenants]),
    ],
)
def test_a_worker_records_such_a_job_and_runs_the_next_one_clean(workers, kind):
    statement, schema, question = {
        "sqlite": ("PRAGMA query_only = ON", None, "PRAGMA query_only"),
        "postgres": ("SET search_path = acme", None, "SELECT count(*) FROM testapp_entry"),
        "tenants": ("SELECT 1", "acme", "SELECT count(*) FROM testapp_entry"),
    }[kind]
    left = session_tasks.leaves.enqueue(statement, schema=schema)
    failed = session_tasks.leaves.enqueue(statement, schema=schema, fails=True)
    looked = session_tasks.looks.enqueue(question)

    workers.burst("--processes", 1, database={"ENGINE": TENANTS} if schema else {})

    looked.refresh()
    assert (job_of(left).state, job_of(failed).state) == ("succeeded", "dead")
    assert looked.return_value == [False, 0]


@pytest.mark.postgres
@pytest.mark.parametrize("schema", [None, pytest.param("acme", marks=with_tenants)])
def test_an_atomic_job_s_success_is_recorded_whatever_role_and_path_it_chose(workers, schema):
    results = [
        session_tasks.leaves_atomically.enqueue(statement, schema)
        for statement in (
            "SET search_path = acme",
            "SET LOCAL search_path = acme",
            "SET LOCAL ROLE pg_monitor",
            "SELECT set_config('role', 'pg_monitor', true)",
            "SET ROLE pg_monitor",
        )
    ]

    workers.burst("--processes", 1, database={"ENGINE": TENANTS} if schema else {})

    assert [job_of(result).state for result in results] == ["succeeded"] * 5
    paths = [mark["path"] for mark in workers.marks("committed")]
    assert paths == ["acme", *[schema or '"$user", public'] * 4]
