"""Jobs that are claimed ahead are sent in bundles, and each still ends on its own."""

from itertools import chain

import pytest

from django_deadletter import enqueue_many
from django_deadletter.core.records import Ending
from django_deadletter.models import Attempt, Job
from django_deadletter.worker.channels import AssignmentChannel
from django_deadletter.worker.in_flight import InFlight
from tests.support import inline
from tests.support.workers import job_of
from tests.testapp import tasks, worker_tasks


@pytest.fixture
def channel(db):
    opened = AssignmentChannel()
    with opened.sender, opened.receiver:
        yield opened


def dispatched(channel, claims):
    """Dispatch to one slot at time 0, and return the jobs in flight and the bundles that arrive."""
    in_flight, bundles = InFlight(channel), []
    in_flight.dispatch(claims, slots=1, now=0.0, not_after=30.0)
    while arrived := in_flight.send() or list(iter(channel.take, [])):
        bundles += arrived
    return in_flight, bundles


def test_bundles_too_large_for_a_datagram_or_the_channel_arrive_whole_and_by_priority(channel):
    usual = enqueue_many(tasks.echo, [{"value": "x" * 8000}] * 300)
    urgent = enqueue_many(tasks.echo.using(priority=1), [{}] * 40)

    _, bundles = dispatched(channel, inline.claim(340))

    assert [str(sent.claim.id) for sent in chain(*bundles)] == urgent + usual
    assert len(bundles[0]) == 1 < len(bundles[1])


def test_behind_a_slow_job_the_rest_of_its_bundle_is_handed_back(channel):
    enqueue_many(tasks.echo, [{}] * 41)
    in_flight, ([for_the_free_slot], [slow, *behind], *later) = dispatched(
        channel, inline.claim(41)
    )

    in_flight.take_back_unstarted({slow.number}, now=0.5)

    ended = in_flight.take_ended()
    assert [each.claim for each in ended] == [sent.claim for sent in chain(behind, *later)]
    assert {each.outcome.ending for each in ended} == {Ending.HAND_BACK}
    assert in_flight.claims() == {(t.claim.id, t.claim.token) for t in (for_the_free_slot, slow)}


def test_a_crash_or_a_retirement_inside_a_bundle_costs_the_other_jobs_nothing(workers):
    ids = enqueue_many(worker_tasks.quick, [{}] * 250)
    poison = worker_tasks.crashes.enqueue("exit")
    ids += enqueue_many(worker_tasks.quick, [{}] * 250)

    workers.burst("--processes", 1, policy={"max_attempts": 1}, deadletter={"CHILD_MAX_JOBS": 170})

    assert sorted(mark["job"] for mark in workers.marks("quick")) == sorted(ids)
    assert Job.objects.filter(state="succeeded", attempts=1).count() == 500
    assert (job_of(poison).state, len(workers.marks("crashes"))) == ("dead", 1)
    assert Attempt.objects.get().job_id == int(poison.id)
