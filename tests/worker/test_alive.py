import signal
import time

from django_deadletter import alive
from django_deadletter.models import Worker
from django_deadletter.monitoring.health import stalled_queues
from tests.support.workers import wait_until
from tests.testapp import worker_tasks


def wait_for_touches(path, count=2):
    since, seen = time.time(), set()
    wait_until(
        lambda: (
            path.exists()
            and (seen.add(path.stat().st_mtime) or sum(at > since for at in seen) >= count)
        )
    )


def test_the_probe_passes_in_a_long_job_and_fails_for_a_frozen_supervisor(workers):
    path = workers.folder / "alive"
    worker_tasks.held.enqueue()
    worker = workers.start("--processes", 1, "--alive-file", path, lease=3)
    workers.wait_for_marks("held")
    wait_for_touches(path)
    assert alive.main([str(path)]) is None
    assert Worker.objects.exists() and stalled_queues() == []
    workers.release("held")
    wait_until(lambda: not Worker.objects.get().slots[0]["job_id"])

    worker.process.send_signal(signal.SIGSTOP)
    assert "has not looped" in wait_until(lambda: alive.main([str(path), "1.5"]))
    worker.process.send_signal(signal.SIGCONT)
    worker.stop()
    assert not path.exists()


def test_the_probe_passes_while_the_database_cannot_be_reached(workers):
    path = workers.folder / "alive"
    missing = {"NAME": "no/such/database"}
    worker = workers.start("--processes", 1, "--alive-file", path, database=missing)
    wait_until(lambda: "Waiting for the database" in worker.log)
    wait_for_touches(path)
    assert alive.main([str(path)]) is None
