"""Cancelling jobs from application code."""

import re
from collections import Counter

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_deadletter import cancel_jobs, console, enqueue_many, gather, send_event, task, wait_for
from django_deadletter.execution import cancelling
from django_deadletter.models import AuditEvent, AuditSubject, DeadLetter, Job
from django_deadletter.testing import run_jobs
from tests.support import inline
from tests.support.flows import DAY, member, state_of
from tests.support.letters import states, url
from tests.support.outages import numbered

pytestmark = pytest.mark.django_db


@task(tags=["customer:{customer}"], ordering_key="{customer}", secret_args=["pin"], aliases=["a.b"])
def remind(customer, pin=""): ...


def test_a_name_that_neither_the_code_nor_a_job_has_is_refused():
    Job.objects.filter(pk=remind.enqueue(1).id).update(task="removed.task")
    with pytest.raises(ValueError, match="Unknown task 'remind'"):
        cancel_jobs(task="remind", reason="x")
    assert cancel_jobs(task="removed.task", reason="x") == 1


def test_it_takes_the_unfinished_jobs_that_match_all_that_is_given():
    remind.enqueue(1)
    run_jobs()
    one, two, three, other = (
        remind.enqueue(1),
        remind.enqueue(2),
        remind.enqueue(3),
        member.enqueue(),
    )
    assert cancel_jobs([one.id, other.id], tag="customer:2", reason="x") == 0
    assert cancel_jobs(tag=" customer:1\n", reason="The account\r\nis closed") == 1
    assert Job.objects.get(pk=one.id).reason == "cancelled: The account is closed"
    assert cancel_jobs(two.id, reason="x") == 1
    Job.objects.filter(pk=three.id).update(task="a.b")
    assert [cancel_jobs(task=each, reason="x") for each in (remind, remind.module_path)] == [1, 0]
    assert states(Job) == ["succeeded", *["cancelled"] * 3, "queued"]


def test_no_ids_cancel_nothing():
    remind.enqueue(1)
    assert (cancel_jobs([], reason="x"), cancel_jobs([], task=remind, reason="x")) == (0, 0)
    assert (cancel_jobs([10**30], reason="x"), AuditEvent.objects.count()) == (0, 0)


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({}, "needs ids, a task or a tag"),
        ({"tag": " "}, "names one tag"),
        ({"task": print}, "names one task"),
        ({"ids": [None]}, "id is a number"),
        ({"ids": True}, "id is a number"),
        ({"tag": "customer:alex@example.com"}, "stored masked"),
        ({"task": remind, "reason": None}, "Give a reason"),
    ],
)
def test_a_mistake_cancels_nothing_and_says_what_to_do(given, why):
    remind.enqueue("alex@example.com")
    with pytest.raises(ValueError, match=why):
        cancel_jobs(**{"reason": "x", **given})
    assert states(Job) == ["queued"]


def test_it_is_rolled_back_with_the_callers_transaction():
    remind.enqueue(1)
    with transaction.atomic():
        assert cancel_jobs(task=remind, reason="x") == 1
        transaction.set_rollback(True)
    assert (states(Job), AuditEvent.objects.count()) == (["queued"], 0)


def test_a_running_job_is_asked_to_stop_once_and_its_secret_stays_out_of_the_reason():
    remind.enqueue(1, pin="open sesame")
    inline.claim()
    assert [cancel_jobs(task=remind, reason="not open sesame") for _ in "12"] == [1, 0]
    job = Job.objects.get()
    assert (job.state, job.cancel) == ("running", AuditEvent.objects.get().reason)
    assert "sesame" not in job.cancel


def test_keys_are_released(flow, policy):
    policy(ordering_key="all", unique_key="{n}")

    @flow
    def member(n):
        if n == 0:
            wait_for("never", timeout=DAY)

    first, second = member.enqueue(0), member.enqueue(1)
    inline.run_once()
    assert (state_of(first), state_of(second)) == ("waiting", "blocked")
    cancel_jobs([first.id], reason="x")
    assert (state_of(second), member.enqueue(0).id == first.id) == ("queued", False)


def test_many_get_one_audit_entry_and_their_parent_goes_on(flow, monkeypatch, lead, client):
    monkeypatch.setattr(cancelling, "_BATCH", 7)

    @flow
    def parent(n):
        return gather("all", lambda: enqueue_many(member, numbered(30))).failed

    result = parent.enqueue()
    inline.run_once()
    assert cancel_jobs(task=member, reason="x") == 30
    assert Counter(states(Job)) == {"queued": 1, "cancelled": 30}
    run_jobs()
    result.refresh()
    entry = AuditEvent.objects.get()
    assert (result.return_value, entry.actor, AuditSubject.objects.count()) == (30, "(code)", 1)
    assert "30 jobs" in client.get(url("auditevent_changelist")).text
    assert "Job None" not in client.get(url("auditevent_change", entry.pk)).text


def test_each_waiting_job_is_written_once():
    enqueue_many(member, numbered(3))
    with CaptureQueriesContext(connection) as captured:
        assert cancel_jobs(task=member, reason="not needed") == 3
    writes = [q for q in captured if re.search(r'UPDATE "?django_deadletter_job\b', q["sql"])]
    assert len(writes) == 1
    ended = Job.objects.values_list("state", "reason", "attempts", "worker", "started_at")
    assert set(ended) == {("cancelled", "cancelled: not needed", 0, "", None)}


def test_a_job_that_waits_in_a_replay_leaves_it_and_the_others_go_on(flow, policy, lead):
    policy(tags=["customer:{n}"])

    @flow
    def member(n):
        wait_for("paid", timeout=1)

    enqueue_many(member, numbered(3))
    run_jobs(advance=2)
    send_event("paid")
    replay = console.replay(
        console.preview(DeadLetter.objects.all(), user=lead), user=lead, reason="paid"
    )
    assert [cancel_jobs(tag="customer:1", reason="closed") for _ in "12"] == [1, 0]
    run_jobs()
    assert states(Job) == ["succeeded", "dead", "succeeded"]
    assert DeadLetter.objects.get(state="open").job.state == "dead"
    assert console.status(replay, user=lead)["state"] == "finished"
    assert AuditEvent.objects.filter(action="cancel_job", reason="closed").count() == 1
