"""Schedules that are set at run time. Each `Ticker` stands for a worker."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from django.db import connection, connections, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from django_deadletter import schedules
from django_deadletter.core.compat import signals
from django_deadletter.maintenance.ticker import Ticker
from django_deadletter.models import Job, Schedule
from django_deadletter.monitoring.alerts.detectors.workers import overdue_ticks
from django_deadletter.monitoring.doctor import Context, examine
from django_deadletter.monitoring.doctor.schedules import broken_schedules
from django_deadletter.store import db as store_db
from django_deadletter.store import pending_work, rekeying
from django_deadletter.testing import run_jobs
from tests.maintenance.test_ticker import DAY, HOUR, START, ticks
from tests.support.letters import states
from tests.testapp import periodic
from tests.testapp.periodic import bill, needs, report

PIN = "sesame-4711"


def tick():
    ticker, done = Ticker(), 0
    while True:
        done += (result := ticker.run()).done
        if result.again_in:
            return done


@pytest.fixture
def at(db, monkeypatch):
    """Set the database's clock to so many seconds after START, and let a worker look."""

    def move(seconds, look=True):
        monkeypatch.setattr(store_db, "now", lambda: START + seconds)
        return look and tick()

    periodic.bills.clear()
    move(10, look=False)
    return move


def hourly(name="shop", task=bill, **kwargs):
    schedules.set(name, task, cron="@hourly", kwargs=kwargs or {"shop": 1})


def test_each_tick_runs_once_with_its_arguments_as_their_hints_say(at):
    hourly(shop=1, amount=Decimal("19.99"))
    hourly("other", bill.using(queue_name="mail", priority=5), shop=2)
    assert [at(HOUR - 1), at(HOUR), at(HOUR + 1)] == [0, 2, 0]
    run_jobs()
    assert sorted(periodic.bills) == [(1, Decimal("19.99"), "", ""), (2, 1, "", "")]
    found = Job.objects.get(tags__name="shop:2")
    assert (found.queue, found.priority, ticks()) == ("mail", 5, [HOUR, HOUR])


def test_setting_and_removing_are_part_of_the_callers_transaction(at):
    hourly("kept")
    with transaction.atomic():
        hourly("dropped")
        assert schedules.remove(" kept\n")
        transaction.set_rollback(True)
    assert Schedule.objects.get().name == "kept"
    assert [schedules.remove("kept"), schedules.remove("kept"), at(HOUR)] == [True, False, 0]


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"kwargs": {}}, "missing a required argument"),
        ({"kwargs": {"shop": "one"}}, "Argument 'shop'"),
        ({"kwargs": {"shop": 1, "amount": 19.99}}, "float is not exact"),
        ({"kwargs": {"shop": 1, "note": "x" * 2000}}, "MAX_PAYLOAD_BYTES"),
        ({"kwargs": [1]}, "dictionary"),
        ({"every": 60}, "either"),
        ({"cron": None}, "either"),
        ({"timezone": "Mars"}, "Europe/Paris"),
        ({"name": " "}, "one line"),
        ({"task": bill.func}, "has @task"),
        ({"task": bill.using(run_after=datetime(2100, 1, 1, tzinfo=UTC))}, "run_after"),
    ],
)
def test_what_would_not_run_is_refused_and_not_stored(db, settings, changes, part):
    settings.DEADLETTER = {"MAX_PAYLOAD_BYTES": 1000}
    given = {"name": "shop", "task": bill, "cron": "@daily", "kwargs": {"shop": 1}}
    with pytest.raises((TypeError, ValueError), match=part):
        schedules.set(**given | changes)
    assert not Schedule.objects.exists()


def test_setting_the_same_again_writes_nothing_and_neither_skips_nor_repeats_a_tick(at):
    hourly(shop=1, pin=PIN)
    at(HOUR + 5, look=False)
    before = Schedule.objects.values().get()
    hourly(shop=1, pin=PIN)
    assert Schedule.objects.values().get() == before
    at(HOUR + 5), run_jobs(), hourly(shop=1, pin=PIN), at(HOUR + 6)
    assert ticks() == [HOUR]


def test_new_arguments_keep_a_due_tick_and_a_new_timetable_starts_from_its_next(at):
    hourly(shop=1, pin="old-secret")
    at(HOUR + 5, look=False), hourly(shop=1, pin=PIN), at(HOUR + 5), run_jobs()
    assert periodic.bills == [(1, 1, PIN, "")]
    schedules.set("shop", bill, every=timedelta(minutes=20), kwargs={"shop": 1})
    at(HOUR + 6), at(HOUR + 1200)
    assert ticks() == [HOUR, HOUR + 1200]


def test_downtime_gets_one_run_and_an_unfinished_job_skips_only_its_own_schedules_tick(at):
    hourly(shop=1, pin=PIN)
    at(30 * DAY + 5), hourly("other"), at(30 * DAY + HOUR)
    assert ticks() == [30 * DAY, 30 * DAY + HOUR, 30 * DAY + HOUR]
    assert states(Job) == ["queued", "skipped", "queued"]
    assert not Job.objects.get(state="skipped").secrets


@pytest.mark.parametrize("zone", [UTC, ZoneInfo("UTC"), " utc "])
def test_utc_may_be_named_in_any_usual_way(at, zone):
    schedules.set("report", report, cron="30 2 * * *", timezone=zone)
    assert Schedule.objects.get().zone == "UTC"


@pytest.mark.parametrize("eve", [datetime(2024, 3, 30), datetime(2024, 10, 26)])
def test_a_daily_schedule_runs_once_a_day_while_its_zones_clocks_change(at, eve):
    zone = ZoneInfo("Europe/Paris")
    begin = eve.replace(tzinfo=zone).timestamp() - START
    at(begin, look=False)
    schedules.set("report", report, cron="30 2 * * *", timezone=zone)
    for hour in 3, 25, 26, 27, 28, 52:
        at(begin + hour * HOUR), run_jobs()
    days = [datetime.fromtimestamp(START + tick, zone).date() for tick in ticks()]
    assert days == [eve.date() + timedelta(days=n) for n in range(3)]


def test_a_named_schedule_and_a_declared_one_of_one_task_leave_each_other_alone(at, settings):
    settings.DEADLETTER = {"OVERRIDES": {report.module_path: {"schedule": "@hourly"}}}
    schedules.set("extra", report, cron="@hourly")
    assert (at(10), at(HOUR)) == (0, 2)
    settings.DEADLETTER = {}
    at(3 * DAY)
    assert Schedule.objects.get().name == "extra"


def test_secrets_are_encrypted_and_rekeyed(at, settings):
    settings.DEADLETTER = {"ENCRYPTION_KEYS": ["old"]}
    hourly(shop=1, pin=PIN, note="clear-so-far")
    assert PIN not in str(Schedule.objects.values().get())
    now_secret = {bill.module_path: {"secret_args": ["pin", "note"]}}
    settings.DEADLETTER = {"ENCRYPTION_KEYS": ["new", "old"], "OVERRIDES": now_secret}
    assert rekeying.rekey() == {"rekeyed": 1, "unreadable": 0, "protected": 1}
    settings.DEADLETTER = {"ENCRYPTION_KEYS": ["new"]}
    at(HOUR)
    stored = str([Schedule.objects.values().get(), Job.objects.values().get()])
    assert PIN not in stored and "clear-so-far" not in stored
    run_jobs()
    assert periodic.bills == [(1, 1, PIN, "clear-so-far")]


def test_a_handlers_secret_stays_one_in_its_schedule_and_that_schedules_jobs(at):
    periodic.sign_up.enqueue(PIN), run_jobs(), at(HOUR)
    assert PIN not in str([*Schedule.objects.values(), *Job.objects.values()])
    run_jobs()
    assert periodic.bills == [(1, 1, "", PIN)]


def test_arguments_follow_a_rename_and_an_upgrade(at, settings):
    hourly(task=needs, tenant=7)
    Schedule.objects.update(task="old.name")
    upgrade = lambda old, version: {"shop": old["tenant"]}  # noqa: E731
    options = {"aliases": ["old.name"], "version": 2, "upgrade": upgrade}
    settings.DEADLETTER = {"OVERRIDES": {bill.module_path: options}}
    at(HOUR), run_jobs()
    assert periodic.bills == [(7, 1, "", "")]


@pytest.mark.parametrize(
    ("damage", "part"),
    [
        ({"task": "gone.bill"}, "gone.bill cannot be loaded"),
        ({"payload": '{"args":[],"kwargs":{"tenant":1}}', "secrets": ""}, "missing a required"),
        ({"secrets": "!another-key"}, "cannot be decrypted"),
        ({"using": {"queue_name": "gone"}}, "'gone' is not valid"),
    ],
)
def test_a_schedule_that_cannot_run_is_reported_holds_up_no_other_and_loses_no_tick(
    at, caplog, damage, part
):
    hourly("broken", shop=1, pin=PIN), hourly("sound")
    broken = Schedule.objects.filter(name="broken")
    whole = broken.values(*damage).get()
    broken.update(**damage)
    [finding] = broken_schedules(Context())
    assert (finding.level, "broken." in finding.problem, part in finding.problem) == ("error", 1, 1)

    assert (at(HOUR), overdue_ticks(), at(HOUR + 400), overdue_ticks()) == (1, 0, 0, 1)
    assert part in broken.get().problem and caplog.text.count(part) == 1

    broken.update(**whole)
    assert (at(HOUR + 800), ticks(), broken.get().problem) == (1, [HOUR, HOUR], "")
    assert list(broken_schedules(Context())) == []


def test_the_doctor_names_a_schedulable_task_that_does_not_exist(db, settings):
    settings.DEADLETTER = {"SCHEDULABLE_TASKS": [f" {bill.module_path}\n", "shop.typo"]}
    assert [f.subject for f in examine(Context()) if "schedul" in f.code] == ["shop.typo"]


def test_task_enqueued_is_sent_and_its_error_leaves_the_tick_due(at):
    def receiver(task_result, **kwargs):
        sent.append(task_result.kwargs)
        if len(sent) == 1:
            raise RuntimeError("not now")

    sent = []
    hourly()
    signals.task_enqueued.connect(receiver)
    try:
        assert (at(HOUR), ticks(), at(HOUR + 60), ticks()) == (0, [], 1, [HOUR])
    finally:
        signals.task_enqueued.disconnect(receiver)
    assert sent == [{"shop": 1}] * 2


def test_many_that_are_due_take_no_more_statements_than_a_few(at):
    def statements(seconds):
        Job.objects.all().delete()
        with CaptureQueriesContext(connection) as queries:
            at(seconds)
        return len(queries)

    hourly()
    statements(HOUR)
    few = statements(2 * HOUR)
    for shop in range(100):
        hourly(f"shop {shop}", shop=shop)
    assert (statements(3 * HOUR), Job.objects.count()) == (few, 101)


def test_the_idle_poll_wakes_a_resting_ticker(db):
    ticker = Ticker()
    while not ticker.run().again_in:
        pass
    assert pending_work.read(()).waits["ticked"] == math.inf
    schedules.set("shop", report, every=365 * DAY)
    Schedule.objects.update(next_at=F("next_at") - 365 * DAY, check_at=START)
    assert ticker.run().done == 0
    ticker.wake_in(pending_work.read(()).waits["ticked"])
    assert ticker.run().done == 1


def test_workers_and_deploys_at_once_make_one_schedule_and_one_job_for_each_tick(
    transactional_db, at, monkeypatch
):
    monkeypatch.setattr("django_deadletter.store.schedules._BATCH", 7)
    together = threading.Barrier(4)

    def deploy():
        for shop in range(20):
            hourly(f"shop {shop}", shop=shop)

    def at_once(work):
        together.wait(30)
        try:
            return work()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(at_once, [deploy] * 4))
        at(HOUR, look=False)
        list(pool.map(at_once, [tick, tick, tick, deploy]))
    assert (Schedule.objects.count(), ticks()) == (20, [HOUR] * 20)
