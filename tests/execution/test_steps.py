"""Steps, whose writes and jobs happen exactly once."""

from decimal import Decimal
from uuid import uuid4

import pytest
from django.db import transaction

from django_deadletter import astep, effect, errors, sleep, step
from django_deadletter.execution.journal import steps
from django_deadletter.models import DeadLetter, Effect, Job
from django_deadletter.testing import assert_replay_safe, run_jobs
from tests.support import flows, inline
from tests.support.flows import journal, state_of
from tests.testapp.models import Entry


def write():
    return Entry.objects.create(label=uuid4().hex).pk


def fail_once():
    if not Job.objects.exclude(history=None).exists():
        raise errors.Transient


def test_its_writes_and_jobs_happen_once_and_later_runs_get_its_result(flow):
    @flow
    def parent(n):
        made = step("reserve", lambda: [write(), flows.member.enqueue().id, Decimal("1.10")])
        fail_once()
        return made

    result = parent.enqueue()
    _, child = run_jobs()
    result.refresh()
    assert (result.attempts, result.return_value) == (2, [Entry.objects.get().pk, child.id, "1.10"])


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda: (write(), 1 / 0), "ZeroDivisionError"),
        (lambda: Entry.objects.create(), "its result cannot be stored"),
        (lambda: (write() for _ in "12"), "whose work has not run"),
        (lambda: (write(), sleep("nap", 1)), "cannot wait inside a transaction or a step"),
        (lambda: (write(), effect("mail", str)), "An effect cannot run inside a transaction"),
    ],
)
def test_a_step_that_fails_leaves_no_write(flow, fn, words):
    @flow
    def parent(n):
        step("reserve", fn)

    parent.enqueue()
    run_jobs()
    assert words in DeadLetter.objects.get().last_error.traceback
    assert (Entry.objects.count(), journal()) == (0, [("step", "reserve", "not_performed")])


def test_a_step_that_has_failed_can_be_tried_again_in_the_same_run(flow):
    @flow
    def parent(n):
        with pytest.raises(ZeroDivisionError):
            step("reserve", lambda: 1 / 0)
        return step("reserve", write)

    parent.enqueue()
    assert run_jobs()[0].return_value == Entry.objects.get().pk


def test_a_step_is_not_tried_again_once_something_else_was_done_in_its_place(flow):
    answers = [KeyError, int]

    def reserve():
        if isinstance(answer := answers.pop(0)(), Exception):
            raise answer

    @flow
    def parent(n):
        try:
            step("reserve", reserve)
        except KeyError:
            effect("refund", str)
            sleep("nap", 1)
            return "refunded"
        return "shipped"

    parent.enqueue()
    assert run_jobs()[0].return_value == "refunded"


def test_the_record_is_fenced_by_the_claim(flow):
    @flow
    def parent(n):
        step("reserve", write)

    parent.enqueue()
    (claim,) = inline.claim()
    Job.objects.update(token=claim.token + 1)
    inline.run(claim)
    assert (Entry.objects.count(), journal()) == (0, [])


def test_a_keys_next_job_takes_its_steps_over_and_other_arguments_conflict(flow):
    @flow
    def keyed(n):
        step("reserve", write)
        if not DeadLetter.objects.exists():
            raise errors.InvalidInput

    jobs = [keyed.enqueue(7), keyed.enqueue(7, n=1), keyed.enqueue(7)]
    run_jobs()
    assert ([*map(state_of, jobs)], Entry.objects.count()) == (["dead", "dead", "succeeded"], 1)
    assert DeadLetter.objects.latest("pk").category == "key_conflict"


def test_entries_that_an_earlier_job_left_under_its_id_are_not_its_own(flow):
    @flow
    def parent(n):
        return step("reserve", write)

    first = parent.enqueue()
    run_jobs()
    reused = parent.enqueue().id
    Effect.objects.update(owner=f"job:{reused}", job_id=reused, token=1)
    (second,) = run_jobs()
    first.refresh()
    assert [first.return_value, second.return_value] == [e.pk for e in Entry.objects.order_by("pk")]


def test_a_name_is_for_one_step_or_effect(flow):
    @flow
    def parent(n):
        effect("reserve", str)
        step("reserve", write)

    parent.enqueue()
    run_jobs()
    assert "was used twice" in DeadLetter.objects.get().last_error.message


def test_it_works_in_an_atomic_job_and_rolls_back_with_it(flow, policy):
    policy(atomic=True)

    @flow
    def parent(n):
        step("reserve", write)
        fail_once()

    parent.enqueue()
    assert (run_jobs()[0].attempts, Entry.objects.count()) == (2, 1)


def test_it_is_refused_where_the_jobs_are_in_another_database(flow, monkeypatch):
    monkeypatch.setattr(steps, "DEFAULT_DB_ALIAS", "shop")

    @flow
    def parent(n):
        step("reserve", write)

    parent.enqueue()
    run_jobs()
    assert "a router keeps the jobs" in DeadLetter.objects.get().last_error.message


def test_a_secret_in_its_result_is_encrypted_and_then_erased(flow):
    @flow
    def parent(n):
        assert step("login", lambda: {"password": "hunter2hunter2"})["password"] == "hunter2hunter2"
        sleep("nap", 60)

    parent.enqueue()
    run_jobs(advance=0)
    assert "hunter2" not in (stored := Effect.objects.get(kind="step").result)
    assert run_jobs()[0].status == "SUCCESSFUL" and Effect.objects.get(kind="step").result != stored


def test_astep_takes_plain_and_async_functions(flow):
    async def awrite():
        await Entry.objects.acreate()
        raise KeyError

    @flow
    async def in_async(n):
        with pytest.raises(KeyError):
            await astep("lost", awrite)
        return await astep("kept", write)

    in_async.enqueue()
    assert run_jobs()[0].return_value == Entry.objects.get().pk


def test_outside_a_job_it_is_a_transaction(db):
    with pytest.raises(TypeError), transaction.atomic():
        step("reserve", lambda: Entry.objects.create())
    assert step("reserve", write) == Entry.objects.get().pk


def test_assert_replay_safe_tells_a_step_from_a_plain_write(flow):
    @flow
    def parent(n):
        step("reserve", write)
        if n:
            write()
        sleep("nap", 60)

    assert_replay_safe(parent, 0)
    with pytest.raises(AssertionError, match=r"lost as it begins to wait for 'nap'(.|\n)*rows of"):
        assert_replay_safe(parent, 1)
