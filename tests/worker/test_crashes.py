"""Processes that die, freeze or overrun."""

import json
import os
import signal
import sys

import pytest
from django.db import connection

from django_deadletter import enqueue_many, errors
from django_deadletter.models import Attempt, DeadLetter, Job
from tests.support.workers import SHORT_LEASE, is_alive, job_of, wait_for, wait_until
from tests.testapp import worker_tasks


def history(result):
    return list(Attempt.objects.filter(job_id=result.id).values_list("category", "outcome"))


def test_after_sigkill_the_children_die_and_the_job_runs_again_with_its_history(workers):
    result = worker_tasks.held.enqueue()
    doomed = workers.start(lease=SHORT_LEASE, deadletter={"CODE_VERSION": "old"})
    workers.wait_for_marks("held")
    family = doomed.tree()

    doomed.process.kill()

    wait_until(lambda: not any(map(is_alive, family)))
    workers.release("held")
    workers.burst(policy={"backoff": SHORT_LEASE}, deadletter={"CODE_VERSION": "new"})
    assert (job_of(result).state, job_of(result).attempts) == ("succeeded", 2)
    lost = Attempt.objects.get()
    assert (lost.category, lost.code_version) == ("worker_lost", "old")
    assert f":{doomed.process.pid}:" in lost.worker
    result.refresh()
    assert result.errors[0].exception_class is errors.WorkerLost


def test_reap_alone_takes_back_a_lost_job(workers):
    result = worker_tasks.held.enqueue()
    doomed = workers.start(lease=SHORT_LEASE)
    workers.wait_for_marks("held")
    doomed.signal_tree(signal.SIGKILL)

    def reaped():
        command = workers.launch("deadletter", "reap", "--json")
        assert command.wait() == 0
        return json.loads(command.log[command.log.index("{") :])

    wait_until(lambda: reaped()["reaped"] == 1)
    assert job_of(result).state == "queued"


@pytest.mark.parametrize("task", [worker_tasks.held, worker_tasks.saves_late])
def test_a_worker_that_wakes_after_its_lease_changes_nothing(workers, task):
    name = "held" if task is worker_tasks.held else "attempt-1"
    result = task.enqueue()
    frozen = workers.start(lease=SHORT_LEASE)
    workers.wait_for_marks(name)
    # Frozen in the middle of a read or a write, it would keep SQLite's file locked.
    with connection.cursor() as cursor:
        cursor.execute("BEGIN EXCLUSIVE" if connection.vendor == "sqlite" else "BEGIN")
        frozen.signal_tree(signal.SIGSTOP)
        cursor.execute("COMMIT")
    workers.release(name), workers.release("attempt-2")
    workers.burst()
    finished = Job.objects.values().get()
    assert (finished["state"], finished["attempts"]) == ("succeeded", 2)

    frozen.signal_tree(signal.SIGCONT)

    wait_until(lambda: "no longer this worker's" in frozen.log)
    wait_for(worker_tasks.quick.enqueue(), "succeeded")
    frozen.stop()
    assert Job.objects.values().get(pk=result.id) == finished
    assert history(result) == [("worker_lost", "retried")]


def test_a_worker_that_finds_its_job_gone_stops_it(workers):
    result = worker_tasks.held.enqueue()
    workers.start(lease=SHORT_LEASE)
    (started,) = workers.wait_for_marks("held")
    Job.objects.filter(pk=result.id).delete()
    wait_until(lambda: not is_alive(started["pid"]))
    wait_for(worker_tasks.quick.enqueue(), "succeeded")


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("segfault", "killed by SIGSEGV"),
        ("oom", "killed by SIGKILL"),
        ("exit", "exited with code 3"),
    ],
)
def test_a_job_that_kills_its_process_is_dead_after_three_attempts_and_alone(workers, how, reason):
    enqueue_many(worker_tasks.quick, [{}] * 200)
    poison = worker_tasks.crashes.enqueue(how)
    enqueue_many(worker_tasks.quick, [{}] * 200)

    workers.burst(policy={"backoff": 0})

    letter = DeadLetter.objects.get()
    assert (letter.job_id, letter.job.attempts) == (int(poison.id), 3)
    assert (letter.category, letter.reason) == ("worker_lost", reason)
    assert ("in crashes" in letter.last_error.traceback) == (how == "segfault")
    assert Job.objects.filter(state="succeeded", attempts=1).count() == 400
    assert len(workers.marks("quick")) == 400


def test_a_crash_among_threads_counts_for_no_job_until_it_happens_alone(workers):
    neighbours = [worker_tasks.held.enqueue() for _ in range(2)]
    poison = worker_tasks.crashes.enqueue("segfault", after="fuse")
    workers.start("--processes", 1, "--threads", 3, policy={"max_attempts": 1})
    workers.wait_for_marks("held", 2), workers.wait_for_marks("fuse")
    workers.release("fuse")
    wait_until(lambda: history(poison))
    workers.release("held")

    wait_for(poison, "dead")
    for result in neighbours:
        wait_for(result, "succeeded")
        assert set(history(result)) == {("worker_lost", "suspect")}


def test_a_job_that_takes_its_whole_worker_down_ends_dead_and_its_neighbours_do_not(workers):
    neighbours = [worker_tasks.held.enqueue() for _ in range(2)]
    poison = worker_tasks.crashes.enqueue("whole worker")

    for restarts in range(6):
        if restarts == 2:  # By now the three have been lost together twice.
            workers.release("held")
        if workers.start("--burst", "--processes", 3, lease=2).wait() == 0:
            break

    assert DeadLetter.objects.get().job_id == int(poison.id)
    assert [outcome for _, outcome in history(poison)] == [
        *["suspect"] * 2,
        *["retried"] * 2,
        "dead",
    ]
    for result in neighbours:
        assert job_of(result).state == "succeeded"
        assert history(result) == [("worker_lost", "suspect")] * 2


@pytest.mark.parametrize("how", ["in C", "swallowing everything", "with subprocesses"])
def test_an_overrun_is_stopped_with_all_that_it_started_and_the_slot_works_again(workers, how):
    late, behind = worker_tasks.overruns.enqueue(how), worker_tasks.quick.enqueue()

    workers.burst("--processes", 1)

    error = job_of(late).dead_letter.last_error
    assert (error.category, error.number) == ("timeout", 1)
    assert "time-out of 0.5 s" in error.message
    assert "in overruns" in error.traceback
    assert (job_of(behind).state, job_of(behind).attempts) == ("succeeded", 1)
    started = [mark["child"] for mark in workers.marks("started")]
    assert len(started) == (2 if how == "with subprocesses" else 0)
    assert not any(map(is_alive, [workers.marks("overruns")[0]["pid"], *started]))


def test_with_threads_an_overrun_costs_its_neighbours_nothing(workers):
    brief = worker_tasks.held.enqueue("brief")
    long = [worker_tasks.held.enqueue("long") for _ in range(2)]
    late = worker_tasks.overruns.enqueue("swallowing everything")
    worker = workers.start("--processes", 1, "--threads", 4, "--grace", 3)
    (stuck,) = workers.wait_for_marks("overruns")

    workers.release("brief")
    wait_for(late, "dead")
    assert not is_alive(stuck["pid"])

    for _ in range(2):
        worker_tasks.held.enqueue("long")
    workers.wait_for_marks("long", 2 + 4)
    workers.release("long")
    for result in brief, *long:
        assert wait_for(result, "succeeded").attempts == 1
    assert Attempt.objects.get().job_id == int(late.id)
    worker.stop()


def test_a_thread_that_keeps_the_gil_costs_its_neighbours_no_attempt(workers):
    *neighbours, hog = (worker_tasks.beside_a_hog.enqueue(n == 3) for n in range(4))
    workers.burst("--processes", 1, "--threads", 4, "--grace", 1)
    assert job_of(hog).dead_letter.category == "timeout"
    assert [job_of(result).state for result in neighbours] == ["succeeded"] * 3


def test_a_worker_whose_fork_server_dies_exits_with_an_error(workers):
    worker_tasks.held.enqueue()
    worker = workers.start()
    workers.wait_for_marks("held")
    family = worker.tree()
    os.kill(family[1], signal.SIGKILL)
    assert worker.wait() == 1
    assert "fork server has died" in worker.log
    wait_until(lambda: not any(map(is_alive, family)))


def test_a_child_that_outlives_its_supervisor_ends_without_a_traceback(workers):
    worker_tasks.held.enqueue()
    worker = workers.start()
    (held,) = workers.wait_for_marks("held")
    supervisor, fork_server, *_ = worker.tree()
    os.kill(fork_server, signal.SIGSTOP)  # Or it would be first to end the child.
    try:
        os.kill(supervisor, signal.SIGKILL)
        worker.wait()
        workers.release("held")
        wait_until(lambda: not is_alive(held["pid"]))
    finally:
        os.kill(fork_server, signal.SIGCONT)
    assert "Traceback" not in worker.log


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a process adopt orphans.")
def test_an_orphan_is_adopted_and_leaves_no_zombie_for_a_container_without_init(workers):
    worker_tasks.leaves_an_orphan.enqueue()
    worker = workers.start("--processes", 1)
    orphan = workers.wait_for_marks("orphan")[0]["child"]
    family = worker.tree()
    os.kill(orphan, signal.SIGKILL)
    assert orphan in family
    wait_until(lambda: orphan not in worker.tree())
