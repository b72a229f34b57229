"""A parent that waits for the jobs that it has enqueued."""

import pytest
from django.db import transaction

from django_deadletter import agather, enqueue_many, errors, gather, sleep
from django_deadletter.client import enqueueing
from django_deadletter.models import DeadLetter, Job, Member
from django_deadletter.services import dismissing
from django_deadletter.services.replay import starting
from django_deadletter.store import outcomes, retention, waiting
from django_deadletter.testing import assert_replay_safe, run_jobs
from tests.support import flows, inline, letters
from tests.support.cancelling import cancel
from tests.support.clock import work_for
from tests.support.flows import DAY, member, state_of
from tests.support.outages import numbered


@pytest.fixture
def batch(flow):
    """A parent of `n` members, with these options. Its runs are counted."""

    def make(**options):
        @flow
        def parent(n):
            make.runs += 1
            done = gather("bills", lambda: enqueue_many(member, numbered(n)), **options)
            return [done.succeeded, done.skipped, done.failed]

        return parent

    make.runs = 0
    return make


@pytest.fixture
def broken(flow):
    """The numbers of the members that die."""
    numbers = set()

    @flow
    def member(n):
        if n in numbers:
            raise errors.InvalidInput

    return numbers


def counts(result):
    result.refresh()
    return result.return_value


def decide(how, **more):
    how(letters.preview().selection, user=letters.person(), reason="x", **more)


@pytest.mark.parametrize("order", [list, reversed])
def test_the_parent_goes_on_once_when_the_last_member_has_ended(batch, order):
    result = batch().enqueue(4)
    inline.run_once()
    for claim in order(inline.claim(4)):
        assert state_of(result) == "waiting"
        inline.run(claim)
    inline.run_once()
    assert (counts(result), batch.runs, Job.objects.count()) == ([4, 0, 0], 2, 5)


def test_with_no_members_it_goes_on_at_once(batch):
    result = batch().enqueue(0)
    inline.run_once()
    assert (counts(result), batch.runs) == ([0, 0, 0], 1)


def test_members_that_end_before_the_parents_wait_is_recorded_are_noticed(batch):
    result = batch().enqueue(2)
    ended = inline.execute(inline.claim()[0])
    inline.run_once()
    outcomes.record([ended])
    assert state_of(result) == "queued"


def test_maintenance_notices_an_end_that_two_transactions_have_missed(batch, monkeypatch):
    monkeypatch.setattr(waiting, "note_ends", lambda job_ids: None)
    result = batch().enqueue(2)
    work_for(2)
    assert counts(result) == [2, 0, 0]


@pytest.mark.parametrize(("heal", "expected"), [("replay", [3, 0, 0]), ("dismiss", [2, 0, 1])])
def test_a_dead_member_holds_the_parent_until_it_is_replayed_or_closed(
    batch, broken, heal, expected
):
    broken.add(1)
    result = batch().enqueue(3)
    run_jobs(advance=30 * DAY)
    assert state_of(result) == "waiting"

    broken.clear()
    decide(starting.replay, force=True) if heal == "replay" else decide(dismissing.dismiss)
    inline.run_once(), inline.run_once()

    assert (counts(result), batch.runs) == (expected, 2)


def test_accept_dead_goes_on_and_the_counts_then_stay(flow, broken):
    broken.add(1)

    @flow
    def parent(n):
        done = gather("bills", lambda: enqueue_many(member, numbered(3)), accept_dead=True)
        sleep("nap", DAY)
        return [done.failed, [result.status for result in done.results()]]

    result = parent.enqueue()
    run_jobs(advance=0)
    broken.clear()
    decide(starting.replay, force=True)
    run_jobs()
    assert counts(result) == [1, ["SUCCESSFUL"] * 3]


def test_duplicates_are_skipped_cancelled_members_fail_and_results_keep_their_order(flow, policy):
    policy(unique_key=lambda n=0, order=None: "u" if n == 9 else None)
    earlier = member.using(priority=-9).enqueue(9)

    @flow
    def keyed(n):
        flows.member.enqueue(5)

    @flow
    def parent(n):
        def fan_out():
            keyed.enqueue(1), keyed.enqueue(1), member.enqueue(9), member.enqueue(9)
            cancel(int(member.enqueue(2).id), "no")
            with transaction.atomic():
                member.enqueue(3)
                transaction.set_rollback(True)
            transaction.on_commit(lambda: member.enqueue(4))

        done = gather("all", fan_out)
        return [done.succeeded, done.skipped, done.failed, [each.id for each in done.results()]]

    result = parent.enqueue()
    run_jobs()
    *numbers, ids = counts(result)
    assert (numbers, len(ids), ids[2]) == ([2, 1, 1], 4, earlier.id)


def test_members_may_gather_others_and_a_replay_deep_down_heals_all(flow, broken):
    broken.add(0)

    @flow
    def parent(n):
        task, count = (parent, n - 1) if n else (member, 0)
        return gather("level", lambda: task.enqueue(count)).succeeded

    result = parent.enqueue(2)
    run_jobs()
    assert Job.objects.filter(state="waiting").count() == 3
    broken.clear()
    decide(starting.replay, force=True)
    run_jobs()
    assert (counts(result), Job.objects.exclude(state="succeeded").count()) == (1, 0)


def test_a_time_out_leaves_the_members_running_and_a_replay_goes_on(batch, flow):
    @flow
    def member(n):
        sleep("slow", 2 * DAY)

    result = batch(timeout=DAY).enqueue(2)
    run_jobs(advance=3 * DAY)
    assert DeadLetter.objects.get().category == "wait_expired"
    decide(starting.replay, force=True)
    run_jobs()
    assert (counts(result), Job.objects.count()) == ([2, 0, 0], 3)


def test_a_member_that_needs_an_ancestors_key_is_refused(flow):
    @flow
    def keyed(n):
        gather("children", parent.enqueue)

    @flow
    def parent(n):
        gather("grandchildren", lambda: [keyed.enqueue(8), keyed.enqueue(7)])

    keyed.enqueue(7)
    run_jobs()
    assert "an ancestor holds" in DeadLetter.objects.get().last_error.message
    assert Job.objects.count() == 2


def test_many_members_are_enqueued_in_parts_and_all_or_none(flow, monkeypatch):
    monkeypatch.setattr(enqueueing, "_PART", 2)

    @flow
    def parent(n):
        def fan_out():
            with pytest.raises(TypeError, match="item 3"):
                enqueue_many(member, [*numbered(3), {"m": 1}])
            assert len(enqueue_many(member, iter(numbered(5)))) == 5

        return [result.return_value for result in gather("all", fan_out).results()]

    result = parent.enqueue()
    run_jobs()
    assert counts(result) == [0, 1, 2, 3, 4]


def test_a_keys_next_job_takes_the_gather_over(flow):
    @flow
    def keyed(n):
        return gather("all", lambda: enqueue_many(member, numbered(2))).succeeded

    first = keyed.enqueue(7)
    run_jobs(only=keyed)
    cancel(int(first.id), "a mistake")
    second = keyed.using(priority=5).enqueue(7)
    run_jobs()
    assert (counts(second), Job.objects.count()) == (2, 4)


def test_members_are_kept_while_the_parent_can_still_run(batch, broken, settings):
    def prune():
        Job.objects.exclude(finished_at=None).update(finished_at="2020-01-01T00:00Z")
        return sum(retention.prune_batch(rule) for rule in retention.due())

    broken.add(0)
    batch().enqueue(3)
    run_jobs()
    assert prune() == 0
    decide(dismissing.dismiss)
    run_jobs()
    assert (prune(), Member.objects.count()) == (3, 1)


def test_an_atomic_member_wakes_its_async_parent(flow, settings):
    settings.DEADLETTER = {"OVERRIDES": {member.module_path: {"atomic": True}}}

    @flow
    async def in_async(n):
        return (await agather("all", lambda: member.aenqueue(1))).succeeded

    result = in_async.enqueue()
    run_jobs()
    assert counts(result) == 1


def test_assert_replay_safe_runs_the_members(batch, broken):
    assert_replay_safe(batch(), 3)
    broken.add(1)
    with pytest.raises(AssertionError, match=r"Its member .* is dead"):
        assert_replay_safe(batch(), 3)
