"""A worker in a container, where memory is capped and the worker is process 1."""

import os
import signal
import subprocess
import sys

import pytest

from django_deadletter.models import Attempt, DeadLetter, Job
from tests.support import inline, processes
from tests.support.workers import wait_for, wait_until
from tests.testapp import worker_tasks

from . import greedy_tasks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Containers run Linux")
CAPPED = {"CHILD_MAX_MEMORY_MIB": 150}
PIN = "820417"


def stored_text():
    return str([list(model.objects.values()) for model in (Attempt, DeadLetter)])


def test_a_job_that_outgrows_the_cap_says_so_and_the_worker_goes_on(workers):
    workers.release("allocating")
    # Each empty list takes 3 bytes of the payload, and 64 of memory.
    unreadable = greedy_tasks.parses.enqueue([], PIN)
    payload = Job.objects.get().payload.replace("[[]", "[[" + "[]," * 3_000_000 + "[]]", 1)
    Job.objects.update(payload=payload)
    large, small = (greedy_tasks.allocates.enqueue(PIN, mib) for mib in (200, 20))

    worker = workers.burst("--processes", 1, deadletter=CAPPED)

    assert wait_for(small, "succeeded").attempts == 1
    for result in unreadable, large:
        assert wait_for(result, "dead").attempts == 2
    failures = set(Attempt.objects.values_list("category", "reason", "message"))
    assert {each[:2] for each in failures} == {("worker_lost", "out_of_memory")}
    assert all("ran out of memory" in message for *_, message in failures)
    assert "bytearray(mib << 20)" in stored_text() and "Trying [redacted]" in stored_text()
    assert PIN not in stored_text() and "Traceback" not in worker.log
    # Each attempt had a new child, in case an earlier job had left the old one full.
    assert len({m["pid"] for m in workers.marks("allocating") if m["job"] == large.id}) == 2


def test_jobs_that_share_a_child_are_not_charged_for_its_memory_or_its_threads(workers):
    large, neighbour = greedy_tasks.allocates.enqueue(PIN, 200), worker_tasks.held.enqueue()
    workers.start("--processes", 1, "--threads", 40, deadletter=CAPPED)
    workers.wait_for_marks("held"), workers.wait_for_marks("allocating")

    workers.release("allocating")

    wait_until(lambda: Job.objects.get(pk=large.id).shared_losses)
    workers.release("held")
    assert wait_for(neighbour, "succeeded").attempts == 1
    assert wait_for(large, "dead").attempts > 2


def test_a_cap_that_leaves_a_child_no_room_is_refused(workers):
    worker = workers.start(deadletter={"CHILD_MAX_MEMORY_MIB": 5})
    assert worker.wait() == 1 and "CHILD_MAX_MEMORY_MIB is 5, but" in worker.log


def test_an_error_whose_secrets_cannot_be_read_keeps_its_category_and_no_text(db, monkeypatch):
    def no_room(*args):
        raise MemoryError

    def fail(name):
        monkeypatch.setattr("django_deadletter.payloads.encoding.from_json", no_room)
        raise ConnectionError(PIN)

    monkeypatch.setattr(greedy_tasks, "hold", fail)
    greedy_tasks.allocates.enqueue(PIN, 1)

    inline.run(*inline.claim())

    attempt = Attempt.objects.get()
    assert (attempt.category, attempt.error_type) == ("transient", "builtins.ConnectionError")
    assert "memory" in attempt.message and PIN not in stored_text()


@pytest.mark.parametrize("command", ["runworker", "deadletter worker"])
def test_sigterm_stops_a_worker_that_is_still_starting_as_process_1(workers, command):
    alone = ["unshare", "--map-current-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run(" ".join([*alone, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("Only a namespace can make it process 1")
    slow_app = "import pathlib, time; pathlib.Path('loading').touch(); time.sleep(600)"
    (workers.folder / "slow_app.py").write_text(slow_app)
    env = workers.environment(INSTALLED_APPS=["django_deadletter", "slow_app"])
    arguments = [*alone, sys.executable, "-m", "django", *command.split()]
    container = subprocess.Popen(arguments, env=env, cwd=workers.folder)
    try:
        wait_until((workers.folder / "loading").exists)
        os.kill(processes.tree(container.pid)[1], signal.SIGTERM)
        assert container.wait(30) == 0
    finally:
        container.kill()
        container.wait()
