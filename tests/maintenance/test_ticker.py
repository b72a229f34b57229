"""Periodic tasks. The database's clock is set by hand, and each `Ticker` stands for a worker."""

import sys
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from shop.models import Customer

from django_deadletter import errors
from django_deadletter.maintenance import services
from django_deadletter.maintenance.ticker import Ticker
from django_deadletter.models import AlertDelivery, DeadLetter, Job, Key, Schedule
from django_deadletter.monitoring.alerts.detectors.workers import overdue_ticks
from django_deadletter.policy.schedules import timetable
from django_deadletter.services import pausing
from django_deadletter.store import counters, db
from django_deadletter.testing import run_jobs
from tests.monitoring.test_checks import messages
from tests.support import docs, inline
from tests.support.letters import person, replay, states, url
from tests.testapp import periodic
from tests.testapp.periodic import needs, renamed, report

HOUR, DAY = 3600, 86400
START = datetime.fromisoformat("2024-01-01T00:00Z").timestamp()


@pytest.fixture
def look(db, settings, monkeypatch):
    """One pass of a worker that starts so many seconds after START, with this schedule."""

    def one_pass(at, schedule="@hourly", task=report, others=None, **options):
        overrides = {task.module_path: {"schedule": schedule, **options}, **(others or {})}
        settings.DEADLETTER = {"OVERRIDES": overrides}
        with monkeypatch.context() as patch:
            patch.setattr("django_deadletter.store.db.now", lambda: START + at)
            ticker = Ticker()
            while not (result := ticker.run()).again_in:
                pass
        return result.done

    periodic.ticks.clear()
    return one_pass


def ticks():
    return [job.scheduled_at.timestamp() - START for job in Job.objects.order_by("pk")]


def test_a_new_schedule_starts_from_its_next_tick_and_enqueues_each_once(look):
    assert [look(at) for at in (10, HOUR - 1, HOUR, HOUR, HOUR + 1)] == [0, 0, 1, 0, 0]
    assert ticks() == [HOUR]


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_job_knows_its_tick_in_a_retry_and_a_replay(look, script, settings, use_tz):
    settings.USE_TZ = use_tz
    script += [errors.Transient(), errors.InvalidInput()]
    look(10), look(HOUR + 5), run_jobs()
    replay(person(), DeadLetter.objects.get(), force=True), run_jobs()
    assert periodic.ticks == [START + HOUR] * 3


@pytest.mark.parametrize("schedule", ["* * * * *", 60])
def test_a_year_of_downtime_gets_one_run_for_the_latest_tick(look, schedule):
    look(10, schedule), look(365 * DAY + 30, schedule), look(365 * DAY + 31, schedule)
    assert ticks() == [365 * DAY]


def test_without_catch_up_a_missed_tick_is_skipped_visibly(look):
    for at in 10, 3 * HOUR + 61, 4 * HOUR + 59:
        look(at, {"cron": "@hourly", "catch_up": False})
    assert (ticks(), states(Job)) == ([3 * HOUR, 4 * HOUR], ["skipped", "queued"])
    assert Job.objects.get(state="skipped").reason.startswith("missed tick")


@pytest.mark.parametrize("options", [{}, {"unique_key": "one"}])
def test_ticks_are_skipped_visibly_while_the_previous_one_has_not_finished(look, options):
    for at in 10, HOUR, 2 * HOUR, 3 * HOUR:
        look(at, **options)
    first, skipped, _ = Job.objects.order_by("pk")
    assert skipped.reason == f"previous tick has not finished (job {first.pk})"
    assert report.get_result(str(skipped.pk)).status == "FAILED"
    assert counters.totals()["skipped", report.module_path, "previous tick has not finished"] == 2
    run_jobs(), look(4 * HOUR, **options)
    assert states(Job) == ["succeeded", "skipped", "skipped", "queued"]


def test_ticks_may_overlap_if_the_schedule_says_so(look):
    for at in 10, HOUR, 2 * HOUR:
        look(at, {"every": HOUR, "overlap": True})
    assert states(Job) == ["queued", "queued"]


@pytest.mark.parametrize(
    ("zone", "cron", "eve"),
    [
        ("Europe/Paris", "30 2 * * *", "2024-03-30"),
        ("Europe/Paris", "30 2 * * *", "2024-10-26"),
        ("America/Santiago", "@daily", "2024-09-07"),
        ("America/Santiago", "30 23 * * *", "2024-04-05"),
    ],
)
def test_a_daily_job_runs_once_on_the_day_that_the_clocks_change(look, settings, zone, cron, eve):
    settings.TIME_ZONE = zone
    first = datetime.fromisoformat(eve).replace(tzinfo=ZoneInfo(zone))
    begin, rule = first.timestamp() - 60, timetable(cron)
    # From any moment, also one in the repeated hour, the next tick is one of the same few.
    moments = [begin + step * 600 for step in range(6 * 72)]
    expected = sorted({rule.after(moment) for moment in moments})[:3]
    assert all(rule.after(moment) > moment for moment in moments)
    for at in begin, *(tick + late for tick in expected for late in (0, HOUR)):
        look(at - START, cron), inline.run_once()
    assert periodic.ticks == expected
    days = [datetime.fromtimestamp(tick, ZoneInfo(zone)).day for tick in periodic.ticks]
    assert days == [first.day, first.day + 1, (first.day + 1) % 31 + 1]


@pytest.mark.parametrize("day", ["2024-03-30T22:00Z", "2024-10-26T22:00Z"])
def test_an_hourly_job_keeps_its_pace_when_the_clocks_change(day):
    rule = timetable({"cron": "@hourly", "timezone": "Europe/Paris"})
    found = [datetime.fromisoformat(day).timestamp()]
    for _ in range(6):
        found.append(rule.after(found[-1]))
    assert {later - earlier for earlier, later in pairwise(found)} == {HOUR}


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        ("SAT-SUN", {6, 7}),
        ("mon-sun", {1, 2, 3, 4, 5, 6, 7}),
        ("WED,6-0", {3, 6, 7}),
        ("FRI-MON", {5, 6, 7, 1}),
        ("MON-SUN/2", {1, 3, 5, 7}),
        ("0-7", {1, 2, 3, 4, 5, 6, 7}),
        ("SUN-SUN", {7}),
    ],
)
def test_a_range_of_days_may_go_through_sunday(days, expected):
    rule = timetable({"cron": f"0 9 * * {days}", "timezone": " europe/paris\n"})
    found = rule.upcoming(rule.after(START), 14)
    assert {
        datetime.fromtimestamp(at, ZoneInfo(rule.zone)).isoweekday() for at in found
    } == expected


def test_old_and_new_code_neither_double_a_tick_nor_take_turns_and_a_rollback_works(look):
    old, new = {"every": 10, "overlap": True}, {"every": 20, "overlap": True}
    look(1, old), look(10, old)
    for at in range(15, 65, 5):
        look(at, old), look(at + 0.5, new)
    assert ticks() == [10, 20, 40, 60]
    for at in range(65, 115, 5):
        look(at, old)
    assert ticks()[4:] == [90, 100, 110]


def test_a_due_tick_that_both_sides_of_a_change_have_is_not_lost(look):
    look(10), look(HOUR + 5, "0,30 * * * *")
    assert ticks() == [HOUR]


def test_a_rename_keeps_its_row_while_both_names_run(look):
    look(10)
    row = Schedule.objects.get()
    for at in HOUR, 2 * HOUR:
        look(at, task=renamed), look(at + 1), inline.run_once()
    assert list(Schedule.objects.values_list("pk", "task")) == [(row.pk, renamed.module_path)]
    assert ticks() == [HOUR, 2 * HOUR]


def test_rows_that_both_sides_of_a_rename_made_at_once_become_one(look):
    look(10, task=renamed, aliases=[]), look(10), look(HOUR), look(HOUR + 1, task=renamed)
    assert (Schedule.objects.get().task, ticks()) == (renamed.module_path, [HOUR])


def test_a_schedule_that_is_gone_stops_and_is_forgotten_a_day_later(look):
    look(10), look(2 * HOUR, None)
    assert Schedule.objects.exists() and not overdue_ticks()
    look(DAY + 11, None)
    assert not Schedule.objects.exists() and not Job.objects.exists()


def test_a_schedule_whose_module_is_broken_is_kept_and_raises_an_alert(look, caplog):
    look(10), look(20, owner="reports@example.com")
    Schedule.objects.update(task="broken.report")
    look(2 * DAY, None, others={"broken.report": {"schedule": 60}})
    assert Schedule.objects.exists() and "broken.report cannot be loaded" in caplog.text
    assert (overdue_ticks(), overdue_ticks()) == (1, 0)
    assert '"owner":"reports@example.com"' in AlertDelivery.objects.get(channel="email").body


def test_a_tick_that_cannot_be_enqueued_stays_due_and_stops_no_other(look, caplog):
    for at in 10, HOUR + 600:
        look(at, task=needs, others={report.module_path: {"schedule": "@hourly"}})
    assert Job.objects.get().task == report.module_path
    assert Schedule.objects.get(task=needs.module_path).next_at == START + HOUR
    assert "needs could not be enqueued" in caplog.text and overdue_ticks() == 1


def test_reap_enqueues_a_due_tick_and_run_jobs_does_not(look):
    look(10)
    assert run_jobs() == []
    assert services.run_once()["ticked"] == 1
    assert 0 <= db.now() - Job.objects.get().scheduled_at.timestamp() < HOUR + 60


def test_without_schedules_a_worker_looks_once(db, django_assert_num_queries):
    ticker = Ticker()
    with django_assert_num_queries(3):
        for _ in range(100):
            ticker.run()


@pytest.mark.parametrize(
    ("schedule", "part"),
    [
        ("61 * * * *", "bad minute"),
        ("*/90 * * * *", "Use an interval instead"),
        ("0 */36 * * *", "more than 24 in its hour"),
        ({"cron": "@daily", "anchor": 5}, "unknown key"),
        ("* * * * * *", "five fields"),
        ("@dayly", "did you mean '@daily'"),
        ("0 0 31 2 *", "bad day-of-month"),
        ("0 0 */31 2 MON#5", "never comes"),
        ({"cron": "@daily", "timezone": "Mars/Olympus"}, "timezone: expected a name"),
        ({"cron": "@daily", "catchup": False}, "did you mean 'catch_up'"),
        ({"cron": "@daily", "every": 5}, "either"),
        ({"every": 5, "timezone": "UTC"}, "no time zone"),
        (0, "at least"),
        (True, "expected seconds"),
    ],
)
def test_a_wrong_schedule_in_the_settings_fails_the_check(settings, schedule, part):
    settings.DEADLETTER = {"OVERRIDES": {report.module_path: {"schedule": schedule}}}
    [(id_, text)] = messages()
    assert id_ == "E001" and part in text


def test_a_schedule_for_every_task_fails_the_check(settings):
    settings.DEADLETTER = {"POLICY": {"schedule": 60}}
    assert [id_ for id_, _ in messages()] == ["E001"]


@pytest.mark.parametrize(
    ("schedule", "parameters", "part"),
    [("0 25 * * *", "", "bad hour"), ("@daily", "tenant", "cannot need arguments")],
)
def test_a_wrong_schedule_in_the_code_fails_the_check_but_stops_no_command(
    settings, tmp_path, monkeypatch, deadletter, schedule, parameters, part
):
    source = f"@task(schedule={schedule!r})\ndef run({parameters}): ..."
    (tmp_path / "declared.py").write_text(f"from django_deadletter import task\n{source}")
    monkeypatch.syspath_prepend(tmp_path)
    settings.DEADLETTER = {"TASK_MODULES": ["declared"]}
    [(id_, text)], code = messages(), deadletter("reap")[0]
    sys.modules.pop("declared", None)
    assert (id_, code) == ("E003", 0) and part in text and "declared.run" in text


def only_other_tasks(user, action):
    return {"tasks": ["another.task"]}


def test_the_console_lists_last_and_next_runs_within_the_access_hook(look, client, settings):
    look(10), look(HOUR), look(2 * HOUR)
    client.force_login(person("viewer", "viewers"))
    assert url("schedule_changelist") in client.get(url("job_changelist")).text
    page = client.get(url("schedule_changelist")).text
    job = url("job_change", Job.objects.get(state="queued").pk)
    for part in "0 * * * *", "01:00:00 UTC", "03:00:00 UTC", job, "1 tick skipped", "No running":
        assert part in page
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_other_tasks"}
    assert "report" not in client.get(url("schedule_changelist")).text
    assert "No worker has found" not in client.get(url("schedule_changelist")).text


def test_the_console_says_when_a_task_really_ran_and_what_holds_it(look, admin_client, admin_user):
    def row():
        page = admin_client.get(url("schedule_changelist"))
        return page.context["rows"][0], page.text

    look(10, 20), look(DAY, 20), run_jobs()
    caught_up = Job.objects.get()
    assert row()[0]["ran"] == caught_up.started_at != caught_up.scheduled_at

    pausing.pause(Key.Kind.TASK_PAUSE, report.module_path, user=admin_user, reason="a bug")
    look(DAY + 20, 20), inline.claim()

    shown, page = row()
    assert (shown["ran"], shown["job"].state) == (caught_up.started_at, "blocked")
    assert "every 20 seconds" in page and "It runs only when its task is resumed." in page


def test_the_fan_out_in_the_docs_bills_each_tenant_once_for_a_tick(look):
    page = docs.run("docs/how-to/schedules.md")
    Customer.objects.bulk_create(Customer(pk=n) for n in (1, 2))
    look(10, "@daily", page.bill_everyone), look(DAY, "@daily", page.bill_everyone)
    page.bill_everyone.using(run_after=Job.objects.get().scheduled_at).enqueue()
    run_jobs()
    bills = Job.objects.filter(task=page.bill.module_path, state="succeeded").order_by("pk")
    assert [job.idempotency_key for job in bills] == [
        f"{n}:2024-01-02T00:00:00+00:00" for n in (1, 2)
    ]
