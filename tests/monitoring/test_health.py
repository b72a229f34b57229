"""A stall looks different from no work, and from slow work."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_deadletter import alive
from django_deadletter.core.records import SlotState
from django_deadletter.models import Effect, Job, Worker
from django_deadletter.monitoring.health import stalled_queues
from django_deadletter.store import db as store
from django_deadletter.store import leases
from tests.support import inline
from tests.support.letters import person, url
from tests.support.metrics import TOKEN, WITH_TOKEN
from tests.testapp import tasks

pytestmark = pytest.mark.django_db
HOUR = 3600
IDLE, MAINTENANCE = SlotState("0.0", 0.5), SlotState("maintenance.0", 0.5)


def ago(seconds):
    return timezone.now() - timedelta(seconds=seconds)


def job(state="queued", age=HOUR, **fields):
    times = dict.fromkeys(["enqueued_at", "run_at", "state_changed_at"], ago(age))
    held = {"worker": "w", "token": 1} if state == "running" else {}
    fields = {"task": "shop.pay", "payload": "{}", **times, **held, **fields}
    return Job.objects.create(state=state, **fields)


def worker(*slots, queues=(), silent_for=0):
    leases.renew("w", queues, [*slots, MAINTENANCE], after_outage=False)
    Worker.objects.update(heartbeat_at=ago(silent_for))


def running(seconds, timeout, name="0.0", **fields):
    held = job("running", seconds, **fields)
    return SlotState(name, seconds, held.pk, held.task, timeout)


def causes():
    return {stall.queue: stall.cause for stall in stalled_queues()}


def test_no_work_new_work_and_future_work_are_not_stalls():
    assert causes() == {}
    job(age=10)
    job(age=10, run_at=ago(HOUR))
    job("scheduled", run_at=ago(-7 * 24 * HOUR))
    job("blocked", blocked_on=1)
    assert causes() == {}


def test_a_queue_that_no_live_worker_serves_is_stalled():
    job(queue="mail"), job(queue="mail", age=1, priority=9), job()
    worker(running(1, 300), queues=["default"])
    (stall,) = stalled_queues()
    assert (stall.queue, stall.jobs, stall.explanation) == ("mail", 2, "No worker serves it.")
    assert HOUR - 1 < stall.seconds < 2 * HOUR
    Worker.objects.update(heartbeat_at=ago(60))
    assert causes() == {"default": "no_worker", "mail": "no_worker"}


def test_a_backlog_behind_a_job_inside_its_time_out_is_not_a_stall():
    job()
    worker(running(3 * HOUR, 4 * HOUR))
    assert causes() == {}


def test_a_backlog_that_drains_is_not_a_stall_even_between_two_workers():
    job(), job("succeeded", finished_at=ago(20))
    assert causes() == {}
    Job.objects.filter(state="succeeded").update(queue="mail", worker="w")
    assert causes() == {"default": "no_worker"}
    worker(IDLE)
    assert causes() == {}


def test_a_queue_is_stalled_when_every_slot_is_hung_but_not_when_one_works():
    job(state_changed_at=ago(1))
    worker(SlotState("0.0", HOUR), SlotState("1.0", HOUR))
    assert causes() == {"default": "hung"}
    worker(SlotState("0.0", HOUR), running(5, 300, "1.0"))
    assert causes() == {}


def test_jobs_that_idle_workers_leave_are_a_stall():
    job()
    worker(IDLE)
    assert causes() == {"default": "not_claimed"}


def test_a_job_far_past_its_time_out_is_a_stall_with_nothing_behind_it():
    worker(running(3 * HOUR, 300))
    assert causes() == {"default": "overrun"}


def test_a_job_that_has_long_waited_for_a_connection_is_a_stall():
    slot = running(1, 300)
    slot.waiting_for = 5
    worker(slot)
    assert causes() == {}
    slot.waiting_for = HOUR
    worker(slot)
    assert causes() == {"default": "no_connection"}


def test_a_gather_is_a_stall_only_once_its_deadline_has_passed():
    entry = Effect.objects.create(kind="gather", job_id=1, token=1, can_settle_itself=False)
    job("waiting", age=9 * HOUR, waits_in=entry.pk, waits_for=1)
    assert causes() == {}
    Effect.objects.update(due_at=time.time() + HOUR)
    assert causes() == {}
    Effect.objects.update(due_at=time.time() - HOUR)
    (stall,) = stalled_queues()
    assert (stall.cause, round(stall.seconds / HOUR)) == ("no_worker", 1)


def test_due_jobs_that_are_not_promoted_are_a_stall():
    job("scheduled")
    assert causes() == {"default": "no_worker"}
    worker(IDLE)
    assert causes() == {"default": "not_promoted"}


def test_jobs_under_an_ended_lease_are_a_stall_once_a_reaper_is_overdue():
    slot = running(HOUR, 2 * HOUR)
    assert causes() == {"default": "lease_ended"}
    worker(slot, silent_for=60)
    assert causes() == {}
    worker(slot, silent_for=600)
    assert causes() == {"default": "lease_ended"}


def test_the_check_never_reads_the_finished_jobs():
    done = {"task": "t", "payload": "{}", "state": "succeeded", "finished_at": ago(HOUR)}
    Job.objects.bulk_create(Job(**done) for _ in range(3000))
    job(), job("scheduled"), worker(running(HOUR, 1))
    store.query(f"ANALYZE {store.JOB}")
    with CaptureQueriesContext(connection) as queries:
        assert causes()
    for query in queries:
        with connection.cursor() as cursor:
            cursor.execute(f"{connection.ops.explain_query_prefix()} {query['sql']}")
            plan = [row[-1] for row in cursor.fetchall()]
        assert f"SCAN {store.JOB}" not in plan and f"Seq Scan on {store.JOB}" not in str(plan)


def test_the_view_and_the_command_fail_for_a_stall(client, deadletter, settings):
    settings.DEADLETTER = WITH_TOKEN
    assert client.get("/health", headers=TOKEN).json() == {"status": "ok", "stalled": []}
    assert deadletter("health") == (0, "No queue is stalled.\n")
    job()
    answer = client.get("/health", headers=TOKEN)
    assert (answer.status_code, answer.json()["stalled"][0]["cause"]) == (503, "no_worker")
    code, output = deadletter("health")
    assert code == 1 and "No worker serves it." in output
    tasks.echo.enqueue()
    inline.run(inline.claim(2)[1])
    assert client.get("/health").status_code == 200


@pytest.mark.parametrize("given", [{}, WITH_TOKEN, {"METRICS_PUBLIC": True}], ids=str)
def test_without_the_token_the_view_says_no_more_than_its_status_code(client, settings, given):
    settings.DEADLETTER, settings.DEBUG = given, True
    login_required = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, login_required]
    answer = client.get("/health")
    assert (answer.status_code, answer.json()) == (200, {"status": "ok"})
    job()
    answer = client.get("/health", headers={"Authorization": "Bearer "})
    assert (answer.status_code, answer.json()) == (503, {"status": "failing"})


def test_the_view_says_when_the_database_is_down_and_no_more(client, monkeypatch, settings):
    settings.DEADLETTER = WITH_TOKEN

    def refuse():
        raise OperationalError("no route to db.internal")

    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
        patch.setattr(connection, "ensure_connection", refuse)
        answer = client.get("/health", headers=TOKEN)
    assert (answer.status_code, answer.json()) == (503, {"status": "database_down", "stalled": []})


def only_mail(user, action):
    return {"tasks": ["<b>mail"]}


def test_the_admin_shows_what_each_slot_runs_to_those_who_may_see_it(client, settings):
    client.force_login(person("viewer", "viewers"))
    worker(running(150, 300, task="<b>mail"), running(3 * HOUR, 300, "1.0"), SlotState("2.0", 1))
    page = client.get(url("worker_changelist")).text
    for text in "&lt;b&gt;mail", "2 minutes", "shop.pay", "3 hours", "Hung", "Idle", "is stalled":
        assert text in page
    assert client.get(url("deadletter_overview")).text.count(url("worker_changelist")) >= 2
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_mail"}
    page = client.get(url("worker_changelist")).text
    assert "&lt;b&gt;mail" in page and "shop.pay" not in page and "are stuck" not in page


def test_the_probe_needs_a_fresh_file_and_nothing_of_django(tmp_path):
    path = tmp_path / "alive"
    assert "No worker is running" in alive.main([str(path)])
    path.touch()
    command = [sys.executable, "-X", "importtime", "-m", "django_deadletter.alive", path]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " django." not in imported
    os.utime(path, (time.time() - 100,) * 2)
    assert subprocess.run(command, capture_output=True).returncode == 1
    assert alive.main([str(path), "1000"]) is None
    assert all("usage" in alive.main(bad) for bad in ([], [str(path), "nan"], ["--help"]))
