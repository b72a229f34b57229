"""A healthy worker, and handlers that misuse their process without killing it."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.utils import timezone

from django_deadletter import enqueue_many
from django_deadletter.models import Attempt, Job, Worker
from tests.support.workers import (
    SHORT_LEASE,
    enqueue_by_name,
    is_alive,
    job_of,
    wait_for,
    wait_until,
)
from tests.testapp import tasks, worker_tasks


def returned(result):
    result.refresh()
    return result.return_value


def test_a_burst_runs_all_that_can_run_now_and_leaves_nothing_behind(workers):
    retried = worker_tasks.fails.enqueue(2)
    worker_tasks.enqueues_another.enqueue()
    asynchronous = tasks.asynchronous.enqueue("x")
    later = worker_tasks.quick.using(run_after=timezone.now() + timedelta(hours=1)).enqueue()

    workers.burst(policy={"backoff": 0})

    assert (job_of(retried).state, job_of(retried).attempts) == ("succeeded", 3)
    assert returned(asynchronous) == ["x", asynchronous.id]
    assert len(workers.marks("quick")) == 1
    assert job_of(later).state == "scheduled"
    assert not Worker.objects.exists()


def test_a_retry_waits_for_its_backoff(workers):
    workers.start(policy={"backoff": [0.5, 1]})
    wait_for(worker_tasks.fails.enqueue(2), "succeeded")
    first, second, third = (mark["at"] for mark in workers.marks("fails"))
    assert second - first >= 0.5
    assert third - second >= 1


def test_a_worker_serves_only_its_queues(workers):
    mail = worker_tasks.quick.using(queue_name="mail").enqueue()
    other = worker_tasks.quick.enqueue()
    log = workers.burst("--queues", "mail, mial").log
    assert (job_of(mail).state, job_of(other).state) == ("succeeded", "queued")
    assert "unknown queue 'mial' (did you mean 'mail'?)" in log


def test_two_workers_and_a_busy_site_run_every_job_once(workers):
    patient = {"OPTIONS": {"timeout": 60}} if connection.vendor == "sqlite" else {}
    running = [workers.start("--threads", threads, database=patient) for threads in (1, 3)]
    wait_until(lambda: Worker.objects.count() == 2)
    ids = enqueue_many(worker_tasks.quick, [{}] * 1500)
    for number in range(100):
        with transaction.atomic():
            ids.append(worker_tasks.quick.enqueue().id)
            worker_tasks.keyed.enqueue(number % 10)
            worker_tasks.reads_then_writes.enqueue(number)
            worker_tasks.uses_the_async_orm.enqueue(number)
    wait_until(lambda: not Job.objects.filter(finished_at=None).exists())
    for worker in running:
        worker.stop()

    assert sorted(mark["job"] for mark in workers.marks("quick")) == sorted(ids)
    assert [len(workers.marks(f"key-{key}")) for key in range(10)] == [1] * 10
    assert Job.objects.filter(state="succeeded", attempts=1).count() == 1810


def test_one_job_at_a_time_holds_a_key_across_workers(workers):
    workers.start(), workers.start()
    first = worker_tasks.keyed.enqueue("k", "held")
    workers.wait_for_marks("held")
    second = worker_tasks.keyed.enqueue("k", "held")
    wait_for(second, "blocked")

    workers.release("held")

    assert wait_for(second, "skipped").duplicate_of == int(first.id)
    assert len(workers.marks("held")) == 1


def test_a_job_that_holds_the_gil_for_longer_than_the_lease_runs_once(workers):
    workers.start(lease=SHORT_LEASE), workers.start(lease=SHORT_LEASE)
    job = wait_for(worker_tasks.holds_the_gil.enqueue(SHORT_LEASE * 2), "succeeded")
    assert (job.attempts, len(workers.marks("gil"))) == (1, 1)


def test_quick_jobs_claimed_behind_a_slow_one_go_to_another_worker(workers):
    enqueue_many(worker_tasks.quick, [{}] * 200)
    slow = worker_tasks.held.enqueue()
    enqueue_many(worker_tasks.quick, [{}] * 200)
    workers.start("--processes", 1)
    workers.wait_for_marks("held")

    workers.start("--processes", 1)

    wait_until(lambda: Job.objects.filter(state="succeeded", attempts=1).count() == 400)
    assert job_of(slow).state == "running"
    assert len(workers.marks("quick")) == 400


def test_a_child_that_leaks_is_replaced_between_jobs(workers):
    # The first is what a task loads once, and does not count.
    results = [worker_tasks.leaks.enqueue(mib) for mib in (100, 40, 40, 40)]
    workers.burst("--processes", 1, deadletter={"CHILD_MAX_GROWTH_MIB": 75})
    a, b, c, d = map(returned, results)
    assert a == b == c != d


@pytest.mark.parametrize("threads", [1, 3])
def test_a_child_is_replaced_after_its_number_of_jobs(workers, threads):
    enqueue_many(worker_tasks.quick, [{}] * 40)
    workers.burst("--processes", 1, "--threads", threads, deadletter={"CHILD_MAX_JOBS": 5})
    assert len({mark["pid"] for mark in workers.marks("quick")}) >= 40 / (5 + threads - 1)
    assert Job.objects.filter(state="succeeded", attempts=1).count() == 40


def test_a_replaced_child_exits_whatever_its_handlers_left_behind(workers):
    worker_tasks.leaves_a_pool_and_a_thread.enqueue()
    workers.start(deadletter={"CHILD_MAX_JOBS": 1})
    (left,) = workers.wait_for_marks("pool")
    wait_until(lambda: not is_alive(left["pid"]) and not is_alive(left["child"]))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_handler_can_print_fork_and_reverse_as_in_any_command(workers, threads):
    results = [worker_tasks.as_in_a_command.enqueue() for _ in range(6)]
    worker = workers.start(
        "--threads", threads, FORCE_SCRIPT_NAME="/shop", env={"PYTHONUNBUFFERED": ""}
    )
    assert {wait_for(result, "succeeded").result for result in results} == {'"/shop/admin/"'}
    assert worker.log.count("hello from a handler") == 6


def test_what_a_module_sets_on_import_holds_and_its_receivers_find_the_job_finished(workers):
    (workers.folder / "deployed.py").write_text("""
import decimal
from django_deadletter import task
from django_deadletter.core.compat import signals
from tests.testapp.worker_tasks import mark

decimal.getcontext().rounding = decimal.ROUND_HALF_UP

@task
def run():
    return str(round(decimal.Decimal("0.125"), 2))

def finished(task_result, **kwargs):
    mark("finished", value=run.get_result(task_result.id).return_value)

signals.task_finished.connect(finished)
""")
    for _ in range(10):
        enqueue_by_name("deployed.run")
    workers.burst("--processes", 1)
    assert [mark["value"] for mark in workers.marks("finished")] == ["0.13"] * 10


def test_a_job_inherits_no_query_log_language_or_time_zone(workers):
    logs = [worker_tasks.queries.enqueue() for _ in range(5)]
    locales = [worker_tasks.changes_locale.enqueue() for _ in range(2)]
    workers.burst("--processes", 1, DEBUG=True)
    assert max(returned(result)["logged"] for result in logs) <= 1
    assert [returned(result) for result in locales] == [["en-us", "UTC"]] * 2


def test_a_transaction_left_open_fails_its_job_and_not_the_next(workers):
    careless = worker_tasks.leaves_a_transaction_open.enqueue()
    worker_tasks.enqueues_another.enqueue()
    workers.burst("--processes", 1)
    assert "transaction open" in job_of(careless).dead_letter.last_error.message
    assert (len(workers.marks("never")), len(workers.marks("quick"))) == (0, 1)


def test_awkward_payloads_results_and_errors_harm_no_other_job(workers):
    kinds = ["a\0b", "é" * 50_000, "large result", "unstorable result"]
    kinds += ["NUL in the error", "unpicklable error"]
    enqueue_many(worker_tasks.quick, [{}] * 100)
    nul, large, long, unstorable, *failed = (worker_tasks.misbehaves.enqueue(k) for k in kinds)
    enqueue_many(worker_tasks.quick, [{}] * 100)

    workers.burst()

    assert [returned(nul), returned(large), len(returned(long))] == [*kinds[:2], 5_000_000]
    assert job_of(unstorable).reason.startswith("result not kept")
    with_nul, unpicklable = (job_of(result).dead_letter.last_error for result in failed)
    assert with_nul.message == "a\\x00b"
    assert (unpicklable.message, unpicklable.error_type[-11:]) == ("code 7", "Unpicklable")
    assert "in misbehaves" in unpicklable.traceback
    assert Job.objects.filter(state="succeeded", attempts=1).count() == 204


def test_each_outcome_is_one_log_line_without_arguments_and_idling_is_silent(workers):
    worker = workers.start("--verbosity", 2, lease=SHORT_LEASE, DEBUG=True)
    wait_for(worker_tasks.quick.enqueue("an argument"), "succeeded")
    wait_for(worker_tasks.fails.enqueue(99), "dead")
    workers.wait_for_heartbeats(2)
    worker.stop()

    lines = [line.split(maxsplit=2)[2] for line in worker.log.splitlines()]
    (alert,) = [line for line in lines if line.startswith("WARNING Alert: ")]
    outcomes = [line for line in lines if "handed back" not in line and line != alert][1:-2]
    assert [line.split()[0] for line in outcomes] == ["DEBUG", *["WARNING"] * 4, "ERROR"]
    assert "attempt=5 category='transient' reason='not yet" in outcomes[-1]
    assert "an argument" not in worker.log
    assert "Task id=" not in worker.log


def test_a_log_handler_that_hangs_stops_nothing(workers):
    handler = {"class": "tests.worker.hanging_log.Handler"}
    logging = {"version": 1, "disable_existing_loggers": False, "handlers": {"slow": handler}}
    logging["loggers"] = {"django_deadletter": {"handlers": ["slow"], "level": "WARNING"}}
    worker = workers.start(LOGGING=logging)
    wait_for(worker_tasks.fails.enqueue(3), "succeeded")
    (record,) = workers.wait_for_marks("logged")
    assert (record["task"], record["outcome"]) == (worker_tasks.fails.module_path, "retry")
    workers.release("log")
    worker.stop()


def test_the_worker_also_runs_from_call_command(workers):
    script = "from django.core.management import call_command; call_command('runworker', '--burst')"
    result = worker_tasks.quick.enqueue()
    assert workers.launch("shell", "-c", script).wait() == 0
    assert job_of(result).state == "succeeded"
    assert not Attempt.objects.exists()


def test_wrong_settings_stop_the_worker_at_once(workers):
    worker = workers.start(deadletter={"LEESE": 3})
    assert worker.wait() == 1
    assert "unknown key 'LEESE' (did you mean 'LEASE'?)" in worker.log


@pytest.mark.parametrize("flag", ["--processes=0", "--threads=x", "--grace=-1", "--grace=nan"])
def test_a_wrong_flag_is_refused(flag):
    with pytest.raises(CommandError, match="expected"):
        call_command("runworker", flag)


def test_without_fork_the_worker_asks_for_wsl(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(CommandError, match="WSL"):
        call_command("runworker")


def test_all_but_the_worker_imports_without_posix_modules(workers):
    script = """
import os, signal, sys
sys.modules.update(resource=None, fcntl=None)
del signal.SIGUSR2, signal.SIGKILL
import django
from django.core.management import call_command
django.setup()
call_command("check")
call_command("deadletter", "reap")
"""
    done = subprocess.run([sys.executable, "-c", script], env=workers.environment())
    assert done.returncode == 0


def test_deadletter_worker_is_the_same_worker_and_no_broken_view_stops_it(workers):
    served, other = tasks.echo.using(queue_name="mail").enqueue(), tasks.echo.enqueue()
    flags = ["--burst", "--processes", "1", "--queues", "mail"]
    worker = workers.launch("deadletter", "worker", *flags, ROOT_URLCONF="tests.nowhere")
    assert worker.wait() == 0, worker.log
    assert (job_of(served).state, job_of(other).state) == ("succeeded", "queued")
