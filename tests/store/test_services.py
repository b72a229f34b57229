"""The limits, outage and pause that the tasks which use a service share."""

import pytest

from django_deadletter import enqueue_many, errors
from django_deadletter.models import Job, Key
from django_deadletter.store import db, pauses
from django_deadletter.testing import run_jobs
from tests.support import inline
from tests.support.clock import work_for
from tests.support.outages import bad_gateway, charge, notify, numbered, refused, states, sync

pytestmark = pytest.mark.usefixtures("outside")


@pytest.fixture
def crm(declare):
    def set_up(of_sync=(), **options):
        uses = {"uses": ["crm"]}
        services = {"crm": options, "mail": {}}
        declare(SERVICES=services, sync=uses | dict(of_sync), notify=uses, charge=uses)

    return set_up


def in_force():
    return set(pauses.in_force().values_list("kind", "task"))


def test_a_concurrency_limit_is_shared_and_combines_with_a_tasks_own(crm):
    crm({"concurrency_key": "{tenant}"}, concurrency_limit=3)
    enqueue_many(sync, [{"tenant": tenant} for tenant in "aab"])
    enqueue_many(notify, numbered(3))
    first, *others = inline.claim(10)
    assert [claim.task.rpartition(".")[2] for claim in others] == ["sync", "notify"]

    for claim in first, *others:
        inline.run(claim)
    work_for(1, slots=10)
    assert states() == {"succeeded": 6}
    assert not any(key.holders for key in Key.objects.all())


def test_a_rate_limit_is_shared_and_no_concurrency_key_splits_it(crm, outside):
    crm({"concurrency_key": "{tenant}"}, rate_limit="4/m")
    enqueue_many(sync, [{"tenant": tenant} for tenant in "abcde"])
    enqueue_many(notify, numbered(5))
    for calls in 4, 8, 10:
        work_for(40 if calls == 4 else 60)
        assert len(outside.calls) == calls


def test_failures_of_all_its_tasks_make_one_outage_and_any_success_ends_it(crm, outside):
    crm()
    outside.error = refused
    enqueue_many(sync, numbered(2)), enqueue_many(notify, numbered(9))
    work_for(300)
    assert (in_force(), states()) == ({("service_outage", "crm")}, {"blocked": 11})

    outside.error = None
    charge.enqueue()
    work_for(5)
    assert (in_force(), states()) == (set(), {"succeeded": 12})


def test_one_tasks_doubts_hold_the_new_jobs_of_the_others(crm, outside):
    crm()
    outside.error = bad_gateway
    enqueue_many(charge, numbered(6)), enqueue_many(sync, numbered(9))
    work_for(1)
    assert states() == {"dead": 6, "blocked": 9}


def test_a_task_that_fails_while_its_service_works_has_an_outage_of_its_own(crm, outside):
    crm()
    outside.broken = {1: refused}
    for _ in range(5):
        sync.enqueue(1), notify.enqueue(2)
    work_for(0)
    assert in_force() == {("outage", sync.module_path)}


def test_a_task_with_several_services_blames_none_of_them(crm, outside):
    crm({"uses": ["mail", "crm"]})
    outside.error = refused
    enqueue_many(sync, numbered(6))
    work_for(0)
    assert in_force() == {("outage", sync.module_path)}


def test_a_services_breaker_holds_every_job_and_repeats_none_with_one_attempt(crm, outside):
    crm({"max_attempts": 1}, breaker=2)
    outside.error = refused
    enqueue_many(notify, numbered(2)), enqueue_many(sync, numbered(3, 10))
    work_for(0)
    assert states() == {"scheduled": 2, "blocked": 3}
    work_for(120)
    assert (states(), outside.calls.count(11)) == ({"blocked": 2, "dead": 3}, 1)


def test_a_429_with_retry_after_holds_the_whole_service_for_that_long(crm, outside):
    crm()
    outside.broken = {0: lambda: errors.Throttled(retry_after=120)}
    sync.enqueue(0), enqueue_many(notify, numbered(3, 1))
    work_for(115, slots=1)
    assert (outside.calls, in_force()) == ([0], {("service_limit", "crm")})
    outside.broken = {}
    work_for(20)
    assert (states(), in_force()) == ({"succeeded": 4}, set())


def test_a_job_with_a_short_window_does_not_outwait_a_long_retry_after(crm, outside):
    crm({"retry_window": 60})
    outside.broken = {0: lambda: errors.Throttled(retry_after=600)}
    notify.enqueue(0), sync.enqueue(1)
    work_for(120, slots=1)
    assert (outside.calls, states()) == ([0], {"scheduled": 1, "dead": 1})


@pytest.mark.parametrize(("asked", "ended"), [(1, {"succeeded": 9}), (90, {"dead": 8})])
def test_a_window_runs_during_a_429_and_not_while_a_job_waits_for_a_limit(
    crm, outside, asked, ended
):
    crm({"retry_window": 20}, rate_limit="1/10s")
    outside.broken = {0: lambda: errors.Throttled(retry_after=asked)}
    notify.enqueue(0), enqueue_many(sync, numbered(8, 1))
    work_for(0, slots=9)
    outside.broken = {}
    work_for(200)
    assert states() == {"succeeded": 1} | ended


def test_a_services_breaker_keeps_its_jobs_while_its_credential_is_refused(crm, outside):
    crm(breaker=2)
    outside.error = errors.Unauthorized
    enqueue_many(sync, numbered(6))
    work_for(30, slots=1)
    assert states() == {"dead": 2, "blocked": 4}


def test_a_paused_service_holds_the_jobs_that_use_it_and_no_others(declare):
    declare(SERVICES={"crm": {}}, sync={"uses": ["crm"]})
    with db.transaction():
        pauses.pause(Key.Kind.SERVICE_PAUSE, ["crm"], None, "moving")
    enqueue_many(sync, numbered(3)), notify.enqueue()
    run_jobs()
    assert states() == {"blocked": 3, "succeeded": 1}


def test_run_jobs_skips_a_services_waits(crm):
    crm(rate_limit="1/h")
    enqueue_many(sync, numbered(3))
    assert len(run_jobs()) == Job.objects.filter(state="succeeded").count() == 3
