import os
import signal
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.utils import timezone

from django_deadletter.models import Attempt, DeadLetter, Job, Worker
from tests.support import inline
from tests.support.workers import SHORT_LEASE, enqueue_by_name, job_of, wait_for, wait_until
from tests.testapp import tasks, worker_tasks

NEW_TASK = "from django_deadletter import task\n@task\ndef run(value=None):\n    return {!r}\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_lets_jobs_finish_or_hands_them_back_uncounted(workers, number):
    brief, long = worker_tasks.held.enqueue("brief"), worker_tasks.held.enqueue("long")
    waiting = worker_tasks.quick.enqueue()
    worker = workers.start("--grace", 3)
    workers.wait_for_marks("brief"), workers.wait_for_marks("long")

    worker.signal_tree(number)  # As a service manager does.
    worker.process.send_signal(number)  # And as a wrapper passes it on.
    wait_until(lambda: "Stopping" in worker.log)
    workers.release("brief")

    assert worker.wait() == 0
    assert [(job_of(r).state, job_of(r).attempts) for r in (brief, long, waiting)] == [
        ("succeeded", 1),
        ("queued", 0),
        ("queued", 0),
    ]
    assert job_of(long).window_since is None
    assert not Attempt.objects.exists()
    assert not Worker.objects.exists()


def test_a_second_signal_ends_the_grace_and_a_long_job_goes_on_from_its_checkpoint(workers):
    result = worker_tasks.counts_to.enqueue(4)
    worker = workers.start("--grace", 600)
    workers.wait_for_marks("half way")
    wait_until(lambda: worker.process.terminate() or "stopped" in worker.log)

    workers.burst()

    assert [mark["number"] for mark in workers.marks("counted")] == [1, 2, 3, 4]
    assert (job_of(result).state, job_of(result).attempts) == ("succeeded", 1)


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("deployed.run", "", "has no attribute 'run'"),
        ("deleted.tasks.run", "", "No module named 'deleted'"),
        ("deployed.run", "raise ValueError('bad deploy')", "ValueError: bad deploy"),
        ("deployed.run", "raise SystemExit(2)", "SystemExit: 2"),
        ("deployed.run", "def run(value=None): ...", "it is not a task"),
    ],
)
def test_a_task_that_cannot_be_loaded_is_dead_when_its_window_ends(workers, name, source, cause):
    (workers.folder / "deployed.py").write_text(source)
    result = enqueue_by_name(name)
    workers.start(policy={"retry_window": 0.5})

    letter = wait_for(result, "dead").dead_letter

    assert letter.category == "unknown_task"
    assert cause in letter.reason
    assert tasks.echo.get_backend().get_result(result.id).task.module_path == name
    wait_for(worker_tasks.quick.enqueue(), "succeeded")


def test_a_module_that_crashes_on_import_costs_only_its_own_job(workers):
    (workers.folder / "deployed.py").write_text("import os; os.abort()")
    result = enqueue_by_name("deployed.run")
    workers.start()
    wait_until(Attempt.objects.exists)
    assert Attempt.objects.get().reason == "killed by SIGABRT"
    assert job_of(result).state == "scheduled"
    wait_for(worker_tasks.quick.enqueue(), "succeeded")


def test_a_module_that_kills_the_reaper_stops_no_maintenance(workers):
    (workers.folder / "deployed.py").write_text("import os; os.kill(os.getpid(), 9)")
    lost = enqueue_by_name("deployed.run")
    inline.claim(worker="one that died")
    workers.start(lease=SHORT_LEASE, policy={"max_attempts": 1})
    wait_for(
        worker_tasks.fails.using(run_after=timezone.now() + timedelta(seconds=2)).enqueue(0),
        "succeeded",
    )
    assert wait_for(lost, "dead").dead_letter.category == "worker_lost"


def test_a_new_task_waits_for_a_new_worker_and_loses_no_attempt(workers):
    result = enqueue_by_name("deployed.run")
    workers.start(policy={"max_attempts": 1})
    assert wait_for(result, "scheduled").attempts == 0

    new_code = workers.folder / "new-release"
    new_code.mkdir()
    (new_code / "deployed.py").write_text(NEW_TASK.format("new"))
    path = os.pathsep.join([workers.environment()["PYTHONPATH"], str(new_code)])
    workers.start(env={"PYTHONPATH": path})

    assert wait_for(result, "succeeded").attempts == 1
    assert not Attempt.objects.exists()
    assert not DeadLetter.objects.exists()


def test_a_worker_that_starts_before_migrate_says_so_once_and_waits(workers):
    name = str(workers.folder / "empty.sqlite3")
    if connection.vendor == "postgresql":
        name = "not_migrated"
        connection.cursor().execute(f"CREATE DATABASE {name}")
    database = {"NAME": name}
    worker = workers.start(database=database, lease=3)
    wait_until(lambda: "Has `migrate` been run?" in worker.log)

    assert workers.launch("migrate", database=database).wait() == 0
    script = "from tests.testapp.worker_tasks import quick; quick.enqueue()"
    assert workers.launch("shell", "-c", script, database=database).wait() == 0

    workers.wait_for_marks("quick")
    worker.stop()
    assert worker.log.count("Waiting for the database") == 1
    assert "Traceback" not in worker.log


def test_reload_restarts_the_worker_when_a_tasks_module_changes(workers):
    module = workers.folder / "deployed.py"
    module.write_text(NEW_TASK.format("first"))
    worker = workers.start("--reload")
    assert wait_for(enqueue_by_name("deployed.run"), "succeeded").result == '"first"'

    def edit_is_noticed():
        if "changed" not in worker.log:
            module.write_text(NEW_TASK.format("the second"))
        return worker.log.count("started") >= 2

    wait_until(edit_is_noticed)
    assert wait_for(enqueue_by_name("deployed.run"), "succeeded").result == '"the second"'


@pytest.mark.postgres
def test_a_worker_that_stops_waits_for_an_outcome_that_a_lock_holds_up(workers):
    result = worker_tasks.held.enqueue()
    worker = workers.start(lease=SHORT_LEASE)
    workers.wait_for_marks("held")
    with transaction.atomic():
        Job.objects.select_for_update().get()
        worker.process.terminate()
        wait_until(lambda: "Stopping" in worker.log)
        workers.release("held")
        wait_until(lambda: worker.log.count("has to wait") > 3 or "stopped" in worker.log)
    assert worker.wait() == 0
    assert job_of(result).state == "succeeded"
