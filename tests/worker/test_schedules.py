"""Periodic tasks under real workers."""

import signal
from datetime import timedelta

from django.db.models import F
from django.utils import timezone

from django_deadletter import schedules
from django_deadletter.models import Job, Schedule, Worker
from tests.support.workers import SHORT_LEASE, wait_for, wait_until
from tests.testapp import periodic, worker_tasks

# Once armed, it stops one worker between a tick's insert and its commit.
TICKING = """
from django_deadletter import task
from django_deadletter.core.compat import signals
from tests.testapp.worker_tasks import folder, hold

@task(schedule={"every": 0.2, "overlap": True})
def run(): ...

def stop_once(**kwargs):
    try:
        (folder() / "armed").unlink()
    except FileNotFoundError:
        return
    hold("mid-tick")

signals.task_enqueued.connect(stop_once)
"""


def test_no_tick_is_doubled_by_three_workers_of_which_one_is_killed_mid_tick(workers):
    (workers.folder / "ticking.py").write_text(TICKING)
    given = {"lease": SHORT_LEASE, "deadletter": {"TASK_MODULES": ["ticking"]}}
    started = [workers.start("--processes", 1, **given) for _ in range(3)]
    wait_until(lambda: Worker.objects.count() == 3 and Job.objects.count() >= 5)

    (workers.folder / "armed").touch()
    (held,) = workers.wait_for_marks("mid-tick")
    next(w for w in started if held["pid"] in w.tree()).signal_tree(signal.SIGKILL)
    enough = Job.objects.count() + 5
    wait_until(lambda: Job.objects.filter(state="succeeded").count() >= enough)

    ticks = [round(job.scheduled_at.timestamp() * 1000) for job in Job.objects.order_by("pk")]
    assert ticks == sorted(set(ticks))
    assert {tick % 200 for tick in ticks} == {0}


def test_a_burst_runs_a_tick_that_is_due(workers):
    (workers.folder / "slow.py").write_text("import time; time.sleep(0.5)")
    overrides = {worker_tasks.quick.module_path: {"schedule": "@yearly"}}
    assert workers.burst(deadletter={"OVERRIDES": overrides}) and not Job.objects.exists()
    Schedule.objects.update(next_at=F("next_at") - 800 * 86400)
    workers.burst(deadletter={"OVERRIDES": overrides, "TASK_MODULES": ["slow"]})
    assert Job.objects.get().state == "succeeded"


def test_modules_that_raise_or_hang_stop_no_other_schedule_and_no_maintenance(workers):
    sources = {
        "raises": "from django_deadletter import task\n@task(schedule='never')\ndef run(): ...",
        "hangs": "import threading; threading.Event().wait()",
        "ticking": TICKING,
    }
    for name, source in sources.items():
        (workers.folder / f"{name}.py").write_text(source)
    worker = workers.start(lease=SHORT_LEASE, deadletter={"TASK_MODULES": list(sources)})
    wait_until(Job.objects.filter(task="ticking.run", state="succeeded").exists)
    soon = timezone.now() + timedelta(seconds=0.2)
    wait_for(worker_tasks.quick.using(run_after=soon).enqueue(), "succeeded")
    worker.stop()
    assert "raises cannot be loaded" in worker.log and "hangs is slow to load" in worker.log


def test_a_running_worker_picks_up_a_schedule_that_is_set_later(workers):
    workers.start("--processes", 1, lease=SHORT_LEASE)
    wait_until(Worker.objects.exists)
    schedules.set("later", periodic.bill, every=0.2, kwargs={"shop": 1})
    wait_until(lambda: Job.objects.filter(state="succeeded").count() >= 3)
    ticks = list(Job.objects.values_list("scheduled_at", flat=True))
    assert len(set(ticks)) == len(ticks)
