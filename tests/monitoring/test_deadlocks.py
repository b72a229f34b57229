"""Parents whose members need each other's keys."""

import pytest

from django_deadletter import cancel_jobs, gather, sleep, task
from django_deadletter.models import Job
from django_deadletter.testing import run_jobs
from tests.support.flows import DAY, state_of
from tests.support.letters import url

pytestmark = pytest.mark.django_db


def _body(key, needs, depth):
    if needs:
        sleep("until the other has its key", 60)
        member = relay.enqueue if depth else ordered.enqueue
        gather("member", lambda: member(needs))
    elif key == "slow":
        sleep("long", DAY)


@task(ordering_key="{key}")
def ordered(key, needs="", depth=0):
    _body(key, needs, depth)


@task
def relay(needs):
    gather("member", lambda: ordered.enqueue(needs))


@task(idempotency_key="{key}", idempotency_ignores=["needs"])
def once(key, needs=""):
    if needs:
        sleep("until the other has its key", 60)
        gather("member", lambda: once.enqueue(needs))


@pytest.fixture
def alerts(new_alerts):
    return lambda: [a for a in new_alerts(quiet_is_over=True) if a.kind == "waiting_for_person"]


@pytest.mark.parametrize("parent", [ordered, once])
def test_parents_that_wait_for_each_others_keys_raise_an_alert_until_one_is_cancelled(
    parent, alerts
):
    first, second = parent.enqueue("a", "b"), parent.enqueue("b", "a")
    bystander = parent.enqueue("c", "a")
    run_jobs(advance=60)
    assert {state_of(each) for each in (first, second, bystander)} == {"waiting"}
    (alert,) = alerts()
    assert (alert.count, alert.link) == (2, url("job_change", first.id))
    assert "members need keys" in alert.summary
    cancel_jobs(first.id, reason="deadlock")
    assert alerts() == []
    run_jobs()
    assert not Job.objects.filter(finished_at=None).exists()


def test_a_circle_is_found_through_members_that_gather(alerts):
    ordered.enqueue("a", "b", depth=1), ordered.enqueue("b", "a")
    run_jobs(advance=60)
    assert {alert.task: alert.count for alert in alerts()} == {
        ordered.module_path: 2,
        relay.module_path: 1,
    }


def test_members_that_only_wait_their_turn_raise_no_alert(alerts):
    ordered.enqueue("slow"), ordered.enqueue("a", "slow"), ordered.enqueue("b", "a")
    run_jobs(advance=60)
    assert Job.objects.filter(state="blocked").count() == 2
    assert alerts() == []
