"""Sleeps and events."""

import asyncio
from contextlib import contextmanager, suppress
from datetime import timedelta

import psycopg
import pytest
from django.db import OperationalError, connection, transaction
from django.utils import timezone

from django_deadletter import (
    asend_event,
    asleep,
    await_for,
    effect,
    errors,
    send_event,
    sleep,
    wait_for,
)
from django_deadletter.maintenance.waker import Waker
from django_deadletter.models import Attempt, DeadLetter, Effect, Event, Job
from django_deadletter.services.replay import starting
from django_deadletter.store import db, events, outcomes
from django_deadletter.testing import assert_replay_safe, run_jobs
from django_deadletter.testing.clock import pass_time
from tests.support import flows, inline, letters
from tests.support.cancelling import cancel
from tests.support.clock import work_for
from tests.support.flows import DAY, journal, state_of


@pytest.fixture
def paid(flow):
    @flow
    def parent(n):
        return wait_for("paid", timeout=3 * DAY)

    return parent


def replay_all():
    selection = letters.preview().selection
    starting.replay(
        selection, user=letters.person(f"op{Attempt.objects.count()}"), reason="x", force=True
    )


@pytest.mark.parametrize(
    "until", [DAY, timedelta(days=1), lambda: timezone.now() + timedelta(days=1)]
)
def test_a_sleep_frees_the_slot_until_a_deadline_that_is_fixed_when_it_is_first_met(flow, until):
    @flow
    def parent(n):
        sleep("nap", until() if callable(until) else until)

    result = parent.enqueue()
    (waiting,) = run_jobs(advance=DAY - 60)
    assert (state_of(result), waiting.status, waiting.attempts) == ("waiting", "READY", 0)
    assert waiting.started_at
    (done,) = run_jobs(advance=60)
    assert (done.status, done.attempts, journal()) == ("SUCCESSFUL", 1, [("sleep", "nap", "done")])


@pytest.mark.parametrize("until", [0, timedelta(hours=-1), timezone.now() - timedelta(days=1)])
def test_a_sleep_that_is_over_already_does_not_stop_the_job(flow, until):
    @flow
    def parent(n):
        sleep("nap", until)

    parent.enqueue()
    assert inline.run_once()[0].ending == "succeed"


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_wait_cannot_be_swallowed_and_nothing_begins_after_it(flow, caught):
    @flow
    def parent(n):
        with suppress(caught):
            sleep("nap", 60)
        with suppress(caught):
            effect("ship", str)

    result = parent.enqueue()
    run_jobs(advance=0)
    assert (state_of(result), journal()) == ("waiting", [("sleep", "nap", "waiting")])


@pytest.mark.parametrize("early", [False, True])
def test_failures_before_a_wait_do_not_count_after_it(flow, policy, early):
    policy(max_attempts=3, retry_window=200)
    fails = [True, True, False, True, True, False]

    @flow
    def parent(n):
        if len(fails) > 3 and fails.pop(0):
            raise errors.Transient
        wait_for("paid", timeout=3 * DAY)
        if fails.pop(0):
            raise errors.Transient

    result = parent.enqueue()
    if not early:
        run_jobs(advance=DAY)
    send_event("paid")
    run_jobs(advance=DAY)
    assert (state_of(result), fails) == ("succeeded", [])


def test_a_waiting_job_holds_its_keys_and_no_place_under_a_limit(flow, policy):
    policy(concurrency_limit=1, ordering_key=lambda n=0, order=0: "k" if n else None)

    @flow
    def keyed(n):
        sleep("nap", 60)

    jobs = [keyed.enqueue(1), keyed.enqueue(1), keyed.enqueue(2, 1), keyed.enqueue(3, 1)]
    run_jobs(advance=0)
    assert [*map(state_of, jobs)] == ["waiting", "blocked", "waiting", "blocked"]
    run_jobs(advance=120)
    assert [*map(state_of, jobs)] == ["succeeded", "skipped", "succeeded", "succeeded"]


@pytest.mark.parametrize("when", ["before", "as the wait begins", "while it waits"])
def test_the_first_event_wins_and_wakes_every_job_whenever_it_comes(paid, when):
    jobs, sent = [paid.enqueue(), paid.enqueue()], []

    def send_if(now):
        if now == when:
            sent.extend([send_event("paid", {"by": "card"}), send_event("paid", "again")])
            Waker().run()

    send_if("before")
    ended = [inline.execute(claim) for claim in inline.claim(2)]
    send_if("as the wait begins")
    outcomes.record(ended)
    send_if("while it waits")
    inline.run_once()
    assert (sent, [*map(state_of, jobs)]) == ([True, False], ["succeeded"] * 2)
    assert paid.get_result(jobs[1].id).return_value == {"by": "card"}
    assert Event.objects.get().delivered_at


def test_an_event_is_written_in_the_callers_transaction_and_wakes_at_its_commit(
    paid, django_capture_on_commit_callbacks
):
    result = paid.enqueue()
    inline.run_once()
    with django_capture_on_commit_callbacks(execute=True), suppress(KeyError), transaction.atomic():
        send_event("paid")
        raise KeyError
    assert (state_of(result), Event.objects.count()) == ("waiting", 0)
    with django_capture_on_commit_callbacks(execute=True):
        send_event("paid")
    assert state_of(result) == "queued"


@pytest.mark.postgres
def test_a_repeat_does_not_break_a_transaction_with_an_older_snapshot(transactional_db):
    with transaction.atomic():
        db.query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        assert not Event.objects.exists()
        with psycopg.connect(**connection.get_connection_params()) as other:
            digest = "encode(sha256('paid'), 'hex')"
            other.execute(f"INSERT INTO {db.EVENT} (digest, value) VALUES ({digest}, '1')")
        assert (send_event("paid"), send_event("shipped")) == (False, True)
    assert Event.objects.count() == 2


@pytest.mark.postgres
def test_an_event_is_not_marked_while_a_wait_that_missed_it_has_yet_to_commit(transactional_db):
    send_event("paid")
    with psycopg.connect(**connection.get_connection_params()) as worker:
        worker.execute(f"SELECT pg_advisory_xact_lock_shared({events._LOCK})")
        with pytest.raises(OperationalError, match="lock timeout"):
            Waker().run()
    assert not Event.objects.get().delivered_at


def test_the_customer_pays_on_day_four(paid):
    result = paid.enqueue()
    run_jobs(advance=timedelta(days=4))
    send_event("paid", 1)
    assert (run_jobs(), DeadLetter.objects.get().category) == ([], "wait_expired")

    replay_all()
    run_jobs()
    assert paid.get_result(result.id).return_value == 1


@pytest.mark.parametrize(("day", "state"), [(2, "succeeded"), (4, "dead")])
def test_only_an_event_before_the_deadline_wins_although_no_worker_ran(paid, day, state):
    result = paid.enqueue()
    inline.run_once()
    pass_time(day * DAY)
    send_event("paid")
    pass_time(9 * DAY)
    work_for(0)
    assert state_of(result) == state


def test_plain_run_jobs_skips_sleeps_and_never_expires_a_wait(flow):
    @flow
    def parent(n):
        sleep("a month", 30 * DAY)
        wait_for("paid", timeout=60)

    parent.enqueue(), parent.enqueue()
    run_jobs()
    assert {state for kind, _, state in journal() if kind == "event"} == {"waiting"}


def test_a_replay_waits_again_with_a_new_deadline(paid):
    result = paid.enqueue()
    run_jobs(advance=4 * DAY)
    replay_all()
    run_jobs(advance=2 * DAY)
    assert (state_of(result), DeadLetter.objects.get().state) == ("waiting", "replaying")
    run_jobs(advance=DAY)
    assert (state_of(result), DeadLetter.objects.get().state) == ("dead", "open")


@pytest.mark.parametrize("after", ["a refund", "another error"])
def test_an_expiry_that_the_handler_has_acted_on_stays_so_a_replay_never_ships(flow, after):
    shipped = []

    @flow
    def parent(n):
        try:
            wait_for("paid", timeout=DAY)
        except errors.WaitExpired:
            if after == "another error":
                raise errors.InvalidInput from None
            effect("refund", str)
            raise
        shipped.append(n)

    result = parent.enqueue()
    run_jobs(advance=2 * DAY)
    send_event("paid")
    replay_all()
    run_jobs()
    assert (state_of(result), shipped, Attempt.objects.count()) == ("dead", [], 2)


def test_a_name_lets_a_handler_wait_for_one_event_twice(flow):
    @flow
    def parent(n):
        with suppress(errors.WaitExpired):
            return wait_for("paid", timeout=DAY)
        effect("remind", str)
        return wait_for("paid", timeout=DAY, name="paid after the reminder" if n else None)

    unnamed, named = parent.enqueue(0), parent.enqueue(1)
    run_jobs(advance=1.5 * DAY)
    send_event("paid", 5)
    run_jobs()
    assert (state_of(unnamed), parent.get_result(named.id).return_value) == ("dead", 5)


def test_a_value_is_checked_and_its_secrets_are_encrypted_like_an_arguments(paid, settings):
    settings.DEADLETTER = {"MAX_PAYLOAD_BYTES": 200}
    for name, value in ("paid", object()), ("paid", "x" * 200), (" ", 1), (7, 1):
        with pytest.raises((TypeError, ValueError), match="event's"):
            send_event(name, value)
    send_event(" paid\n", {"card_token": "tok_visa_4242"})
    paid.enqueue()
    assert run_jobs()[0].return_value == {"card_token": "tok_visa_4242"}
    assert "tok_visa" not in Event.objects.get().value + Effect.objects.get().result


@pytest.mark.parametrize("while_it", ["waits", "runs"])
def test_a_cancelled_job_ends_and_its_keys_next_job_takes_the_wait_over(flow, while_it):
    @flow
    def keyed(n):
        wait_for("paid", timeout=DAY)

    first = keyed.enqueue(7)
    ended = [inline.execute(claim) for claim in inline.claim()]
    if while_it == "waits":
        outcomes.record(ended)
    cancel(int(first.id), "a mistake")
    outcomes.record(ended)
    second = keyed.enqueue(7)
    run_jobs()
    send_event("paid")
    run_jobs()
    assert (state_of(first), state_of(second)) == ("cancelled", "succeeded")


def in_a_transaction():
    with transaction.atomic():
        sleep("nap", 1)


@pytest.mark.parametrize(
    ("options", "body", "words"),
    [
        ({"atomic": True}, lambda: sleep("nap", 1), "An atomic job cannot wait"),
        ({}, in_a_transaction, "inside a transaction"),
        ({}, lambda: effect("x", lambda key: sleep("nap", 1)), "inside an effect"),
        ({}, lambda: sleep("nap", "1h"), "needs seconds, a timedelta or a datetime"),
        ({}, lambda: wait_for("paid", timeout=None), "needs seconds"),
        ({}, lambda: sleep(f"nap {timezone.now()}", 60), "it would never end"),
    ],
)
def test_a_wait_that_cannot_work_says_why_even_if_it_is_caught(flow, policy, options, body, words):
    policy(**options)

    @flow
    def parent(n):
        with suppress(Exception):
            body()

    parent.enqueue()
    run_jobs()
    assert words in DeadLetter.objects.get().last_error.message


class SleepsFirst:
    @contextmanager
    def wrap(self, job):
        sleep("nap", 60)
        yield


def test_a_middleware_is_told_that_it_cannot_wait(paid, settings):
    settings.DEADLETTER = {"MIDDLEWARE": [f"{__name__}.SleepsFirst"]}
    paid.enqueue()
    run_jobs()
    assert "only in its handler" in DeadLetter.objects.get().last_error.message
    assert journal() == []


def test_outside_a_job_a_wait_says_how_to_run_one(paid):
    with pytest.raises(RuntimeError, match="immediate"):
        paid.call()


def test_async_handlers_wait_too(flow):
    @flow
    async def in_async(n):
        await asend_event("sent", 3)
        async with asyncio.TaskGroup() as group:
            group.create_task(asleep("nap", 60))
        return await await_for("sent", timeout=60)

    in_async.enqueue()
    assert run_jobs()[0].return_value == 3


def test_only_runs_the_jobs_of_those_tasks(flow):
    @flow
    def parent(n):
        flows.member.enqueue()
        sleep("nap", 60)

    parent.enqueue()
    (result,) = run_jobs(only=parent)
    assert (result.status, Job.objects.filter(state="queued").count()) == ("SUCCESSFUL", 2)


def test_assert_replay_safe_goes_on_past_an_event_and_says_if_it_needed_its_value(flow):
    @flow
    def parent(n):
        payment = wait_for("paid", timeout=DAY)
        flows.member.enqueue() if n == 1 else n and payment["by"]

    assert_replay_safe(parent, 0)
    with pytest.raises(AssertionError, match="jobs: 2, not 1"):
        assert_replay_safe(parent, 1)
    with pytest.raises(AssertionError, match="call send_event"):
        assert_replay_safe(parent, 2)
