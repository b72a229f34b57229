"""Together, the services give every waiting job a way out."""

from datetime import timedelta

import pytest
from django.utils import timezone

from django_deadletter import sleep, task
from django_deadletter.maintenance import services
from django_deadletter.models import Job
from django_deadletter.models.job import TERMINAL
from django_deadletter.testing.clock import pass_time
from tests.support import inline
from tests.testapp import tasks


def scheduled():
    result = tasks.echo.using(run_after=timezone.now() + timedelta(hours=1)).enqueue()
    inline.skip_waits()
    return result


def running():
    result = tasks.echo.enqueue()
    inline.claim(worker="one that died")
    return result


def blocked():
    holder, result = tasks.keyed.enqueue(7), tasks.keyed.enqueue(7)
    inline.claim(2)
    Job.objects.filter(pk=holder.id).delete()
    return result


@task
def naps():
    sleep("a nap", 60)


def waiting():
    result = naps.enqueue()
    inline.run_once()
    pass_time(60)
    return result


# For each state, how a job is left in it with nobody to send a message.
STRANDED = {
    "scheduled": scheduled,
    "blocked": blocked,
    "waiting": waiting,
    "queued": tasks.echo.enqueue,
    "running": running,
}


@pytest.mark.parametrize("state", [state for state in Job.State.values if state not in TERMINAL])
def test_every_state_that_is_not_terminal_has_a_way_out(settings, script, state):
    settings.DEADLETTER = {"LEASE": 0.01, "POLICY": {"backoff": 0, "jitter": 0}}
    script.append("done")
    job = Job.objects.filter(pk=STRANDED[state]().id)
    job.update(state_changed_at=timezone.now() - timedelta(days=1))
    assert job.get().state == state

    services.run_once()

    if state != "queued":
        assert job.get().state_changed_at > timezone.now() - timedelta(hours=1)
    for claim in inline.claim():
        inline.run(claim)
    assert job.get().state == "succeeded"


def test_reap_prints_a_count_under_the_name_of_each_service(db, deadletter):
    moving = ["reaped", "promoted", "woken", "admitted", "closed", "replayed"]
    others = ["folded", "sampled", "pruned", "ticked", "alerted", "delivered"]
    code, counts = deadletter("reap", "--json")[:2]
    assert code == 0
    assert [name for name in counts if name != "sent"] == moving + others
