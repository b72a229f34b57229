"""The scheduler's loop, with services that follow a script."""

import logging
import threading
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
from django.db import connections

from django_deadletter.core.timings import timings
from django_deadletter.maintenance import alerter, scheduler
from django_deadletter.maintenance.base import RunResult, Service
from django_deadletter.models import AlertDelivery, FailureGroup, Watch
from django_deadletter.monitoring.alerts import detectors
from django_deadletter.store import db


class Scripted(Service):
    """Returns, raises or queries each item in turn."""

    interval = 3600.0

    def __init__(self, name, *script):
        self.name, self.script = name, list(script)

    def run(self):
        if isinstance(item := self.script.pop(0), Exception):
            raise item
        if isinstance(item, str):
            db.query(item)
        return item


class Process:
    """Stops as soon as the scheduler would have to wait."""

    def __init__(self):
        self.wakes = []

    def wait_for_stop(self, seconds):
        return seconds > 0 or threading.current_thread() is not threading.main_thread()

    def time_limit(self, thread, seconds):
        return nullcontext()

    def wake_supervisor(self, first_pass_done):
        self.wakes.append(first_pass_done)


@pytest.fixture
def run(transactional_db, monkeypatch):
    """Run these services until none is due, and return each call to the supervisor."""

    def run_services(*services):
        monkeypatch.setattr(scheduler, "job_services", lambda worker: list(services))
        monkeypatch.setattr(alerter, "last_pass", lambda run: None)
        process = Process()
        scheduler.Scheduler(process, "worker", (), burst=False).run()
        assert not any(service.script for service in services)
        return process.wakes

    return run_services


def test_the_first_pass_ends_when_no_service_has_more_to_do_at_once(run):
    busy = Scripted("busy", RunResult(5, again_in=0), RunResult(0, again_in=0), RunResult(0))
    assert run(busy, Scripted("idle", RunResult(0))) == [False, True]


def test_a_service_that_fails_is_logged_by_name_and_stops_no_other(run, caplog):
    assert run(Scripted("broken", ValueError()), Scripted("sound", RunResult(1))) == [True]
    [logged] = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert "The maintenance step 'broken' failed" in logged.getMessage()


@pytest.fixture
def at_once(monkeypatch):
    """Try a failed step again at once, and let failures count however little time they span."""
    monkeypatch.setattr(timings(), "lease", 0.0)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def alerts_about_steps():
    detectors.workers.failing_steps()
    return list(AlertDelivery.objects.filter(channel="log").values_list("body", flat=True))


def run_in_turn(*services):
    """Run each service through its script, as one thread of a maintenance process would."""
    runner = scheduler._ServiceRunner(Process(), 0, 30)
    for service in services:
        while service.script:
            with scheduler.cut_if_silent(db.connection()):
                runner.run(service)


@pytest.mark.usefixtures("transactional_db", "at_once")
def test_steps_that_fail_on_every_pass_warn_once_each_and_make_one_alert(caplog):
    run_in_turn(*(Scripted(name, *[ValueError("private")] * 4) for name in ("one", "two")))
    assert [line.partition(" in a row")[0] for line in warnings(caplog)] == [
        f"The maintenance step {name!r} has failed 3 times" for name in ("one", "two")
    ]
    (alert,) = alerts_about_steps()
    assert ("keep failing: one, two." in alert, "private" in alert) == (True, False)

    run_in_turn(Scripted("one", RunResult(0)), Scripted("two", RunResult(0)))
    Watch.objects.filter(topic="steps").delete()
    assert alerts_about_steps() == [alert]


@pytest.mark.usefixtures("transactional_db")
def test_a_short_or_broken_run_of_failures_is_no_alert(caplog, monkeypatch):
    run_in_turn(Scripted("short", *[ValueError()] * 5))
    assert alerts_about_steps() == []
    monkeypatch.setattr(timings(), "lease", 0.0)
    run_in_turn(Scripted("short", *[RunResult(0), ValueError(), ValueError()] * 2))
    assert (warnings(caplog), alerts_about_steps()) == ([], [])


def test_a_rare_step_that_failed_does_not_wait_for_its_interval(run, at_once):
    assert run(Scripted("hourly", ValueError(), RunResult(1))) == [True]


@pytest.mark.postgres
@pytest.mark.usefixtures("transactional_db", "at_once")
@pytest.mark.parametrize("limit", ["statement_timeout", "lock_timeout", "silence"])
def test_a_step_that_times_out_on_every_pass_warns_and_alerts(limit, caplog, monkeypatch):
    statement = "SELECT pg_advisory_xact_lock(1)"
    if limit == "silence":
        monkeypatch.setattr(timings(), "connection_timeout", 0.3)
    else:
        statement = f"SET {limit} = 1; {statement}"
    with closing(connections.create_connection("default")) as other:
        other.cursor().execute("SELECT pg_advisory_lock(1)")
        run_in_turn(Scripted("slow", *[statement] * 3))
    assert (len(warnings(caplog)), len(alerts_about_steps())) == (1, 1)


@pytest.mark.postgres
@pytest.mark.usefixtures("transactional_db", "at_once")
def test_an_outage_is_held_against_no_step(cluster, caplog):
    db.query("SELECT 1")
    cluster.stop()
    try:
        run_in_turn(*(Scripted(name, *["SELECT 1"] * 4) for name in ("one", "two")))
    finally:
        cluster.start()
    assert (warnings(caplog), alerts_about_steps()) == ([], [])


def test_the_sender_keeps_up_with_a_detector_that_has_more_to_raise(transactional_db, monkeypatch):
    unsent, waits = [], []

    class Watching(Process):
        def wait_for_stop(self, seconds):
            unsent.append(AlertDelivery.objects.count())
            waits.append(max(seconds, 0))
            return Watch.objects.filter(topic="group").count() == 6

    # Only waiting takes time, so that a busy machine cannot hold the sender up.
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    monkeypatch.setattr(detectors.failures, "MOST_PER_CALL", 3)
    monkeypatch.setattr(alerter, "last_pass", lambda run: None)
    FailureGroup.objects.bulk_create(FailureGroup(str(n), deaths=1) for n in range(6))
    scheduler.Scheduler(Watching(), "worker", (), burst=False)._run_alert_services()
    assert max(unsent) == 3
