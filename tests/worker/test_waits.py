"""Steps, sleeps, events and gathers on real workers."""

import os
import signal

import pytest
from django.db import connection, transaction

from django_deadletter import send_event
from django_deadletter.models import Event, Job
from tests.support import inline
from tests.support.workers import job_of, wait_for, wait_until
from tests.testapp import worker_tasks
from tests.testapp.models import Entry

from . import waiting_tasks

# No poll comes within a test's time.
NO_POLLING = {"lease": 36000, "deadletter": {"POLL_INTERVAL": 3600}}


def labels():
    return [entry.label.partition(": ")[2] for entry in Entry.objects.order_by("pk")]


def value_of(result):
    wait_for(result, "succeeded")
    result.refresh()
    return result.return_value


def test_a_sleep_frees_its_slot_outlives_its_worker_and_uses_no_attempt(workers):
    long, short = (waiting_tasks.sleeps.enqueue(seconds) for seconds in (3600, 0.2))
    other = worker_tasks.quick.enqueue()

    workers.burst("--processes", 1)
    assert (job_of(long).state, job_of(other).state) == ("waiting", "succeeded")
    workers.start("--processes", 1)

    job = wait_for(short, "succeeded")
    assert (job.finished_at - job.started_at).total_seconds() >= 0.2
    assert (job.attempts, job_of(long).state) == (1, "waiting")
    assert labels() == ["before", "before", "after"]


@pytest.mark.postgres
def test_an_event_wakes_its_jobs_without_a_poll_once_it_has_committed(workers):
    results = [waiting_tasks.waits.enqueue("paid") for _ in range(3)]
    workers.start("--processes", 1, **NO_POLLING)
    for result in results:
        wait_for(result, "waiting")

    with transaction.atomic():
        send_event("paid", "rolled back")
        transaction.set_rollback(True)
    with transaction.atomic():
        send_event("paid", "by card")

    assert [value_of(result) for result in results] == ["by card"] * 3


def test_an_event_that_comes_as_the_wait_begins_is_not_missed(workers):
    result = waiting_tasks.is_slow_to_wait.enqueue("paid")
    workers.start("--processes", 1)
    workers.wait_for_marks("about to wait")

    send_event("paid", "by card")
    # Neither the sender nor maintenance has found a job to wake, and neither will look again.
    wait_until(lambda: Event.objects.get().delivered_at)
    workers.release("about to wait")

    assert value_of(result) == "by card"


@pytest.mark.postgres
def test_an_event_that_commits_after_the_wait_began_is_found_although_its_sender_died(workers):
    result = waiting_tasks.waits.enqueue("paid")
    with transaction.atomic():
        send_event("paid", "by card")
        connection.run_on_commit.clear()
        workers.start("--processes", 1)
        wait_for(result, "waiting")

    assert value_of(result) == "by card"


def test_a_step_that_is_killed_is_rolled_back_and_the_one_before_it_is_not_repeated(workers):
    result = waiting_tasks.is_held_in_a_step.enqueue()
    workers.start("--processes", 1)
    (held,) = workers.wait_for_marks("in the step")

    os.kill(held["pid"], signal.SIGKILL)
    workers.wait_for_marks("in the step", 2)
    workers.release("in the step")

    wait_for(result, "succeeded")
    assert labels() == ["first", "second, in attempt 2"]


@pytest.mark.parametrize("slots", [(1, 1), (2, 4)], ids=["one slot", "threads"])
def test_each_parent_goes_on_once_with_its_own_members(workers, slots):
    counts = [0, 1, 7, 30]
    parents = [waiting_tasks.adds_squares.enqueue(count) for count in counts]

    workers.burst("--processes", slots[0], "--threads", slots[1])

    assert set(Job.objects.values_list("state", "attempts")) == {("succeeded", 1)}
    assert [value_of(parent) for parent in parents] == [[0, 0], [1, 0], [7, 91], [30, 8555]]
    assert sorted(mark["job"] for mark in workers.marks("gathered")) == sorted(
        p.id for p in parents
    )
    assert sorted(labels()) == sorted(f"member {n}" for count in counts for n in range(count))


def test_a_parent_goes_on_in_a_worker_that_has_run_nothing_else(workers):
    parent = waiting_tasks.adds_squares.enqueue(2)
    inline.run_once(), inline.run_once()

    workers.burst("--processes", 1)

    assert value_of(parent) == [2, 1]


def test_async_handlers_take_steps_and_wait_side_by_side_in_threads(workers):
    results = [waiting_tasks.does_it_all_in_async.enqueue(f"number:{n}") for n in range(4)]
    workers.start("--processes", 1, "--threads", 4)
    wait_until(lambda: Job.objects.filter(state="waiting").count() == 4)

    for number in range(4):
        send_event(f"number:{number}", number)

    assert [value_of(result) for result in results] == [[number, 1] for number in range(4)]
    assert sorted(labels()) == ["async"] * 4 + [f"member {number}" for number in range(4)]
