"""A PostgreSQL that restarts, goes quiet or sits behind a pooler."""

import os

import pytest
from django.db import connection

from django_deadletter import enqueue_many
from django_deadletter.models import Job
from django_deadletter.store import db
from tests.support.database import sql
from tests.support.network import Relay, find_pgbouncer, pgbouncer
from tests.support.workers import SHORT_LEASE, is_alive, job_of, wait_for, wait_until
from tests.testapp import session_tasks, worker_tasks

pytestmark = pytest.mark.postgres


def others(columns="pid", where="true"):
    """The other sessions in the test's database."""
    return sql(
        f"""SELECT {columns} FROM pg_stat_activity WHERE datname = current_database()
            AND pid <> pg_backend_pid() AND backend_type = 'client backend' AND {where}"""
    )


def run_query_job():
    result = worker_tasks.queries.enqueue()
    assert wait_for(result, "succeeded").attempts == 1
    result.refresh()
    return result.return_value


@pytest.fixture
def relay(cluster):
    with Relay(cluster.port) as running:
        yield running


def test_outcomes_held_through_a_restart_are_recorded_and_nothing_is_reaped(workers, cluster):
    ends_meanwhile = worker_tasks.held.enqueue("meanwhile")
    runs_on = worker_tasks.held.enqueue("after")
    keyed = worker_tasks.keyed.enqueue("k", "keyed")
    worker = workers.start("--processes", 3, lease=SHORT_LEASE)
    workers.start("--queues", "mail", lease=SHORT_LEASE)
    for name in "meanwhile", "after", "keyed":
        workers.wait_for_marks(name)

    connection.close()
    cluster.stop("immediate")
    try:
        workers.release("meanwhile")
        # A whole lease has passed once the keyed job has been stopped.
        wait_until(lambda: not is_alive(workers.marks("keyed")[0]["pid"]))
    finally:
        cluster.start()

    wait_until(lambda: "The database is ready" in worker.log)
    workers.release("after"), workers.release("keyed")
    for result in ends_meanwhile, runs_on, keyed:
        assert wait_for(result, "succeeded").attempts == 1
    assert [len(workers.marks(name)) for name in ("meanwhile", "after", "keyed")] == [1, 1, 2]
    assert worker.log.count("Waiting for the database") == 1


def test_a_worker_that_starts_before_the_database_says_so_once_and_waits(workers, relay):
    relay.refusing = True
    impatient, worker = (workers.start(database={"PORT": relay.port}, lease=3) for _ in range(2))
    wait_until(lambda: "Waiting for the database" in worker.log and "Waiting" in impatient.log)
    impatient.stop()

    relay.refusing = False

    wait_for(worker_tasks.quick.enqueue(), "succeeded")
    assert worker.log.count("Waiting for the database") == 1


def test_dropped_connections_cost_no_attempt_and_the_worker_listens_again(workers):
    # With polls and heartbeats this rare, only a notification can start a job in time.
    workers.start("--processes", 1, lease=3600, deadletter={"POLL_INTERVAL": 3600})
    before = run_query_job()
    dropped = {pid for pid, _ in others("pid, pg_terminate_backend(pid, 10000)")}
    idle = "state = 'idle' AND state_change < now() - interval '1.2 s' AND query LIKE '%queued%'"
    wait_until(lambda: others(where=idle))

    after = run_query_job()

    assert before["backend"] in dropped
    assert (after["pid"], after["backend"] in dropped) == (before["pid"], False)


def test_silent_connections_are_replaced_before_the_lease_ends(workers, relay):
    lease = SHORT_LEASE * 2
    long = worker_tasks.held.enqueue()
    workers.start(database={"PORT": relay.port}, lease=lease)
    workers.start("--queues", "mail", lease=lease)
    workers.wait_for_marks("held")
    before = run_query_job()

    relay.go_silent()

    assert run_query_job()["backend"] != before["backend"]
    wait_for(worker_tasks.fails.enqueue(1), "succeeded")
    workers.release("held")
    assert wait_for(long, "succeeded").attempts == 1


def test_a_connection_that_was_slow_to_open_is_not_taken_for_a_silent_one(workers):
    # As when the first of several hosts is down: connecting outlasts a third of the lease.
    slow_to_open = {"OPTIONS": {"options": "-c post_auth_delay=1"}}
    sql(
        f"""CREATE FUNCTION far_away() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN PERFORM pg_sleep(0.25); RETURN NULL; END';
            CREATE TRIGGER far_away BEFORE INSERT ON {db.WORKER} EXECUTE FUNCTION far_away()"""
    )
    try:
        result = worker_tasks.quick.enqueue()
        workers.start("--processes", 1, database=slow_to_open, lease=2.7)
        wait_for(result, "succeeded")
    finally:
        sql("DROP FUNCTION far_away CASCADE")


def test_a_claim_whose_answer_was_lost_is_handed_back(workers, relay):
    relay.lose_commit_after = b"picked"
    result = worker_tasks.quick.enqueue()
    worker = workers.burst(database={"PORT": relay.port, "OPTIONS": {"sslmode": "disable"}})
    assert "Waiting for the database" in worker.log
    assert (job_of(result).state, job_of(result).attempts) == ("succeeded", 1)


def test_a_worker_that_is_cut_off_stops_its_keyed_job_and_another_runs_it(workers, relay):
    result = worker_tasks.keyed.enqueue("k", "held")
    workers.start(database={"PORT": relay.port}, lease=SHORT_LEASE)
    (first,) = workers.wait_for_marks("held")
    workers.start()

    relay.cut_off()

    workers.wait_for_marks("held", 2)
    assert not is_alive(first["pid"])
    workers.release("held")
    assert wait_for(result, "succeeded").attempts == 2


def test_everything_works_through_pgbouncer_in_transaction_mode(workers, cluster):
    if not find_pgbouncer() and not os.environ.get("CI"):
        pytest.skip("PgBouncer is not installed")
    with pgbouncer(cluster.port) as port:
        worker = workers.start(database={"PORT": port})
        enqueue_many(worker_tasks.keyed, [{"key": n % 5} for n in range(100)])
        wait_for(worker_tasks.fails.enqueue(1), "succeeded")
        wait_for(worker_tasks.crashes.enqueue("exit"), "dead")
        wait_for(session_tasks.leaves.enqueue("SET application_name = mine"), "succeeded")
        run_query_job()
        wait_until(lambda: not Job.objects.filter(finished_at=None).exists())
        worker.stop()
    assert [len(workers.marks(f"key-{key}")) for key in range(5)] == [1] * 5
    assert "Waiting for the database" not in worker.log


@pytest.mark.parametrize(
    "database",
    [
        {"OPTIONS": {"pool": True}},
        {"CONN_MAX_AGE": 0},
        {"CONN_MAX_AGE": None, "AUTOCOMMIT": False},
        {"OPTIONS": {"server_side_binding": True, "prepare_threshold": 0, "isolation_level": 3}},
    ],
    ids=str,
)
def test_no_connection_is_shared_or_leaked(workers, database):
    results = [worker_tasks.queries.enqueue() for _ in range(30)]
    worker = workers.start(database=database, deadletter={"CHILD_MAX_JOBS": 5})
    wait_for(worker_tasks.keyed.enqueue("k"), "succeeded")
    wait_for(worker_tasks.fails.enqueue(9), "dead")
    for result in results:
        wait_for(result, "succeeded")
        result.refresh()

    pairs = {(result.return_value["pid"], result.return_value["backend"]) for result in results}
    assert len(pairs) == len({pid for pid, _ in pairs}) == len({backend for _, backend in pairs})
    wait_until(lambda: len(others()) <= 5)  # The supervisor, two children, and two of maintenance.
    worker.stop()
    assert "Waiting for the database" not in worker.log
    wait_until(lambda: not others())


def test_a_time_out_also_ends_the_query_that_the_handler_started(workers):
    workers.start()
    wait_for(worker_tasks.overruns.enqueue("in the database"), "dead")
    wait_until(lambda: not others(where="query LIKE '%pg_sleep%'"))
