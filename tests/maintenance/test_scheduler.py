"""The scheduler's loop, with services that follow a script."""

import logging
import threading
from contextlib import nullcontext

import pytest

from django_deadletter.maintenance import alerter, scheduler
from django_deadletter.maintenance.base import RunResult, Service


class Scripted(Service):
    """Returns or raises each item in turn."""

    interval = 3600.0

    def __init__(self, name, *script):
        self.name, self.script = name, list(script)

    def run(self):
        if isinstance(item := self.script.pop(0), Exception):
            raise item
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
