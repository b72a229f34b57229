"""When a debounced job runs, and with which arguments."""

import threading
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.utils import timezone

from django_deadletter import enqueue_many, gather, sleep, task
from django_deadletter.models import DeadLetter, Job
from django_deadletter.store import claims, gate, outcomes
from django_deadletter.testing import run_jobs
from django_deadletter.testing.clock import pass_time
from tests.support import inline
from tests.support.letters import outage, person, preview, replay

RAN, NEXT = [], []


@task(unique_key="{product}", debounce=timedelta(minutes=1), jitter=0, backoff=600)
def reindex(product, version, shop="a"):
    RAN.append(version)
    return NEXT.pop(0)() if NEXT else None


@pytest.fixture(autouse=True)
def _nothing_has_run(db):
    RAN.clear(), NEXT.clear()


@pytest.fixture
def given(settings):
    def set_policy(**options):
        settings.DEADLETTER = {"OVERRIDES": {reindex.module_path: options}}

    return set_policy


def after(seconds):
    run_jobs(advance=seconds)
    return RAN


def states():
    return list(Job.objects.order_by("pk").values_list("state", flat=True))


def calls(*pairs):
    return [{"product": product, "version": version} for product, version in pairs]


def fail(error):
    def raise_it():
        raise error

    return raise_it


def test_it_runs_once_the_requests_have_been_quiet_with_the_newest_arguments():
    first = reindex.enqueue(1, "old")
    reindex.enqueue(2, "another product")
    assert after(50) == []

    assert async_to_sync(reindex.aenqueue)(1, "new").id == first.id

    assert after(50) == ["another product"]
    assert after(11) == ["another product", "new"]


def test_requests_that_never_stop_put_it_off_for_ten_periods_at_most():
    for version in range(13):
        reindex.enqueue(1, version)
        assert after(45) == []
    reindex.enqueue(1, 13)

    assert after(16) == [13]


def test_a_plain_run_jobs_skips_the_quiet_period():
    enqueue_many(reindex, calls((1, "a"), (2, "b"), (1, "c")))

    run_jobs()

    assert RAN == ["c", "b"]


def test_a_job_that_is_due_but_unclaimed_is_put_off_again():
    reindex.enqueue(1, "old")
    pass_time(61), claims.promote()
    assert states() == ["queued"]

    reindex.enqueue(1, "new")

    assert after(59) == []
    assert after(2) == ["new"]


def test_a_request_that_is_rolled_back_changes_nothing():
    reindex.enqueue(1, "kept")
    after(50)
    with transaction.atomic():
        reindex.enqueue(1, "rolled back")
        transaction.set_rollback(True)

    assert after(11) == ["kept"]


def test_it_waits_for_the_earliest_run_after_even_beyond_ten_periods():
    def in_hours(hours):
        return reindex.using(run_after=timezone.now() + timedelta(hours=hours))

    in_hours(1).enqueue(1, "old"), in_hours(2).enqueue(1, "new")
    in_hours(1).enqueue(2, "later"), reindex.enqueue(2, "soon")
    in_hours(-1).enqueue(3, "past")

    assert after(59) == []
    assert after(3500) == ["soon", "past"]
    assert after(60) == ["soon", "past", "new"]


def test_a_call_that_gets_no_key_is_not_delayed(given):
    given(unique_key=lambda product, **others: product or None)

    enqueue_many(reindex, calls((0, "no key"), (1, "key")))

    assert after(0) == ["no key"]


def test_requests_during_a_run_lead_to_one_more_run_after_it():
    reindex.enqueue(1, "first")
    pass_time(61), claims.promote()
    (running,) = inline.claim()

    reindex.enqueue(1, "second")
    assert (after(61), states()) == ([], ["running", "blocked"])
    reindex.enqueue(1, "third")
    inline.run(running)

    assert after(59) == ["first"]
    assert (after(2), states()) == (["first", "third"], ["succeeded"] * 2)


@pytest.mark.parametrize("pause", [fail(ConnectionError()), lambda: sleep("a while", 600)])
def test_the_next_run_does_not_pass_one_that_waits_or_is_retried(pause):
    NEXT.append(pause)
    reindex.enqueue(1, "old")
    after(61)
    reindex.enqueue(1, "new")

    assert after(500) == ["old"]
    assert after(200) == ["old", "old", "new"]


def test_a_death_does_not_stop_the_key_and_its_replay_waits_for_a_run():
    NEXT.append(fail(outage()))
    reindex.enqueue(1, "dies")
    after(61)
    reindex.enqueue(1, "new")
    pass_time(61), claims.promote()
    (running,) = inline.claim()

    assert [verdict.cause for verdict in preview().verdicts] == ["overtaken"]
    replay(person(), DeadLetter.objects.get(), force=True)

    assert (after(600), states()) == (["dies"], ["blocked", "running"])
    inline.run(running)
    assert after(0) == ["dies", "new", "dies"]


def test_jobs_whose_other_keys_differ_still_do_not_overlap(given):
    given(concurrency_key="{shop}")
    reindex.enqueue(1, "old", "a"), reindex.enqueue(1, "new", "b")
    pass_time(61), claims.promote()

    assert (len(inline.claim(2)), states()) == (1, ["running", "blocked"])


def test_a_gather_waits_for_the_job_that_absorbs_its_requests(flow):
    @flow
    def parent(n):
        return gather("all", lambda: [reindex.enqueue(1, each) for each in "ab"]).succeeded

    result = parent.enqueue()
    after(50)
    reindex.enqueue(1, "newest")

    assert (after(59), states()) == ([], ["waiting", "scheduled"])
    assert after(2) == ["newest"]
    assert parent.get_result(result.id).return_value == 1


def test_it_needs_a_unique_key_and_an_ordering_key_that_follows_from_that(given):
    given(unique_key=None)
    with pytest.raises(ImproperlyConfigured, match="reindex: debounce needs a unique_key"):
        reindex.enqueue(1, "a")
    given(ordering_key="{shop}")
    with pytest.raises(ImproperlyConfigured, match="put each argument of the ordering_key"):
        reindex.enqueue(1, "a")

    given(ordering_key="{shop}", unique_key="{shop}:{product}")
    reindex.enqueue(1, "a"), reindex.enqueue(1, "b")

    assert after(61) == ["b"]


@pytest.mark.postgres
def test_racing_callers_and_workers_never_overlap_and_the_last_request_runs(
    transactional_db, given
):
    given(debounce=0.002)
    callers_done, running, overlaps, stored_in = threading.Event(), [], [], set()

    def call(caller):
        for number in range(30):
            with transaction.atomic():
                stored_in.add(int(reindex.enqueue(1, [caller, number]).id))
        connection.close()

    def work():
        while not callers_done.is_set() or Job.objects.filter(finished_at=None).exists():
            claims.promote(), gate.check_due()
            for claim in inline.claim():
                running.append(claim.id)
                outcome = inline.execute(claim)
                overlaps.extend(running[1:])
                running.remove(claim.id)
                outcomes.record([outcome])
        connection.close()

    callers = [threading.Thread(target=call, args=[n], daemon=True) for n in range(3)]
    workers = [threading.Thread(target=work, daemon=True) for _ in range(2)]
    [thread.start() for thread in callers + workers], [thread.join(30) for thread in callers]
    callers_done.set(), [thread.join(30) for thread in workers]

    assert (overlaps, states()) == ([], ["succeeded"] * len(stored_in))
    assert (len(RAN), RAN[-1][1]) == (len(stored_in), 29)


def test_the_decorator_refuses_it_without_a_unique_key():
    with pytest.raises(TypeError, match="debounce needs a unique_key"):
        task(debounce=5)(states)
