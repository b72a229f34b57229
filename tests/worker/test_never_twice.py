"""Atomic jobs and effects, under workers that die, freeze or lose their database."""

import os
import signal

import pytest
from django.db import connection

from django_deadletter.core.records import Ending, Outcome
from django_deadletter.models import Effect, Job
from django_deadletter.store import outcomes
from tests.support.workers import SHORT_LEASE, enqueue_by_name, job_of, wait_for, wait_until
from tests.testapp import worker_tasks
from tests.testapp.models import Entry


def labels():
    return list(Entry.objects.values_list("label", flat=True))


@pytest.mark.parametrize("victim", ["child", "worker"])
def test_an_atomic_job_that_is_killed_writes_once(workers, victim):
    result = worker_tasks.writes_atomically.enqueue()
    worker = workers.start(lease=SHORT_LEASE)
    (first,) = workers.wait_for_marks("before the commit")

    if victim == "child":
        os.kill(first["pid"], signal.SIGKILL)
    else:
        worker.signal_tree(signal.SIGKILL)
        workers.start()
    workers.wait_for_marks("before the commit", 2)
    workers.release("before the commit")

    wait_for(result, "succeeded")
    assert (labels(), Job.objects.count()) == (["attempt 2"], 2)


@pytest.mark.postgres
@pytest.mark.parametrize("isolation", [2, 3], ids=["read committed", "repeatable read"])
def test_an_atomic_job_that_has_lost_its_claim_commits_nothing(workers, isolation):
    result = worker_tasks.writes_atomically.enqueue()
    # The long lease keeps the supervisor from noticing first.
    worker = workers.start(lease=600, database={"OPTIONS": {"isolation_level": isolation}})
    workers.wait_for_marks("before the commit")
    job = job_of(result)
    outcomes.record([Outcome(job.pk, job.token, Ending.RETRY, delay=600)])

    workers.release("before the commit")

    wait_until(lambda: "no longer this worker's" in worker.log)
    assert (labels(), Job.objects.get().state) == ([], "scheduled")


@pytest.mark.postgres
def test_heartbeats_do_not_disturb_an_atomic_job_under_repeatable_read(workers):
    result = worker_tasks.writes_atomically.enqueue()
    workers.start(lease=SHORT_LEASE, database={"OPTIONS": {"isolation_level": 3}})
    workers.wait_for_marks("before the commit")
    workers.wait_for_heartbeats(2)
    workers.release("before the commit")
    assert wait_for(result, "succeeded").attempts == 1


SLOW_TO_REPORT = """
from django_deadletter import errors, task
from django_deadletter.core.compat import signals
from django_deadletter.worker.channels import ReportWriter
from tests.testapp.worker_tasks import hold, mark

@task
def dies():
    raise errors.InvalidInput

@task
def runs_beside():
    hold("beside")

def finished(task_result, **kwargs):
    mark("finished", task=task_result.task.name)

def send_late(writer, report, send=ReportWriter.send):
    if report.outcome and report.outcome.failure:
        hold("before the report")  # As if other threads kept the GIL.
    send(writer, report)

signals.task_finished.connect(finished)
ReportWriter.send = send_late
"""


def test_a_death_that_a_child_has_written_itself_is_not_taken_for_a_lost_job(workers):
    (workers.folder / "late.py").write_text(SLOW_TO_REPORT)
    beside, dead = enqueue_by_name("late.runs_beside"), enqueue_by_name("late.dies")
    worker = workers.start("--processes", 1, "--threads", 2, lease=SHORT_LEASE)
    workers.wait_for_marks("beside")
    wait_for(dead, "dead")
    workers.wait_for_heartbeats(2)
    workers.release("before the report")
    workers.release("beside")
    wait_for(beside, "succeeded")
    worker.stop()

    assert len(workers.marks("beside")) == 1
    assert sorted(mark["task"] for mark in workers.marks("finished")) == ["dies", "runs_beside"]
    assert "no longer" not in worker.log


def test_commit_hooks_of_an_atomic_job_are_not_taken_for_a_lost_job(workers):
    result = worker_tasks.writes_atomically.enqueue("in a commit hook")
    worker = workers.start(lease=SHORT_LEASE)
    wait_for(result, "succeeded")
    workers.wait_for_heartbeats(2)
    workers.release("in a commit hook")
    workers.wait_for_marks("hook finished")
    worker.stop()
    assert "no longer" not in worker.log


def test_an_effect_cut_short_by_a_deploy_is_in_doubt_and_not_repeated(workers):
    result = worker_tasks.sends.enqueue()
    worker = workers.start("--grace", 0)
    workers.wait_for_marks("sending")
    worker.stop()

    workers.burst()

    assert job_of(result).dead_letter.category == "effect_in_doubt"
    assert len(workers.marks("sending")) == 1


@pytest.mark.postgres
def test_an_effect_that_ends_during_an_outage_is_still_recorded_as_done(workers, cluster):
    result = worker_tasks.sends.enqueue()
    worker = workers.start()
    workers.wait_for_marks("sending")
    connection.close()
    cluster.stop("immediate")
    try:
        workers.release("sending")
        wait_until(lambda: "Waiting for the database" in worker.log)
    finally:
        cluster.start()

    assert wait_for(result, "succeeded").attempts == 1
    assert Effect.objects.get().result == '"sent"'
