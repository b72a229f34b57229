"""Locks, transactions, routers and clocks, under real workers."""

import json
import threading
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import connection, transaction
from django.db.models import F

from django_deadletter import enqueue_many
from django_deadletter.core.records import Ending, Outcome
from django_deadletter.errors import ClaimLost
from django_deadletter.models import Attempt, Job, Worker
from django_deadletter.store import db, jobs, outcomes
from tests.support import inline
from tests.support.database import sql
from tests.support.workers import SHORT_LEASE, job_of, wait_for, wait_until
from tests.testapp import tasks, worker_tasks

postgres, sqlite = pytest.mark.postgres, pytest.mark.sqlite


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


@postgres
def test_an_effect_that_waits_long_for_a_lock_costs_no_attempt(workers):
    result, waiters = worker_tasks.sends_later.enqueue(), set()

    def has_asked_again():
        # The statement's connection is replaced after each time-out.
        sql("SELECT pg_stat_clear_snapshot()")
        waiters.update(sql("SELECT pid FROM pg_stat_activity WHERE wait_event = 'transactionid'"))
        return len(waiters) >= 3

    workers.start("--processes", 1, lease=SHORT_LEASE)
    workers.wait_for_marks("before")
    with transaction.atomic():
        Job.objects.select_for_update().get()
        workers.release("before")
        wait_until(has_asked_again)
    assert wait_for(result, "succeeded").attempts == 1
