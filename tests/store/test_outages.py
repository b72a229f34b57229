"""What an outage does to a task's jobs, in scaled time."""

import time

import pytest

from django_deadletter import enqueue_many, errors
from django_deadletter.maintenance.breaker_closer import BreakerCloser
from django_deadletter.models import DeadLetter, Job
from django_deadletter.store import pauses
from django_deadletter.testing import run_jobs
from django_deadletter.testing.clock import pass_time
from tests.support import inline
from tests.support.clock import work_for
from tests.support.outages import HOUR, bad_gateway, charge, numbered, refused, states, sync

pytestmark = pytest.mark.usefixtures("outside")


@pytest.fixture(autouse=True)
def few_checks(settings, monkeypatch):
    """Keys are checked at their probes alone, which leaves out checks that find nothing."""
    from django_deadletter.store.gate import waking

    monkeypatch.setattr(waking, "timings", lambda: type("Timings", (), {"key_check": HOUR}))


def is_down():
    return pauses.in_force().exists()


def begin_outage(outside, jobs=8, task=sync, error=refused, **more):
    outside.error = error
    enqueue_many(task, numbered(jobs, **more))
    work_for(0)
    assert is_down()


def test_after_a_three_hour_outage_every_job_succeeds_once_with_no_dead_letter(outside):
    begin_outage(outside, 40)
    work_for(3 * HOUR)
    assert (states(), len(outside.calls) - 40) == ({"blocked": 40}, pytest.approx(190, abs=20))

    outside.error = None
    work_for(90)

    assert (states(), set(outside.done.values())) == ({"succeeded": 40}, {1})
    assert set(Job.objects.values_list("attempts", flat=True)) == {2}
    assert not DeadLetter.objects.exists() and not is_down()


def test_five_thousand_jobs_in_a_three_hour_outage_leave_few_doubts(outside):
    begin_outage(outside, 5000, charge, bad_gateway)
    work_for(3 * HOUR)
    doubts = DeadLetter.objects.filter(category="effect_in_doubt").count()
    assert (doubts, states()) == (len(outside.calls), {"dead": doubts, "blocked": 5000 - doubts})
    assert 15 < doubts <= 25


def test_new_jobs_that_doubts_have_held_run_after_the_outage(outside):
    begin_outage(outside, 30, charge, bad_gateway)
    outside.error = None
    work_for(60)
    assert (states(), set(outside.done.values())) == ({"dead": 6, "succeeded": 24}, {1})


def test_a_doubt_that_settles_itself_holds_no_new_job_and_is_no_dead_letter(outside, declare):
    declare(charge={"max_attempts": 2})
    begin_outage(outside, 12, charge, bad_gateway, repeat_within=23 * HOUR)
    work_for(600)
    assert (len(set(outside.calls)), states()) == (12, {"blocked": 12})
    outside.error = None
    work_for(90)
    assert states() == {"succeeded": 12}


def test_an_outage_takes_five_different_jobs(outside):
    outside.error = refused
    enqueue_many(sync, numbered(4))
    work_for(HOUR)
    assert (states(), len(outside.calls), is_down()) == ({"dead": 4}, 20, False)


@pytest.mark.parametrize(
    ("between", "begins"), [(None, False), (errors.Skip, True), (errors.NotFound, True)]
)
@pytest.mark.parametrize("slots", [1, 10])
def test_only_a_success_between_failures_starts_the_count_again(outside, between, begins, slots):
    outside.error, outside.broken = refused, {3: between}
    enqueue_many(sync, numbered(7))
    work_for(0, slots)
    assert is_down() == begins


def test_a_success_counts_although_it_was_claimed_before_the_first_failure(outside):
    outside.error, outside.broken = refused, {3: None}
    enqueue_many(sync, numbered(7))
    for claim in inline.claim(7):
        inline.run(claim)
    assert not is_down()


def test_time_outs_count(outside):
    begin_outage(outside, error=errors.Timeout)


def test_an_atomic_success_ends_an_outage(outside, declare, django_capture_on_commit_callbacks):
    declare(sync={"atomic": True})
    begin_outage(outside)
    outside.error = None
    sync.enqueue(99)
    with django_capture_on_commit_callbacks(execute=True):
        work_for(0)
    assert not is_down()


def test_one_customers_broken_endpoint_holds_up_nobody_and_its_jobs_still_die(outside):
    outside.broken = dict.fromkeys(range(6), refused)
    enqueue_many(sync, numbered(6))
    work_for(30)
    assert is_down()
    for n in range(100, 140):
        sync.enqueue(n)
        work_for(0)
        assert outside.done[n] == 1
        work_for(45)
    assert states() == {"dead": 6, "succeeded": 40}


def test_probes_alternate_so_that_hopeless_jobs_do_not_hide_the_end(outside):
    begin_outage(outside, 12, charge, bad_gateway)
    work_for(100)
    assert outside.calls[6:] == [11, 6, 10, 7]


def test_a_probe_that_is_skipped_is_followed_by_another_at_once(outside):
    begin_outage(outside, 12, charge, bad_gateway)
    outside.error = lambda: errors.Skip(performed=False)
    work_for(6)
    assert (states(), is_down()) == ({"dead": 6, "skipped": 6}, True)


@pytest.mark.parametrize("error", [ValueError, lambda: errors.NotFound(performed=False)])
def test_a_probe_that_fails_in_another_way_does_not_send_the_backlog_after_it(outside, error):
    begin_outage(outside, 60, charge, bad_gateway)
    outside.error = error
    work_for(30)
    assert states()["blocked"] > 35


def test_the_backlog_returns_gradually(outside):
    first_probe, scaled = time.monotonic() + 5, 0
    begin_outage(outside, 100, charge, bad_gateway)
    outside.error = None
    while len(outside.done) < 94:
        work_for(1)
        scaled += 1
        assert len(outside.done) <= 12 * 1.5 ** (time.monotonic() + scaled - first_probe)


def test_after_the_limit_retries_die_as_usual_and_jobs_that_never_ran_stay(outside, declare):
    declare(OUTAGE_LIMIT=300)
    begin_outage(outside, 8, charge)
    work_for(200)
    outside.broken = {100: bad_gateway}
    enqueue_many(charge, numbered(2, 100))
    work_for(0, slots=1)
    assert states() == {"blocked": 9, "dead": 1}

    enqueue_many(charge, numbered(60, 200))
    work_for(25 * 60)

    assert set(Job.objects.filter(pk__lt=Job.objects.first().pk + 8).values_list("state")) == {
        ("dead",)
    }
    assert Job.objects.filter(state="blocked", attempts=0).count() > 30


def test_a_job_with_one_attempt_is_never_retried(outside, declare):
    declare(sync={"max_attempts": 1})
    outside.error = refused
    enqueue_many(sync, numbered(10))
    work_for(HOUR)
    assert (states(), len(outside.calls), is_down()) == ({"dead": 10}, 10, False)


def test_max_same_error_still_ends_a_job(outside, declare):
    declare(sync={"max_same_error": 2})
    begin_outage(outside)
    work_for(60)
    assert states()["dead"] > 0


@pytest.mark.parametrize(("task", "error"), [(sync, refused), (charge, bad_gateway)])
def test_a_job_with_a_window_of_its_own_is_never_run_after_it(outside, declare, task, error):
    declare(POLICY={"retry_window": 300, "ordering_key": "{n}"})
    begin_outage(outside, 20, task, error)
    work_for(240)
    assert states()["blocked"] > 5

    pass_time(61)
    outside.error = None
    work_for(HOUR)

    assert (states(), outside.done) == ({"dead": 20}, {})
    assert Job.objects.filter(reason__contains="retry window ended while it was held").count() > 5


def test_a_long_window_of_its_own_lets_a_job_outlast_its_attempts(outside, declare):
    declare(sync={"retry_window": 2 * HOUR})
    begin_outage(outside)
    work_for(HOUR / 2)
    outside.error = None
    work_for(90)
    assert states() == {"succeeded": 8}


def test_run_jobs_knows_no_outage(outside):
    outside.error = refused
    enqueue_many(sync, numbered(8))
    assert [result.attempts for result in run_jobs()] == [5] * 8
    assert states() == {"dead": 8}


def test_doubts_trip_a_breaker_that_is_set(outside, declare):
    declare(charge={"breaker": 3})
    outside.error = bad_gateway
    enqueue_many(charge, numbered(20))
    work_for(4, slots=1)
    assert states() == {"dead": 3, "blocked": 17}


def test_a_breaker_that_is_set_replaces_the_default_and_has_no_limit(outside, declare):
    declare(sync={"breaker": 8}, OUTAGE_LIMIT=1)
    outside.error = refused
    enqueue_many(sync, numbered(7))
    work_for(0)
    assert not is_down()
    work_for(HOUR / 2)
    assert states() == {"blocked": 7}


def test_an_outage_that_holds_nothing_ends_after_a_quiet_hour(outside):
    begin_outage(outside, 6, charge, bad_gateway)
    for seconds, closed in (HOUR - 60, 0), (120, 1):
        pass_time(seconds)
        assert BreakerCloser().run().done == closed
    assert not is_down()


@pytest.mark.parametrize("error", [refused, errors.Throttled])
def test_the_default_window_has_room_for_the_attempts_and_their_backoff(outside, declare, error):
    declare(sync={"max_attempts": 6, "backoff": [7200]})
    outside.error = error
    sync.enqueue()
    work_for(24 * HOUR)
    assert (states(), len(outside.calls)) == ({"dead": 1}, 6)
