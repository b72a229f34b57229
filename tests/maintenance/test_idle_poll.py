"""One query tells maintenance which of its services have work."""

import math
import time

import pytest
from django.db import DatabaseError, connection, transaction

from django_deadletter.maintenance.idle_poll import IdlePoll
from django_deadletter.maintenance.services import job_services
from django_deadletter.models import AlertDelivery, Job
from django_deadletter.store import counters, pending_work
from tests.support import inline
from tests.testapp import tasks


def poll_for(*queues):
    services = job_services("worker")
    for service in services:
        service.due_at = math.inf
    return IdlePoll(services, queues), services


def due(services):
    return {service.name for service in services if service.due_at <= time.monotonic()}


def test_the_poll_wakes_the_services_that_have_work_and_finds_jobs_in_its_own_queues(db):
    poll, services = poll_for("mail")
    tasks.echo.enqueue()
    assert (poll.run().done, due(services), poll.may_have_deliveries()) == (0, set(), False)

    inline.claim(worker="one that died")
    Job.objects.filter(pk=tasks.echo.enqueue().id).update(state="scheduled")
    tasks.echo.using(queue_name="mail").enqueue()
    assert (poll.run().done, due(services)) == (1, {"reaped", "promoted"})
    assert poll_for()[0].run().done == 1


def test_the_very_first_counts_are_folded_too_and_only_once(db):
    counters.add({("reaped", "default"): 1})
    assert pending_work.read(()).waits["folded"] == 0
    counters.fold()
    assert pending_work.read(()).waits["folded"] == math.inf


def test_when_the_poll_fails_every_service_looks_for_itself(db):
    poll, services = poll_for()
    with connection.cursor() as cursor:
        cursor.execute(f"ALTER TABLE {AlertDelivery._meta.db_table} RENAME TO unreadable")

    with pytest.raises(DatabaseError), transaction.atomic():
        poll.run()

    assert due(services) == {
        "reaped",
        "promoted",
        "woken",
        "admitted",
        "replayed",
        "folded",
        "ticked",
    }
