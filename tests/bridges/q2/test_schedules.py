"""`deadletter import-q2 --schedules`."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
from django.core import checks

from django_deadletter import schedules
from django_deadletter.models import Job, Schedule
from django_deadletter.services.scheduling import next_runs
from django_deadletter.store import db
from django_deadletter.testing import run_jobs
from tests.maintenance.test_named_schedules import PIN, tick
from tests.testapp import periodic
from tests.testapp.periodic import bill, report

FIRST = datetime(2099, 1, 15, 8, 20, tzinfo=UTC)


def theirs(**fields):
    from django_q.models import Schedule as Theirs

    usual = {"func": bill.module_path, "args": "1", "schedule_type": "D", "next_run": FIRST}
    # `save` would need croniter, an optional package.
    return Theirs.objects.bulk_create([Theirs(**usual | fields)])[0]


def imported(deadletter, *flags):
    return deadletter("import-q2", "--schedules", "--json", *flags)[1]


def ours(row):
    return Schedule.objects.get(name=f"q2:{row.pk}")


def warnings():
    return [m.msg for m in checks.run_checks(tags=["database"], databases=["default"])]


def test_every_type_goes_on_at_the_times_that_django_q2_would_choose(q2, deadletter):
    q2.configure(time_zone="Europe/Paris")
    kinds = "I", "H", "D", "W", "BW", "M", "BM", "Q", "Y"
    rows = [theirs(schedule_type=kind, minutes=90) for kind in kinds]
    cron = theirs(schedule_type="C", cron="0 9 * * sat-sun")
    once, late = (
        theirs(schedule_type="O"),
        theirs(schedule_type="M", next_run=FIRST.replace(day=31)),
    )
    data = imported(deadletter)
    assert (data["imported"], [row["id"] for row in data["changed"]]) == (12, [rows[4].pk, late.pk])
    for row in *rows, late:
        expected = [row.next_run]
        for _ in range(4):
            expected.append(row.calculate_next_run(expected[-1]))
        assert next_runs(ours(row)) == [at.timestamp() for at in expected], row.schedule_type
    assert next_runs(ours(once)) == [FIRST.timestamp()]
    assert (ours(cron).cron, ours(cron).zone) == (cron.cron, "Europe/Paris")


def test_a_schedule_moves_once_with_its_arguments_and_repeats(q2, deadletter, monkeypatch):
    from django_q.models import OrmQ
    from django_q.scheduler import scheduler

    due = FIRST.replace(year=2020)
    row = theirs(args=" 7, '2.50'", kwargs=f"pin='{PIN}', timeout=5", repeats=2, next_run=due)
    theirs(args="", kwargs="{'shop': 8}\r\n", schedule_type="O", next_run=due, cluster="mail")
    theirs(repeats=0)
    assert imported(deadletter, "--dry-run")["imported"] == 2 and not Schedule.objects.exists()
    assert "timeout" in imported(deadletter)["changed"][0]["why"]
    again = imported(deadletter)
    assert [again[kind] for kind in ("imported", "known", "stopped")] == [0, 2, 1]
    assert PIN not in str(list(Schedule.objects.values()))

    periodic.bills.clear()
    scheduler()
    now = db.now()
    for day in range(4):
        monkeypatch.setattr(db, "now", lambda day=day: now - (4 - day) * 86400)
        tick(), run_jobs()
    assert sorted(periodic.bills) == [(7, Decimal("2.50"), PIN, "")] * 2 + [(8, 1, "", "")]
    assert Job.objects.filter(queue="mail").count() == 1
    assert (OrmQ.objects.count(), ours(row).runs_left, warnings()) == (0, 0, [])


def test_what_cannot_be_carried_over_is_listed_and_goes_on_in_django_q2(q2, deadletter, tmp_path):
    causes = {
        theirs(func="math.floor"): "not a task of ours",
        theirs(args=f"open({str(tmp_path / 'ran')!r}, 'w')"): "args are not plain",
        theirs(kwargs="shop=1) or f("): "kwargs are not plain",
        theirs(args="'one'"): "arguments do not fit",
        theirs(hook="shop.tell"): "option hook",
        theirs(kwargs="q_options={'hook': 'shop.tell'}"): "option hook",
        theirs(intended_date_kwarg="note"): "scheduled_at",
        theirs(cluster="far-away"): "QUEUES",
        theirs(schedule_type="C", cron="* * * * * 30"): "five fields",
    }
    code, data = deadletter("import-q2", "--schedules", "--json")
    assert code and not Schedule.objects.exists() and not (tmp_path / "ran").exists()
    for (row, cause), listed in zip(causes.items(), data["left_out"], strict=True):
        row.refresh_from_db()
        assert (listed["id"], cause in listed["why"], row.repeats) == (row.pk, True, -1), listed


@pytest.mark.parametrize("how", ["started again", "created again", "set here", "declared"])
def test_a_schedule_that_runs_in_both_systems_is_named(q2, deadletter, settings, how):
    row = theirs(func=report.module_path, args="")
    if how == "declared":
        settings.DEADLETTER = {"OVERRIDES": {report.module_path: {"schedule": "@daily"}}}
    elif how == "set here":
        schedules.set("report", report, cron="@daily")
    else:
        imported(deadletter), row.save()
    if how == "created again":
        theirs(func=report.module_path, args=""), row.delete()
    before = Schedule.objects.count()
    [warning], [left_out] = warnings(), imported(deadletter)["left_out"]
    assert "also run in" in warning and "runs in both" in left_out["why"]
    assert Schedule.objects.count() == before
