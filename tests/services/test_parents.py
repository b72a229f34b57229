"""What people's decisions do to jobs that wait, and to the members that they wait for."""

import pytest

from django_deadletter import console, enqueue_many, errors, gather, sleep, wait_for
from django_deadletter.models import AuditEvent, DeadLetter, Job
from django_deadletter.services import casework, dismissing, erasure, job_controls
from django_deadletter.services.bulk import decisions
from django_deadletter.services.replay import driver, starting
from django_deadletter.testing import run_jobs
from tests.support import flows, inline, letters
from tests.support.flows import DAY, member
from tests.support.forms import form_on, told
from tests.support.letters import states, url
from tests.support.outages import numbered


@pytest.fixture
def tree(flow):
    """A parent whose one member gathers two more, which are queued."""

    @flow
    def parent(n):
        gather(
            "all", lambda: flows.parent.enqueue(1) if n == 0 else enqueue_many(member, numbered(2))
        )

    result = parent.enqueue()
    run_jobs(only=parent)
    return result.id


@pytest.mark.parametrize("ticked", [False, True])
def test_cancelling_a_parent_offers_to_cancel_all_below_it(tree, lead, client, ticked):
    page = client.get(address := url("job_cancel", tree))
    assert "Also cancel the 3 gathered members" in page.text
    answer = form_on(page, address).send(client, **{"members": "1"} if ticked else {})
    rest = ["cancelled"] * 3 if ticked else ["waiting", "queued", "queued"]
    assert (states(Job), "3 members" in told(answer)) == (["cancelled", *rest], ticked)
    assert AuditEvent.objects.get().subjects.count() == (4 if ticked else 1)


@pytest.mark.parametrize("command", [["cancel"], ["jobs", "cancel"]])
def test_the_commands_offer_it_too(tree, deadletter, command):
    assert "not ended: 3. They run on" in deadletter(*command, tree)[1]
    code, _ = deadletter(*command, tree, "--members", "--yes", "--as", "operator", "--reason", "x")
    assert (code, states(Job)) == (0, ["cancelled"] * 4)


def test_a_member_that_another_parent_needs_goes_on_with_its_own_members(flow, policy, lead):
    policy(unique_key=lambda n=0, order=None: "shared" if order else None)

    @flow
    def keyed(n):
        gather("inner", member.enqueue)

    @flow
    def parent(n):
        gather("all", lambda: [keyed.enqueue(7), member.enqueue()])

    first, second = (int(parent.enqueue().id) for _ in "12")
    run_jobs(only=parent), run_jobs(only=keyed)
    counts = [len(job_controls.members_to_cancel(ids, lead)) for ids in ([first], [first, second])]
    assert counts == [1, 4]
    job_controls.cancel(Job.objects.get(pk=first), user=lead, reason="x", with_members=True)
    assert len(job_controls.members_to_cancel([second], lead)) == 3
    run_jobs()
    assert (states(Job).count("cancelled"), states(Job).count("succeeded")) == (2, 4)


def test_run_now_ends_a_sleep_but_no_other_wait(flow, lead):
    @flow
    def parent(n):
        sleep("nap", DAY)
        wait_for("paid", timeout=DAY)

    parent.enqueue()
    inline.run_once()
    job_controls.run_now(Job.objects.get(), user=lead, reason="x")
    inline.run_once()
    assert flows.journal() == [("sleep", "nap", "done"), ("event", "paid", "waiting")]
    with pytest.raises(ValueError, match="waits for an event or for other jobs"):
        job_controls.run_now(Job.objects.get(), user=lead, reason="x")


def each_alone(how):
    return lambda chosen, **who: [how({pk: chosen[pk]}, **who) for pk in chosen]


def in_batches(how):
    return lambda chosen, **who: how(chosen, **who, wait=False)


def replay(chosen, **who):
    starting.replay(chosen, **who, force=True, now=True)


def replay_in_batches(chosen, **who):
    terms = starting.Terms.of(starting.review(chosen), chosen)
    starting.replay_in_batches(chosen, terms, **who, force=True, now=True)


def erase(chosen, **who):
    for letter in DeadLetter.objects.all():
        erasure.erase(letter.job_id, **who)


PATHS = {
    "dismiss": (dismissing.dismiss, 2),
    "dismiss each": (each_alone(dismissing.dismiss), 2),
    "dismiss in batches": (in_batches(dismissing.dismiss), 2),
    "resolve": (dismissing.resolve, 2),
    "resolve in batches": (in_batches(dismissing.resolve), 2),
    "erase": (erase, 2),
    "replay": (replay, 0),
    "replay each": (each_alone(replay), 0),
    "replay in batches": (replay_in_batches, 0),
}


@pytest.fixture
def held(flow, monkeypatch):
    """A parent with two dead members. Returns the `failed` of each time that it went on."""
    monkeypatch.setattr(decisions, "BATCH", 1)
    went_on = []

    @flow
    def member(n):
        raise errors.InvalidInput

    @flow
    def parent(n):
        went_on.append(gather("all", lambda: enqueue_many(member, numbered(2))).failed)

    parent.enqueue()
    run_jobs()
    del flows.BODIES["member"]
    return went_on


def work():
    """Do what workers do, without the maintenance that would find a missed parent."""
    for _ in range(6):
        driver.drive()
        inline.run_once()


@pytest.mark.parametrize("path", PATHS)
def test_the_parent_goes_on_once_however_its_dead_members_are_dealt_with(held, lead, path):
    how, failed = PATHS[path]
    how(letters.preview().selection, user=lead, reason="x")
    work()
    assert held == [failed]
    closed = casework.preview_reopening(DeadLetter.objects.all()).selection
    casework.reopen(closed, user=lead, reason="x")
    replay(letters.preview().selection, user=lead, reason="x")
    work()
    assert held == [failed]


@pytest.mark.parametrize("wait", [True, False])
def test_a_member_that_is_reopened_in_time_holds_its_parent_again(held, lead, wait):
    who, everything = {"user": lead, "reason": "x"}, DeadLetter.objects.all()
    console.dismiss(everything, **who)
    casework.reopen(casework.preview_reopening(everything).selection, **who, wait=wait)
    work()
    assert (held, states(Job)[0]) == ([], "waiting")
    console.resolve(everything, **who)
    work()
    assert held == [2]


def test_a_cancelled_replay_leaves_the_parent_held(held, lead):
    made = starting.replay(letters.preview().selection, user=lead, reason="x", force=True).replay
    console.cancel(made.pk, user=lead)
    work()
    assert (held, states(DeadLetter)) == ([], ["open", "open"])
