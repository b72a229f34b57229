"""Real workers under faults."""

import os
import signal
import subprocess
import sys

import pytest
from django.db import connection

from django_deadletter.models import Job, Worker
from tests.support.workers import ROOT, SHORT_LEASE, wait_until

from . import people, record
from .plan import Item

pytestmark = pytest.mark.postgres


@pytest.mark.timeout(400)
def test_a_short_run_deals_every_fault_and_breaks_no_rule():
    flags = ["--seed", "1", "--jobs", "1500", "--seconds", "6", "--lease", "2", "--route", "direct"]
    run = subprocess.Popen([sys.executable, "-m", "tests.chaos", *flags], cwd=ROOT)
    try:
        assert run.wait() == 0
    finally:
        run.send_signal(signal.SIGINT)  # So that it stops its workers and its cluster.
        run.wait()


def is_in_a_handler():
    with connection.cursor() as cursor:
        cursor.execute("SELECT FROM pg_locks WHERE relation = 'chaos.write'::regclass")
        return cursor.rowcount


@pytest.mark.parametrize(
    ("module", "broken"),
    [
        ("settings", set()),
        (
            "unfenced",
            {
                "every atomic write once",
                "a success is the last attempt's own",
                "the counters agree with the rows",
            },
        ),
    ],
)
def test_a_late_commit_is_reported_if_fencing_is_off_and_only_then(workers, check, module, broken):
    def start(lease):
        env = {"DJANGO_SETTINGS_MODULE": f"tests.chaos.{module}"}
        return workers.start("--processes", 1, lease=lease, env=env)

    enqueued = people.enqueue(0, [Item("atomic", 1, 1, "held")])
    # With so long a lease, only the test decides when it ends.
    late = start(600)
    wait_until(lambda: late.process.poll() is not None or is_in_a_handler())
    assert late.process.poll() is None, late.log
    os.kill(late.process.pid, signal.SIGSTOP)
    Worker.objects.update(lease=0)
    start(SHORT_LEASE)
    wait_until(lambda: Job.objects.filter(state="succeeded").count() == 2)

    workers.release("held")

    wait_until(lambda: not is_in_a_handler())
    wait_until(lambda: not Job.objects.filter(finished_at=None).exists())
    record.load(enqueued, workers.folder, done=[])
    assert check() == broken
