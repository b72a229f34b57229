from django_deadletter.models import CounterBatch, Worker
from tests.support.metrics import scrape
from tests.support.workers import SHORT_LEASE, job_of, wait_until
from tests.testapp import worker_tasks


def test_the_last_loop_moves_silently_when_idle_and_stands_still_while_a_job_hangs(workers):
    worker = workers.start("--processes", 1, "--verbosity", 3, lease=SHORT_LEASE)
    name = wait_until(Worker.objects.first).name

    def slot(metric="worker_last_loop_timestamp_seconds"):
        return scrape().get((metric, "0.0", name))

    first = wait_until(slot)
    second = wait_until(lambda: (now := slot()) > first and now)
    log = worker.log
    wait_until(lambda: slot() > second)
    assert (worker.log, CounterBatch.objects.count()) == (log, 0)

    result = worker_tasks.held.enqueue()
    workers.wait_for_marks("held")
    wait_until(lambda: slot("worker_slot_timeout_seconds") == 300)
    began, heartbeat = slot(), Worker.objects.get().heartbeat_at
    wait_until(lambda: (Worker.objects.get().heartbeat_at - heartbeat).total_seconds() > 2.5)
    # It is rounded, and may lie on the edge of a second.
    assert abs(slot() - began) <= 1
    assert job_of(result).state == "running"
