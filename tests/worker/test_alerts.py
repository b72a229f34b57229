from datetime import timedelta

import django
import pytest
from django.conf import settings
from django.utils import timezone

from django_deadletter.models import AlertDelivery, DeadLetter, Job, Key, ReplayItem
from django_deadletter.store import counters, db, pauses
from tests.support import inline
from tests.support.letters import dead, person, replay
from tests.support.workers import SHORT_LEASE, is_alive, wait_for, wait_until
from tests.testapp import tasks, worker_tasks

APPS = [*settings.INSTALLED_APPS, "tests.worker.alerted.Alerted"]
HANGS = "tests.worker.alerted.Hangs"
HUNG_MAIL = {"ADMINS": ["admin@example.com"]} | (
    {"MAILERS": {"default": {"BACKEND": HANGS}}}
    if django.VERSION >= (6, 1)
    else {"EMAIL_BACKEND": HANGS}
)
pytestmark = pytest.mark.usefixtures("script")


def test_a_burst_announces_a_crashed_and_a_reaped_job_before_it_exits(workers):
    tasks.echo.enqueue()
    inline.claim(worker="one that died")
    Job.objects.update(state_changed_at=timezone.now() - timedelta(days=1))
    worker_tasks.crashes.enqueue("exit")
    workers.burst(INSTALLED_APPS=APPS, lease=SHORT_LEASE, policy={"max_attempts": 1})
    assert workers.marks("deaths") == [{"category": "worker_lost"}] * 2
    assert {"kind": "new_group"} in workers.marks("alerts")


def test_a_burst_with_no_jobs_sends_what_is_due(workers):
    dead()
    assert "Alert: " in workers.burst(INSTALLED_APPS=APPS).log
    assert (len(workers.marks("deaths")), AlertDelivery.objects.count()) == (1, 0)


def test_a_hung_mail_server_is_ended_and_stops_nothing_else(workers):
    dead(), dead(error=ValueError())
    env = {"TEST_TRY_SECONDS": "2"}
    workers.start(INSTALLED_APPS=APPS, lease=SHORT_LEASE, env=env, **HUNG_MAIL)
    (hung,) = workers.wait_for_marks("mail")
    wait_for(worker_tasks.fails.enqueue(1), "succeeded")
    wait_until(lambda: not is_alive(hung["pid"]))
    workers.wait_for_marks("alerts", 2)
    workers.wait_for_marks("deaths", 2)
    mails = AlertDelivery.objects.filter(channel="email").order_by("pk")
    assert [mail.tries for mail in mails] == [1, 0]


@pytest.mark.parametrize("command", ["runworker", "deadletter reap"])
def test_a_module_that_hangs_on_import_holds_up_no_alert_and_no_replay(workers, command, settings):
    (workers.folder / "hangs.py").write_text("import threading; threading.Event().wait()")
    settings.DEADLETTER = {"BULK_REPLAY_DELAY": 0}
    stuck, healthy = dead(), dead()
    replay(person(), stuck, healthy)
    for model, pk in (DeadLetter, stuck.pk), (Job, stuck.job_id):
        model.objects.filter(pk=pk).update(task="hangs.replayed")
    ReplayItem.objects.filter(letter=stuck).update(task="hangs.replayed")
    with db.transaction():
        pauses.pause(Key.Kind.TASK_PAUSE, ["hangs.paused"], None, "a migration")
        pauses.pause(Key.Kind.LIMIT, ["hangs.tripped"], None, "")
        counters.add({("skipped", "hangs.skipped", "declined"): 100})
    Key.objects.update(paused_at=db.now() - 7200)
    given = {"INSTALLED_APPS": APPS, "env": {"TEST_HANGS_AFTER": "1"}}

    flags = ["--burst"] if command == "runworker" else []
    assert workers.launch(*command.split(), *flags, **given).wait() == 0

    kinds = {mark["kind"] for mark in workers.marks("alerts")}
    assert kinds >= {"breaker_tripped", "long_pause", "skipped_rise"}
    assert ReplayItem.objects.get(letter=stuck).cause == "task_gone"
    assert DeadLetter.objects.get(pk=stuck.pk).state == "open"
    assert Job.objects.get(pk=healthy.job_id).replays == 1


@pytest.mark.parametrize("step", ["reaped", "doubts"])
def test_a_step_that_hangs_on_every_pass_is_named(workers, step):
    env = {"TEST_HUNG_STEP": step, "TEST_TRY_SECONDS": "0.5"}
    worker = workers.start("--processes", 1, INSTALLED_APPS=APPS, lease=1, env=env)
    wait_until(lambda: {"kind": "maintenance_failing"} in workers.marks("alerts"))
    wait_until(lambda: f"step {step!r} has failed" in worker.log)
    assert "times in a row: it hung" in worker.log
