import pytest

from django_deadletter import console, errors
from django_deadletter.models import DeadLetter, Job, Replay, ReplayItem
from django_deadletter.services import job_controls
from django_deadletter.services.replay import canary, driver
from django_deadletter.testing import run_jobs
from tests.support import inline
from tests.support.letters import dead, many_dead, outage, person, replay, states
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("script")


@pytest.fixture
def operator(db, policy):
    policy(replay_rate=float("inf"))
    return person()


def work(*steps):
    """Like a burst, it leaves later retries alone. Returns how many jobs were released."""
    tasks.script[:] = steps
    inline.run_once()
    while driver.has_work(()):
        driver.drive()
        inline.run_once()
    return Job.objects.filter(replays__gt=0).count()


def test_nothing_follows_the_canary_until_all_of_it_has_been_tried(operator, script):
    many_dead(25)
    replay(operator)
    assert [driver.drive(), driver.drive()] == [10, 0]
    script[:] = ["ok"] * 10
    *most, last = inline.claim(10)
    for claim in most:
        inline.run(claim)
    assert (driver.has_work(()), driver.drive()) == (False, 0)
    inline.run(last)
    assert (driver.has_work(()), driver.drive()) == (True, 10)


@pytest.mark.parametrize("error", [errors.Transient(), errors.Throttled(), errors.NotFound()])
def test_a_canary_whose_first_attempts_fail_halts_the_replay_retried_or_not(operator, error):
    many_dead(25)
    replay(operator)
    assert work(*[error] * 10) == 10
    made = Replay.objects.get()
    assert (made.state, made.halt_failed, made.halt_tried) == ("halted", 10, 10)
    assert made.state_changed_at > made.created_at
    assert states(ReplayItem).count("waiting") == 15


def test_a_success_on_a_retry_does_not_redeem_a_canary(operator, script):
    many_dead(12)
    replay(operator)
    driver.drive()
    script[:] = [errors.Transient()] * 10 + ["ok"] * 10
    inline.drain()
    assert (work(), states(Replay)) == (10, ["halted"])


def test_a_few_failures_do_not_stop_the_rest(operator):
    many_dead(25)
    replay(operator)
    assert (work(outage(), outage(), *["ok"] * 23), states(Replay)) == (25, ["finished"])


def test_a_provider_that_lasts_only_for_the_canary_costs_ten_more(operator):
    many_dead(40)
    replay(operator)
    assert (work(*["ok"] * 10, *[outage()] * 30), states(Replay)) == (20, ["halted"])


def test_a_good_start_does_not_hide_a_later_outage(operator, monkeypatch):
    monkeypatch.setattr(canary, "SAMPLE", 10)
    monkeypatch.setattr(canary, "MOST_UNTRIED", 10)
    many_dead(70)
    replay(operator)
    assert (work(*["ok"] * 50, *[outage()] * 20), states(Replay)) == (60, ["halted"])


def test_a_healthy_task_does_not_hide_a_failing_one(operator):
    for order in range(45):
        dead(order, task=tasks.keyed)
    many_dead(30)
    replay(operator)
    work(*["ok"] * 45, *[outage()] * 30)
    assert Job.objects.filter(task__endswith="scripted", replays=1).count() == 10
    assert states(Replay) == ["halted"]


def test_resuming_sends_a_new_canary_which_can_halt_it_again(operator):
    many_dead(35)
    made = replay(operator).replay
    work(*[outage()] * 10)
    console.resume(made.pk, user=operator, reason="try again")
    assert (work(*[outage()] * 10), states(Replay)) == (20, ["halted"])
    console.resume(made.pk, user=operator, reason="now it is back")
    assert (work(*["ok"] * 15), states(Replay)) == (35, ["finished"])


def test_the_size_of_the_canary_and_the_share_are_settings(operator, settings):
    settings.DEADLETTER = {"REPLAY_CANARY": 2, "REPLAY_HALT_SHARE": 1}
    many_dead(3)
    replay(operator)
    assert driver.drive() == 2
    assert work(outage(), "ok", "ok") == 3


@pytest.mark.parametrize(
    ("step", "ran", "state"), [("ok", 25, "finished"), (outage(), 10, "halted")]
)
def test_run_jobs_finishes_a_healthy_replay_and_leaves_a_halted_one(
    operator, script, step, ran, state
):
    many_dead(25)
    replay(operator, now=False)
    script[:] = [step] * 25
    assert (len(run_jobs()), states(Replay)) == (ran, [state])
    assert states(DeadLetter).count("replaying") == 25 - ran


def test_jobs_that_a_person_cancels_count_as_cancelled_and_not_against_the_canary(operator):
    many_dead(25)
    made = replay(operator).replay
    assert driver.drive() == 10
    for job in Job.objects.filter(state="queued"):
        job_controls.cancel(job, user=operator, reason="not this one")
    assert driver.drive() == 10
    status = console.status(made.pk, user=operator)
    assert (status["state"], status["cancelled"], status["failed_same"]) == ("running", 10, 0)
    assert states(DeadLetter).count("open") == 10
