"""Limits, order, breakers and cancelling across real workers, some of which are killed."""

import signal
import threading
import time
from itertools import groupby

import pytest
from django.db import connection, transaction

from django_deadletter import enqueue_many
from django_deadletter.client.results import moment
from django_deadletter.models import Attempt, DeadLetter, Job, Key, Worker
from django_deadletter.monitoring.inspection import timeline
from django_deadletter.services import job_controls
from django_deadletter.store import db, pauses
from tests.support.cancelling import cancel
from tests.support.workers import SHORT_LEASE, is_alive, job_of, wait_for, wait_until
from tests.testapp import worker_tasks
from tests.testapp.worker_tasks import spans


@pytest.fixture
def fleet(workers, settings):
    def start(task, count, **options):
        settings.DEADLETTER = {"OVERRIDES": {task.module_path: options}}
        given = {"lease": SHORT_LEASE, "deadletter": settings.DEADLETTER}
        started = [workers.start("--threads", 2, **given) for _ in range(count)]
        wait_until(lambda: Worker.objects.count() == count)
        return started

    return start


def wait_until_all_succeed(count):
    wait_until(lambda: not Job.objects.filter(finished_at=None).exists())
    assert Job.objects.filter(state="succeeded").count() == count
    assert not any(key.holders for key in Key.objects.all())


def run_spans_and_kill_a_worker(workers, started):
    """Returns each key's events. An attempt that was killed ends at the moment of its death."""
    enqueue_many(spans, [{"key": key, "number": n} for n in range(15) for key in "abc"])
    (held,) = workers.wait_for_marks("mid-job")
    next(w for w in started if held["pid"] in w.tree()).signal_tree(signal.SIGKILL)
    workers.release("mid-job")
    wait_until_all_succeed(45)
    events = workers.marks("spans")
    for event in list(events):
        own = [e for e in events if (e["job"], e["pid"]) == (event["job"], event["pid"])]
        if own[-1] is event and event["event"] == "start":
            last_sign = max(e["at"] for e in events if e["pid"] == event["pid"])
            events.append({**event, "event": "end", "at": last_sign})
    events.sort(key=lambda event: event["at"])
    return [[event for event in events if event["key"] == key] for key in "abc"]


def most_at_once(events):
    running = most = 0
    for event in events:
        running += 1 if event["event"] == "start" else -1
        most = max(most, running)
    return most


def test_no_limit_is_exceeded_and_no_key_stays_blocked(workers, fleet):
    started = fleet(spans, 3, concurrency_key="{key}", concurrency_limit=2)
    assert max(map(most_at_once, run_spans_and_kill_a_worker(workers, started))) == 2


def test_no_order_is_broken(workers, fleet):
    started = fleet(spans, 3, ordering_key="{key}")
    for events in run_spans_and_kill_a_worker(workers, started):
        assert [number for number, _ in groupby(e["number"] for e in events)] == [*range(15)]
        assert most_at_once(events) == 1


def test_a_rate_limit_holds_across_workers_when_one_is_killed(workers, fleet):
    by_key = run_spans_and_kill_a_worker(workers, fleet(spans, 2, rate_limit=[15, 1]))
    boot = time.time() - time.monotonic()
    starts = sorted(boot + e["at"] for events in by_key for e in events if e["event"] == "start")
    last_claims = Job.objects.values_list("attempted_at", flat=True)
    claims = sorted([*last_claims, *Attempt.objects.values_list("started_at", flat=True)])
    # A job is let through between its claim and its start, however slow the machine is.
    assert min(b - a.timestamp() for a, b in zip(claims, starts[15:], strict=False)) >= 1


def test_a_breaker_rides_out_an_outage_that_outlasts_the_retry_window(workers, fleet):
    task, window = worker_tasks.is_refused_for_now, 3
    fleet(task, 2, breaker=3, retry_window=window)
    began = db.now()
    enqueue_many(task, [{}] * 150)
    wait_until(lambda: pauses.in_force().exists() and db.now() > began + window + 1)

    workers.release("provider")

    wait_until_all_succeed(150)
    assert len(workers.marks("refused")) < 100
    assert not DeadLetter.objects.exists()


def test_an_outage_heals_with_no_option_set_and_a_burst_waits_for_the_backlog(workers):
    enqueue_many(worker_tasks.is_refused_for_now, [{}] * 15)
    worker = workers.start(policy={"max_attempts": 2, "backoff": [0.5]}, lease=SHORT_LEASE)
    wait_until(lambda: "waits for an outage to end" in worker.log and "has begun" in worker.log)
    worker.stop()

    workers.release("provider")
    worker_tasks.is_refused_for_now.enqueue()

    assert "is over" in workers.burst().log
    assert set(Job.objects.values_list("state", flat=True)) == {"succeeded"}


def test_a_small_tenant_waits_behind_few_of_a_large_tenants_jobs(workers, settings):
    task = worker_tasks.imports
    enqueue_many(task, [{"tenant": "large"}] * 5000)
    workers.start()
    workers.wait_for_marks("imported", 500)
    small = job_of(task.enqueue("small"))
    enqueued = db.now()

    started = wait_for(small, "succeeded").started_at
    # These are all that a worker can have claimed and not yet run, and those claimed since.
    ahead = Job.objects.filter(started_at__lt=started, finished_at__gt=moment(enqueued))
    assert ahead.count() < 60 and Job.objects.filter(started_at__lt=started).count() < 5000


def test_a_running_job_that_is_cancelled_is_stopped_and_its_effect_is_in_doubt(workers):
    plain, sending = worker_tasks.held.enqueue(), worker_tasks.sends.enqueue()
    workers.start(lease=SHORT_LEASE)
    pids = [workers.wait_for_marks(name)[0]["pid"] for name in ("held", "sending")]

    for result in plain, sending:
        cancel(int(result.id), "wrong customer")

    assert wait_for(plain, "cancelled").reason == "cancelled: wrong customer"
    assert wait_for(sending, "dead").dead_letter.category == "effect_in_doubt"
    assert not any(map(is_alive, pids))


def test_with_threads_a_cancellation_warns_of_its_neighbour_and_is_in_its_timeline(workers):
    cancelled, neighbour = worker_tasks.held.enqueue(), worker_tasks.held.enqueue("neighbour")
    workers.start("--processes", 1, "--threads", 3, "--grace", 0.2, lease=SHORT_LEASE)
    workers.wait_for_marks("held"), workers.wait_for_marks("neighbour")
    warning = "Other jobs in its process at the last heartbeat: 1."
    wait_until(lambda: warning in " ".join(job_controls.preview_cancel(job_of(cancelled))))

    cancel(int(cancelled.id), "wrong customer")

    assert timeline.of(wait_for(cancelled, "cancelled"))[-1].text == "Stopped by a person"
    workers.wait_for_marks("neighbour", 2)
    workers.release("neighbour")
    job = wait_for(neighbour, "succeeded")
    assert job.budget == ""
    assert f"stopped to cancel job {cancelled.id}" in timeline.of(job)[1].text


@pytest.mark.postgres
def test_a_unique_job_is_held_until_its_second_caller_commits(workers, settings):
    settings.DEADLETTER = {"OVERRIDES": {worker_tasks.quick.module_path: {"unique_key": "{name}"}}}
    first = worker_tasks.quick.enqueue()
    with transaction.atomic():
        assert worker_tasks.quick.enqueue().id == first.id
        workers.start(lease=SHORT_LEASE)
        wait_until(Worker.objects.exists)
        workers.wait_for_heartbeats(1)
        assert job_of(first).state == "queued"
    wait_for(first, "succeeded")


def test_callers_that_race_for_a_unique_key_get_one_job_and_no_error(transactional_db, settings):
    settings.DEADLETTER = {"OVERRIDES": {worker_tasks.quick.module_path: {"unique_key": "{name}"}}}
    together, ids = threading.Barrier(4), []

    def enqueue():
        for number in range(10):
            together.wait(30)
            ids.append(worker_tasks.quick.enqueue(str(number)).id)
        connection.close()

    threads = [threading.Thread(target=enqueue) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (len(ids), len(set(ids)), Job.objects.count()) == (40, 10, 10)
