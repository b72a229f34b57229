"""A worker takes few connections however many threads it has, and no job suffers for that."""

import resource
from contextlib import ExitStack
from importlib.util import find_spec

import psycopg
import pytest
from django.db import connection

from django_deadletter import enqueue_many
from django_deadletter.models import Effect, Job, Worker
from django_deadletter.monitoring import health
from django_deadletter.store.connections.limits import Budget, Limit, lowest_limit
from tests.support.database import sql
from tests.support.metrics import scrape
from tests.support.workers import SHORT_LEASE, wait_for, wait_until
from tests.testapp import connection_tasks as tasks
from tests.testapp.models import Entry

pytestmark = pytest.mark.postgres

ONE_CONNECTION = ("--processes", 1, "--threads", 4, "--connections", 1)


def sessions(where="true"):
    return sql(
        f"""SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
            AND pid <> pg_backend_pid() AND backend_type = 'client backend' AND {where}"""
    )[0][0]


def most_sessions_until(condition):
    counts = []
    wait_until(lambda: counts.append(sessions()) or condition())
    return max(counts)


def all_have_ended():
    return not Job.objects.filter(finished_at=None).exists()


def endings():
    return set(Job.objects.values_list("state", "attempts"))


def value_of(result):
    wait_for(result, "succeeded")
    result.refresh()
    return result.return_value


def waiting(seconds=0.0):
    """The slots that the latest heartbeat shows to have waited for this long."""
    slots = [slot for worker in Worker.objects.all() for slot in health.slots_of(worker)]
    return [slot for slot in slots if (slot.waiting_for or -1) > seconds]


@pytest.fixture
def role(workers):
    """Make a role with a limit on its connections, and return the settings that use it."""

    def create(limit):
        sql(f"CREATE ROLE few LOGIN CONNECTION LIMIT {limit} IN ROLE pg_read_all_data")
        sql("GRANT pg_write_all_data TO few")
        return {"USER": "few"}

    yield create
    workers.close()
    sql("DROP ROLE IF EXISTS few")


@pytest.fixture
def fill_role():
    """Take all the connections that the role has left, as a busy site would."""
    with ExitStack() as stack:

        def fill():
            where = connection.get_connection_params() | {"user": "few"}
            with pytest.raises(psycopg.OperationalError, match="too many"):
                while True:
                    stack.enter_context(psycopg.connect(**where))
            return stack

        yield fill


@pytest.fixture
def usual_file_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 1024), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(
    ("processes", "threads", "with_orm", "most"), [(2, 150, 0, 10), (1, 500, 100, 5 + 20)]
)
def test_hundreds_of_jobs_run_at_once_on_few_connections(
    workers, usual_file_limit, processes, threads, with_orm, most
):
    count = processes * threads
    enqueue_many(tasks.gathers, [{"uses_orm": n < with_orm} for n in range(count)])
    worker = workers.start("--processes", processes, "--threads", threads)

    assert most_sessions_until(lambda: len(workers.marks("gathered")) == count) <= most
    workers.release("gathered")
    assert most_sessions_until(all_have_ended) <= most

    assert endings() == {("succeeded", 1)}
    assert Entry.objects.count() == with_orm
    assert worker.log.count("Jobs wait for a connection") <= bool(with_orm)
    assert "could exceed" not in worker.log


def test_under_a_low_limit_the_worker_warns_and_every_job_succeeds(workers, role):
    enqueue_many(tasks.charges, [{"n": n} for n in range(60)])
    worker = workers.start("--threads", 20, database=role(12))

    most = most_sessions_until(all_have_ended)

    assert endings() == {("succeeded", 1)}
    assert set(Effect.objects.values_list("state", flat=True)) == {"done"}
    assert worker.log.count("could exceed the database's limit of 12 connections") == 1
    assert most < 12
    assert "The server says" not in worker.log


def test_jobs_make_do_with_the_connections_that_other_clients_leave(workers, role, fill_role):
    worker = workers.start("--processes", 1, "--threads", 8, database=role(20))
    value_of(tasks.reads_session.enqueue())
    wait_until(lambda: sessions("usename = 'few'") == 5)
    fill_role()

    enqueue_many(tasks.charges, [{"n": n} for n in range(20)])

    wait_until(all_have_ended)
    assert endings() == {("succeeded", 1)}
    assert "The server says" in worker.log


def test_a_wait_is_shown_and_logged_and_is_no_part_of_the_time_out(workers, lead, client):
    tasks.occupies.enqueue("transaction")
    worker = workers.start(*ONE_CONNECTION, lease=SHORT_LEASE)
    workers.wait_for_marks("occupies")
    results = [tasks.impatient.enqueue(where) for where in ("handler", "thread", "effect")]

    # That is longer than their time-out and the lease after which a slot counts as hung.
    wait_until(lambda: len(waiting(1 + SHORT_LEASE)) == 3)
    assert not any(map(health.is_hung, waiting()))
    page = client.get("/admin/django_deadletter/worker/").text
    assert (page.count("Waiting for a connection"), page.count("Hung")) == (3, 0)
    assert scrape()["worker_slots_waiting", Worker.objects.get().name] == 3
    assert 1 <= worker.log.count("Jobs wait for a connection to 'default'") < 3
    workers.release("occupies")

    for result in results:
        assert wait_for(result, "succeeded").attempts == 1
    wait_until(lambda: not waiting())


def test_the_time_out_runs_on_after_a_wait(workers):
    tasks.occupies.enqueue("transaction")
    workers.start(*ONE_CONNECTION, lease=SHORT_LEASE)
    workers.wait_for_marks("occupies")
    result = tasks.hangs_after_waiting.enqueue()
    wait_until(waiting)
    workers.release("occupies")
    assert wait_for(result, "dead").reason.startswith("timed_out")


def test_only_a_connection_that_nothing_would_miss_is_taken_from_a_running_job(workers):
    sql("CREATE FUNCTION mine() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(1)'")
    try:
        needed = ["transaction", "cursor", "driver", "SET app.tenant = 'a'", "SELECT mine()"]
        results = [tasks.occupies.enqueue(how) for how in [*needed, "SELECT now()"]]
        workers.start("--processes", 1, "--threads", 7, "--connections", 6)
        workers.wait_for_marks("occupies", 6)
        value_of(tasks.reads_session.enqueue())
        workers.release("occupies")
        assert [value_of(result) for result in results] == [True] * 5 + [False]
    finally:
        sql("DROP FUNCTION mine")


def test_slots_pass_on_a_clean_connection_and_never_a_changed_one(workers):
    leaves = [None] * 40 + ["SET app.tenant = 'acme'", None, None] * 8
    results = list(map(tasks.reads_session.enqueue, leaves))
    workers.burst(*ONE_CONNECTION)
    backends, tenants = zip(*map(value_of, results), strict=True)
    assert set(tenants) == {None}
    assert len(set(backends[:40])) < 20


@pytest.mark.skipif(not find_spec("django_tenants"), reason="django-tenants is not installed")
def test_each_job_keeps_its_tenant_as_connections_move_between_slots(workers):
    names = [None, "acme", "globex"] * 10
    results = [tasks.as_tenant.enqueue(name, pauses=n % 4 == 0) for n, name in enumerate(names)]
    workers.burst(
        *ONE_CONNECTION,
        database={"ENGINE": "django_tenants.postgresql_backend"},
        TENANT_LIMIT_SET_CALLS=True,
    )
    paths = [f"{name}, public" if name else "public" for name in names]
    assert list(map(value_of, results)) == [[path, path] for path in paths]


def test_jobs_that_hold_every_connection_and_wait_for_their_threads_get_one_more(workers):
    enqueue_many(tasks.waits_for_its_thread, [{}] * 12)
    worker = workers.burst(*ONE_CONNECTION, lease=SHORT_LEASE)
    assert endings() == {("succeeded", 1)}
    assert "opens 1 beyond its bound" in worker.log
    assert "opens 2" not in worker.log


def test_jobs_that_use_two_databases_in_opposite_orders_both_finish(workers):
    tasks.uses_both.enqueue("default", "other"), tasks.uses_both.enqueue("other", "default")
    same = {name: connection.settings_dict[name] for name in ("ENGINE", "NAME", "USER", "HOST")}
    same["PORT"] = connection.settings_dict["PORT"]
    workers.start(*ONE_CONNECTION, lease=SHORT_LEASE, DATABASES={"default": same, "other": same})
    workers.wait_for_marks("both", 2)
    workers.release("both")
    wait_until(all_have_ended)
    assert endings() == {("succeeded", 1)}


def test_connections_that_threads_leave_open_are_taken_back(workers):
    enqueue_many(tasks.leaves_threads, [{}] * 2)
    worker = workers.burst(*ONE_CONNECTION)
    assert endings() == {("succeeded", 1)}
    assert "beyond its bound" not in worker.log


def test_an_idle_worker_gives_its_handlers_connections_back(workers):
    workers.start("--processes", 1, lease=SHORT_LEASE)
    backend, _ = value_of(tasks.reads_session.enqueue())
    wait_until(lambda: not sessions(f"pid = {backend}"))
    assert value_of(tasks.reads_session.enqueue())[0] != backend


@pytest.mark.parametrize("task", [tasks.impatient, tasks.performs_later], ids=["handler", "effect"])
def test_a_full_server_is_waited_for_and_costs_no_attempt(workers, role, fill_role, task):
    worker = workers.start("--processes", 1, database=role(12), lease=SHORT_LEASE)
    workers.release("later")
    wait_until(lambda: sessions("usename = 'few'") == 3)
    with fill_role():
        result = task.enqueue()
        wait_until(lambda: waiting(2.5))
        assert "The server says: too many connections for role" in worker.log
    assert wait_for(result, "succeeded").attempts == 1


def test_a_handlers_idle_connection_makes_way_for_the_workers_own(workers, role, fill_role):
    workers.start("--processes", 1, database=role(12))
    value_of(tasks.reads_session.enqueue())
    wait_until(lambda: sessions("usename = 'few'") == 4)
    fill_role()
    workers.release("later")
    assert wait_for(tasks.performs_later.enqueue(), "succeeded").attempts == 1


def test_the_lowest_limit_is_found(transactional_db):
    assert lowest_limit(connection) == Limit(97, "max_connections")
    other = connection.copy()
    other.settings_dict["USER"] = "limited"
    sql("CREATE ROLE limited LOGIN CONNECTION LIMIT 30")
    try:
        assert lowest_limit(other) == Limit(30, "the role's limit")
        sql(f"ALTER DATABASE {connection.settings_dict['NAME']} CONNECTION LIMIT 9")
        assert lowest_limit(other) == Limit(9, "the database's limit")
        assert lowest_limit(connection) == Limit(97, "max_connections")
    finally:
        other.close()
        sql(f"ALTER DATABASE {connection.settings_dict['NAME']} CONNECTION LIMIT -1")
        sql("DROP ROLE limited")


@pytest.mark.parametrize(
    ("processes", "threads", "chosen", "limit", "bound", "warns"),
    [
        (2, 500, None, 97, 20, False),
        (2, 1, None, 20, 6, False),
        (2, 50, None, 20, 6, True),
        (2, 1, 80, 97, 80, False),
        (2, 1, 95, 97, 90, True),
        (48, 1, None, 97, 48, True),
        (2, 500, 400, None, 400, False),
    ],
)
def test_the_bound_leaves_room_for_the_worker_and_by_default_for_others(
    processes, threads, chosen, limit, bound, warns
):
    budget, limit = Budget(processes, chosen), limit and Limit(limit, "max_connections")
    assert (budget.for_handlers(limit), bool(budget.warning(threads, limit))) == (bound, warns)
