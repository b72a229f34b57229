"""What the console says about a worker that is killed."""

from datetime import timedelta

import pytest
from django.utils import timezone

from django_deadletter.maintenance import reaper
from django_deadletter.models import LostWorker, Worker
from django_deadletter.store import db, leases
from tests.support import inline
from tests.support.letters import url
from tests.testapp import tasks

WORKERS = url("worker_changelist")


def no_jobs(user, action):
    return {}


def fall_silent(seconds):
    Worker.objects.update(heartbeat_at=timezone.now() - timedelta(seconds=seconds))


def lose(name):
    leases.renew(name, (), (), after_outage=False)
    # A restart of PostgreSQL extends every lease, so this one is short.
    Worker.objects.update(lease=0)
    fall_silent(60)
    reaper.reap()


@pytest.fixture
def held(db):
    """The address of a job that the worker "web-1" runs."""
    result = tasks.echo.enqueue()
    leases.renew("web-1", (), (), after_outage=False)
    inline.claim(worker="web-1")
    return url("job_change", result.id)


@pytest.mark.parametrize(
    ("seconds", "state", "told"),
    [
        (0, "Alive", "A worker has it now."),
        (15, "Late", "Its worker is late."),
        (108, "Lost", "Its worker is lost, and no other one is running."),
    ],
)
def test_a_silent_worker_is_late_and_then_lost(held, admin_client, seconds, state, told):
    fall_silent(seconds)
    assert told in admin_client.get(held).text
    for page in WORKERS, url("deadletter_overview"):
        assert f">{state}</span>" in admin_client.get(page).text


def test_a_reaped_worker_is_kept_for_a_day_with_its_jobs(held, admin_client, settings):
    lose("web-1")
    page = admin_client.get(WORKERS).text
    assert "web-1" in page and held in page and "Has come back" not in page
    assert f"{LostWorker.objects.get().heartbeat_at:%Y-%m-%d %H:%M:%S}" in page
    assert "0 late, 1 lost" in admin_client.get(url("deadletter_overview")).text

    settings.DEADLETTER = {"ACCESS": f"{__name__}.no_jobs"}
    page = admin_client.get(WORKERS).text
    assert held not in page and "None that you may see" in page

    LostWorker.objects.update(reaped_at=timezone.now() - timedelta(hours=25))
    assert "web-1" not in admin_client.get(WORKERS).text
    lose("web-2")
    assert list(LostWorker.objects.values_list("name", "jobs")) == [("web-2", [])]


def test_a_worker_that_was_only_frozen_is_shown_as_back(held, admin_client):
    lose("web-1")
    leases.renew("web-1", (), (), after_outage=True)
    assert "Has come back" in admin_client.get(WORKERS).text


def test_a_worker_that_signs_off_or_renews_in_time_is_not_lost(held):
    with db.transaction():
        assert not leases.end_if_expired("web-1", [])
    leases.end("web-1")
    reaper.reap()
    assert not LostWorker.objects.exists()
