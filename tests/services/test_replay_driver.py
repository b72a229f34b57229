import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import F

from django_deadletter import errors
from django_deadletter.models import DeadLetter, Job, Replay, ReplayItem
from django_deadletter.services.replay import driver
from django_deadletter.store import db
from tests.support import inline
from tests.support.letters import dead, many_dead, outage, person, preview, replay, states
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


@pytest.fixture
def operator(db):
    return person()


@pytest.fixture
def advance(monkeypatch):
    """Stop the clock that paces replays, and move it by hand."""
    now = [1_800_000_000.0]
    monkeypatch.setattr(db, "now", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_with_nothing_to_do_a_pass_is_two_queries(operator, django_assert_num_queries):
    dead()
    replay(operator)
    with django_assert_num_queries(2):
        assert driver.drive() == 0


def test_a_bulk_replay_waits_for_its_delay(operator):
    many_dead(2)
    made = replay(operator, now=False).replay
    assert round((made.start_at - made.created_at).total_seconds()) == 60
    assert (driver.drive(), driver.has_work(()), states(Job)) == (0, False, ["dead", "dead"])

    Replay.objects.update(start_at=F("start_at") - timedelta(seconds=61))
    assert (driver.drive(), states(Job)) == (2, ["queued", "queued"])


def test_jobs_that_fail_again_at_once_are_replayed_once_and_the_replay_ends(operator, script):
    many_dead(3)
    replay(operator)
    script[:] = [outage(), errors.NotFound(), "ok"]
    while driver.has_work(()):
        driver.drive()
        inline.drain()
    assert states(ReplayItem) == ["failed_same", "failed_new", "succeeded"]
    assert states(DeadLetter) == ["open", "open", "resolved"]
    assert [job.attempts for job in Job.objects.all()] == [2, 2, 2]
    assert Replay.objects.get().finished_at


def test_a_replay_is_not_finished_while_one_of_its_jobs_waits_for_a_retry(operator, script):
    dead()
    replay(operator)
    script.append(errors.Transient())
    inline.run_once()
    assert (driver.drive(), driver.has_work(())) == (0, False)
    assert Replay.objects.get().finished_at is None


def test_there_is_work_only_for_the_queues_of_the_waiting_jobs(operator):
    for _ in range(2):
        dead(task=tasks.scripted.using(queue_name="mail"))
    replay(operator)
    assert [driver.has_work(queues) for queues in (["mail"], ["default"], [])] == [
        True,
        False,
        True,
    ]


def test_the_rate_holds_across_replays_and_each_task_has_its_own(operator, policy, advance):
    policy(replay_rate=4)
    many_dead(20)
    replay(operator, *DeadLetter.objects.order_by("pk")[:10])
    dead(1, task=tasks.keyed)
    replay(operator)

    released = []
    for seconds in (0, 0, 0.5, 0.1, 0.15, 3600):
        advance(seconds)
        released.append(driver.drive())
    assert released == [4 + 1, 0, 2, 0, 1, 4]


@pytest.mark.parametrize("rate", [0.1, 1 / 3, 0.7])
def test_a_rate_below_one_a_second_releases_one_at_a_time(operator, policy, advance, rate):
    policy(replay_rate=rate)
    many_dead(3)
    replay(operator)
    released = []
    for seconds in (0, 0.9 / rate, 0.1 / rate, 3600):
        advance(seconds)
        released.append(driver.drive())
    assert released == [1, 0, 1, 1]


def test_a_pass_is_bounded_whatever_the_rate(operator, policy, monkeypatch):
    policy(replay_rate=float("inf"))
    monkeypatch.setattr(driver, "BATCH", 2)
    many_dead(3)
    replay(operator)
    assert driver.drive() == 2


def test_a_block_that_arises_during_the_wait_reopens_the_dead_letter(operator):
    dead(1, task=tasks.keyed)
    dead(2, task=tasks.keyed)
    replay(operator)
    newer = int(tasks.keyed.enqueue(1).id)
    driver.drive()
    assert (states(DeadLetter), states(Job)) == (
        ["open", "replaying"],
        ["dead", "queued", "queued"],
    )
    item = ReplayItem.objects.get(state="blocked")
    assert (item.cause, item.other_job) == ("key_in_use", newer)


def test_two_replays_of_one_key_run_it_once(operator, script):
    twins = [dead(1, task=tasks.keyed) for _ in range(2)]
    for twin, other in zip(twins, [dead(), dead()], strict=True):
        replay(operator, twin, other)
    driver.drive()
    script[:] = ["ok"] * 3
    inline.drain()
    assert states(DeadLetter) == ["resolved", "open", "resolved", "resolved"]
    assert preview(twins[1]).verdicts[0].cause == "key_succeeded"


def test_workers_that_drive_at_once_share_one_rate(transactional_db, settings, advance):
    settings.DEADLETTER = {"POLICY": {"replay_rate": 10}, "REPLAY_CANARY": 30}
    many_dead(30)
    replay(person())
    barrier = threading.Barrier(4)

    def drive(_):
        try:
            barrier.wait()
            return sum(driver.drive() for _ in range(3))
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            assert sum(pool.map(drive, range(4))) == 10
            advance(1)
    assert [job.replays for job in Job.objects.all()] == [1] * 30
