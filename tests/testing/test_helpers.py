"""The helpers that we ship for projects' own tests."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from uuid import uuid4

import httpx
import pytest
import requests
from django.core import mail
from django.db import connection, transaction
from django.test import TestCase
from django.utils import timezone
from provider import API_KEY, Provider

from django_deadletter import current_job, effect, errors, gather, sleep, step, task
from django_deadletter.models import Job
from django_deadletter.testing import (
    assert_enqueued,
    assert_not_enqueued,
    assert_replay_safe,
    run_jobs,
)
from tests.support import flows
from tests.testapp import tasks
from tests.testapp.models import Entry

todo = []


@task
def does(**arguments):
    return [step() for step in todo] and None


def send(key=None):
    return mail.send_mail("Hello", "", None, ["someone@example.com"])


@pytest.fixture(autouse=True)
def nothing_to_do():
    yield
    todo.clear()


class InAnOrdinaryTestCase(TestCase):
    def test_jobs_their_effects_and_their_commit_hooks_run(self):
        todo[:] = [lambda: effect("mail", send), lambda: transaction.on_commit(tasks.echo.enqueue)]
        does.using(run_after=timezone.now() + timedelta(days=1)).enqueue(order=7)
        assert_enqueued(does, order=7)

        results = run_jobs()

        assert [(r.task.name, r.status) for r in results] == [
            ("does", "SUCCESSFUL"),
            ("echo", "SUCCESSFUL"),
        ]
        assert len(mail.outbox) == 1

    def test_a_database_error_in_a_handler_leaves_the_tests_transaction_usable(self):
        todo[:] = [lambda: connection.cursor().execute("SELECT nonsense")]
        does.enqueue()
        assert run_jobs()[0].status == "FAILED"

    def test_a_failure_keeps_the_writes_before_it(self):
        todo[:] = [lambda: Entry.objects.create(label="kept"), lambda: 1 / 0]
        does.enqueue()
        run_jobs()
        assert Entry.objects.count() == 1


def test_skipped_waits_count_towards_the_window(script):
    script += [errors.Throttled(retry_after=1000)] * 10
    tasks.scripted.enqueue()
    (result,) = run_jobs()
    assert (result.status, result.attempts) == ("FAILED", 4)


def test_jobs_without_end_fail_the_test(db):
    todo.append(does.enqueue)
    does.enqueue()
    with pytest.raises(AssertionError, match="still coming after 5"):
        run_jobs(limit=5)


def test_assert_enqueued_matches_by_name_and_shows_what_there_is(db):
    result = tasks.keyed.enqueue(7)
    assert [match.id for match in assert_enqueued(tasks.keyed, order_id=7, note="")] == [result.id]
    with pytest.raises(AssertionError, match=r"Enqueued:\n  \{'order_id': 7\}"):
        assert_enqueued(tasks.keyed, 8)
    with pytest.raises(AssertionError, match="Enqueued: none"):
        assert_enqueued(tasks.echo)


@pytest.fixture
def post(db):
    with Provider() as provider:

        def post(client=requests, **headers):
            headers["Authorization"] = f"Bearer {API_KEY}"
            url = f"{provider.url}/v1/charges"
            return client.post(url, json={"source": "tok"}, headers=headers).json()

        post.charges = lambda: provider.service.counts()["done"].get("charges", 0)
        yield post


def test_a_safe_task_passes_and_leaves_nothing_behind(post):
    bystander = tasks.echo.enqueue()
    trial = uuid4().hex
    todo[:] = [
        lambda: effect("charge", lambda key: post(**{"Idempotency-Key": key}), repeat_within=60),
        lambda: Entry.objects.get_or_create(label="once"),
        lambda: post(**{"Idempotency-Key": f"{trial}-{current_job().id}"}),
        lambda: tasks.keyed.enqueue(7),
        lambda: effect("mail", send),
    ]
    assert_replay_safe(does, order=7, observe=lambda: len(mail.outbox))
    assert list(Job.objects.values_list("pk", "queue")) == [(int(bystander.id), "default")]
    assert not Entry.objects.exists()


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (lambda post: [send], "after the handler has returned.*emails: 2, not 1"),
        (lambda post: [send, lambda: effect("a", str)], "before the effect 'a'.*emails"),
        (lambda post: [post], "POST requests outside an effect: 2"),
        (lambda post: [lambda: post(httpx)], "POST requests outside an effect: 2"),
        (lambda post: [lambda: Entry.objects.create(label=uuid4().hex)], "rows of testapp.Entry"),
        (lambda post: [tasks.echo.enqueue], "jobs: 2, not 1"),
        (lambda post: [lambda: effect(uuid4().hex, str)], "effects: 2, not 1"),
        (lambda post: [lambda: effect("a", lambda k: post(), repeat_within=9)], r"inside.*observe"),
        (lambda post: [lambda: effect("a", lambda k: [post(), post()])], "half done.*/v1/charges"),
        (lambda post: [lambda: 1 / 0], "fails even undisturbed"),
    ],
)
def test_an_unsafe_task_fails_and_is_told_where(post, steps, words):
    todo[:] = steps(post)
    with pytest.raises(AssertionError, match=f"(?s){words}"):
        assert_replay_safe(does, observe=post.charges)


def test_an_atomic_task_may_write_and_enqueue(settings, db):
    settings.DEADLETTER = {"OVERRIDES": {does.module_path: {"atomic": True}}}
    todo[:] = [lambda: Entry.objects.create(label=uuid4().hex), tasks.echo.enqueue]
    assert_replay_safe(does)
    assert not Entry.objects.exists()


def test_a_key_that_was_used_with_other_arguments_fails_the_trial(script):
    script.append(None)
    tasks.keyed.enqueue(7, note="first")
    run_jobs()
    with pytest.raises(AssertionError, match="its key was used with other arguments: note"):
        assert_replay_safe(tasks.keyed, 7, note="second")


def test_assert_not_enqueued_fails_for_an_unfinished_job_with_those_arguments(db):
    assert_not_enqueued(flows.member)
    flows.member.enqueue(1)

    assert_not_enqueued(flows.member, n=2)
    for arguments in (), (1,):
        with pytest.raises(AssertionError, match=r"member is enqueued:\n  \{'n': 1\}"):
            assert_not_enqueued(flows.member, *arguments)
    with pytest.raises(TypeError, match="'m'"):
        assert_not_enqueued(flows.member, m=1)
    run_jobs()
    assert_not_enqueued(flows.member)


def test_steps_and_waits_in_a_thread_see_the_tests_transaction(flow):
    def work():
        step("write", lambda: Entry.objects.create().pk)
        sleep("a while", 60)
        return gather("all", flows.member.enqueue).succeeded

    @flow
    def parent(n):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    parent.enqueue()

    assert (run_jobs(limit=10)[0].return_value, Entry.objects.count()) == (1, 1)
