"""A database that restarts, goes quiet, sits behind a pooler or stays locked."""

import json
import os
import threading
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import connection, transaction
from django.db.models import F

from django_deadletter import enqueue_many
from django_deadletter.errors import ClaimLost
from django_deadletter.models import Attempt, Job, Worker
from django_deadletter.records import Ending, Outcome
from django_deadletter.store import db, jobs, outcomes
from tests.support import inline
from tests.support.network import Relay, find_pgbouncer, pgbouncer
from tests.support.workers import SHORT_LEASE, is_alive, job_of, wait_for, wait_until
from tests.testapp import tasks, worker_tasks

postgres, sqlite = pytest.mark.postgres, pytest.mark.sqlite


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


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


@postgres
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


@postgres
def test_a_worker_that_starts_before_the_database_says_so_once_and_waits(workers, relay):
    relay.refusing = True
    impatient, worker = (workers.start(database={"PORT": relay.port}, lease=3) for _ in range(2))
    wait_until(lambda: "Waiting for the database" in worker.log and "Waiting" in impatient.log)
    impatient.stop()

    relay.refusing = False

    wait_for(worker_tasks.quick.enqueue(), "succeeded")
    assert worker.log.count("Waiting for the database") == 1


@postgres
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


@postgres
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


@postgres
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


@postgres
def test_a_claim_whose_answer_was_lost_is_handed_back(workers, relay):
    relay.lose_commit_after = b"picked"
    result = worker_tasks.quick.enqueue()
    worker = workers.burst(database={"PORT": relay.port, "OPTIONS": {"sslmode": "disable"}})
    assert "Waiting for the database" in worker.log
    assert (job_of(result).state, job_of(result).attempts) == ("succeeded", 1)


@postgres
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


@postgres
def test_everything_works_through_pgbouncer_in_transaction_mode(workers, cluster):
    if not find_pgbouncer() and not os.environ.get("CI"):
        pytest.skip("PgBouncer is not installed")
    with pgbouncer(cluster.port) as port:
        worker = workers.start(database={"PORT": port})
        enqueue_many(worker_tasks.keyed, [{"key": n % 5} for n in range(100)])
        wait_for(worker_tasks.fails.enqueue(1), "succeeded")
        wait_for(worker_tasks.crashes.enqueue("exit"), "dead")
        run_query_job()
        wait_until(lambda: not Job.objects.filter(finished_at=None).exists())
        worker.stop()
    assert [len(workers.marks(f"key-{key}")) for key in range(5)] == [1] * 5
    assert "Waiting for the database" not in worker.log


@postgres
@pytest.mark.parametrize(
    "database",
    [
        {"OPTIONS": {"pool": True}},
        {"CONN_MAX_AGE": 0},
        {"CONN_MAX_AGE": None, "AUTOCOMMIT": False},
        {"OPTIONS": {"server_side_binding": True, "isolation_level": 3}},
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
    wait_until(lambda: len(others()) <= 4)
    worker.stop()
    assert "Waiting for the database" not in worker.log
    wait_until(lambda: not others())


@postgres
def test_a_time_out_also_ends_the_query_that_the_handler_started(workers):
    workers.start()
    wait_for(worker_tasks.overruns.enqueue("in the database"), "dead")
    wait_until(lambda: not others(where="query LIKE '%pg_sleep%'"))


@postgres
def test_a_late_write_waits_for_the_reapers_uncommitted_one_and_then_fails(workers):
    tasks.echo.enqueue()
    (claim,) = inline.claim()
    raised = []

    def write_late():
        with pytest.raises(ClaimLost):
            jobs.update_held(claim, checkpoint="1")
        raised.append(outcomes.record([Outcome(claim.id, claim.token, Ending.SUCCEED)]))
        connection.close()

    late = threading.Thread(target=write_late)
    with db.transaction():
        outcomes.record([Outcome(claim.id, claim.token, Ending.HAND_BACK)])
        inline.claim()
        late.start()
        wait_until(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
    late.join()
    assert raised == [[]]
    assert (Job.objects.get().state, Job.objects.get().checkpoint) == ("running", "")


@postgres
def test_a_locked_row_holds_up_only_its_own_outcome(workers):
    locked = worker_tasks.held.enqueue()
    worker_tasks.held.enqueue("next"), worker_tasks.quick.enqueue()
    workers.start("--processes", 1, lease=SHORT_LEASE)
    workers.wait_for_marks("held")
    with transaction.atomic():
        Job.objects.select_for_update().get(pk=locked.id)
        workers.release("held"), workers.release("next")
        workers.wait_for_marks("quick")
    assert wait_for(locked, "succeeded").result


def test_a_job_runs_only_after_its_transaction_commits(workers):
    workers.start(lease=SHORT_LEASE)
    wait_until(Worker.objects.exists)
    with pytest.raises(KeyError), transaction.atomic():
        worker_tasks.quick.enqueue("rolled back")
        raise KeyError
    with transaction.atomic():
        result = worker_tasks.quick.enqueue("committed")
        if connection.vendor == "postgresql":
            workers.wait_for_heartbeats(1)
        assert not workers.marks("committed")
    wait_for(result, "succeeded")
    assert not workers.marks("rolled back")


@sqlite
@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_write_lock_longer_than_the_lease_ends_no_worker_and_reaps_no_job(workers, journal):
    sql(f"PRAGMA journal_mode = {journal}")
    results = [worker_tasks.keyed.enqueue(key, "held") for key in "ab"]
    impatient = {"OPTIONS": {"timeout": 0.3}}
    both = [workers.start("--processes", 1, lease=SHORT_LEASE, database=impatient) for _ in "ab"]
    workers.wait_for_marks("held", 2)

    with db.transaction():
        began = db.now()
        wait_until(lambda: db.now() > began + SHORT_LEASE * 1.5)
    wait_until(lambda: Worker.objects.filter(recovered_at__isnull=False).count() == 2)
    workers.release("held")

    assert [wait_for(result, "succeeded").attempts for result in results] == [1, 1]
    assert len(workers.marks("held")) == 2
    for worker in both:
        worker.stop()
    sql("PRAGMA journal_mode = delete")


def test_an_outcome_that_the_database_refuses_harms_no_other(workers):
    table, refusal = db.JOB, """NEW.result = '"refused"'"""
    if connection.vendor == "postgresql":
        sql(f"ALTER TABLE {table} ADD CONSTRAINT picky CHECK (NOT {refusal.removeprefix('NEW.')})")
        undo = f"ALTER TABLE {table} DROP CONSTRAINT picky"
    else:
        sql(
            f"""CREATE TRIGGER picky BEFORE UPDATE ON {table} WHEN {refusal}
                BEGIN SELECT RAISE(ABORT, 'no'); END"""
        )
        undo = "DROP TRIGGER picky"
    enqueue_many(tasks.echo, [{"value": "refused" if n == 150 else n} for n in range(300)])
    try:
        workers.burst()
    finally:
        sql(undo)
    assert Job.objects.filter(state="succeeded", attempts=1).count() == 300
    assert "the database refused it" in Job.objects.get(result="").reason


def test_with_a_router_every_statement_uses_the_write_database(workers):
    ours = json.loads(workers.environment()["TEST_SETTINGS"])["DATABASES"]["default"]
    unusable = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(workers.folder / "no/such")}
    routed = {
        "DATABASES": {"default": unusable, "replica": unusable, "jobs": ours},
        "DATABASE_ROUTERS": ["tests.worker.router.Router"],
    }
    script = """
from tests.testapp import worker_tasks as tasks
for result in tasks.fails.enqueue(9), tasks.keyed.enqueue(1), tasks.keyed.enqueue(1):
    result.refresh()
tasks.enqueues_another.enqueue(), tasks.crashes.enqueue("exit")
"""
    assert workers.launch("shell", "-c", script, **routed).wait() == 0

    workers.burst(policy={"backoff": 0}, **routed)

    states = Job.objects.order_by("pk").values_list("state", flat=True)
    assert list(states) == ["dead", "succeeded", "skipped", "succeeded", "dead", "succeeded"]


@pytest.mark.parametrize("minutes", [-20, 20])
def test_a_wrong_clock_on_a_worker_changes_no_lease_delay_or_age(workers, minutes):
    long = worker_tasks.held.enqueue()
    workers.start("--processes", 1, lease=SHORT_LEASE)
    workers.wait_for_marks("held")
    now = datetime.now(UTC)
    later = worker_tasks.quick.using(run_after=now + timedelta(minutes=10)).enqueue()
    retried = worker_tasks.fails.enqueue(1)

    skewed = {"TEST_CLOCK_SKEW_MINUTES": str(minutes)}
    workers.start(lease=SHORT_LEASE, policy={"backoff": 300}, env=skewed)

    job = wait_for(retried, "scheduled")
    assert timedelta(minutes=5) <= job.run_at - now < timedelta(minutes=7)
    old = Worker.objects.filter(heartbeat_at__gt=F("started_at"))
    wait_until(lambda: old.count() == 2 and db.now() > job.started_at.timestamp() + SHORT_LEASE)
    assert (job_of(long).state, job_of(later).state) == ("running", "scheduled")
    assert Attempt.objects.count() == 1


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_backoff_keeps_its_length_when_the_clocks_change(workers, use_tz):
    zone, now = ZoneInfo("Europe/Berlin"), datetime.now(UTC)
    offset_in = lambda days: (now + timedelta(days)).astimezone(zone).utcoffset()  # noqa: E731
    days = next(n for n in range(1, 366) if offset_in(n) != offset_in(0))
    result = worker_tasks.fails.enqueue(1)

    policy = {"backoff": [days * 86400], "retry_window": 10**9}
    workers.burst(policy=policy, TIME_ZONE=zone.key, USE_TZ=use_tz)

    job = job_of(result)
    assert abs(job.run_at - job.state_changed_at - timedelta(days)) < timedelta(seconds=1)
    assert abs(job.state_changed_at - now) < timedelta(minutes=5)
