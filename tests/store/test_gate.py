"""Unique, ordered and limited jobs, the breaker, pauses and cancelling, without a worker."""

from datetime import timedelta

import pytest
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_deadletter import effect, enqueue_many, errors, task
from django_deadletter.core.records import Ending, Outcome
from django_deadletter.execution import cancelling
from django_deadletter.models import Attempt, DeadLetter, Job, Key, Tag
from django_deadletter.services import dismissing
from django_deadletter.services.replay import starting
from django_deadletter.store import db, gate, outcomes, pauses
from django_deadletter.testing import run_jobs
from tests.support import inline, letters
from tests.support.cancelling import cancel
from tests.testapp import tasks
from tests.testapp.tasks import flows

pytestmark = pytest.mark.usefixtures("script")


@pytest.fixture
def given(settings):
    def set_policy(**options):
        settings.DEADLETTER = {"OVERRIDES": {flows.module_path: {"jitter": 0, **options}}}

    return set_policy


def states():
    return list(Job.objects.order_by("pk").values_list("state", flat=True))


def end(claim, ending=Ending.SUCCEED):
    outcomes.record([Outcome(claim.id, claim.token, ending)])


def check_keys():
    with db.transaction():
        gate.check_soon()
    return gate.check_due()[0]


def test_a_waiting_job_stands_in_for_others_with_its_unique_key_until_it_is_claimed(given):
    given(unique_key="{key}", tags="n:{n}")
    first = flows.enqueue("a", 1)
    again = flows.enqueue("a", 2)
    ids = enqueue_many(flows, [{"key": key} for key in "babc"])
    assert (again.id, again.args) == (first.id, ["a", 2])
    assert (ids[1], ids[2], len(set(ids)), Tag.objects.count()) == (first.id, ids[0], 3, 3)

    (claim,) = inline.claim()
    end(claim, Ending.HAND_BACK)

    assert flows.enqueue("a").id != first.id


def test_a_job_that_only_waits_at_the_gate_keeps_its_unique_key(given):
    given(unique_key=lambda key, n: key or None, concurrency_limit=1)
    ids = enqueue_many(flows, [{"key": ""}, {"key": "a"}, {"key": ""}])
    inline.claim(3)
    assert (states(), ids) == (["running", "blocked", "blocked"], sorted(ids, key=int))
    assert flows.enqueue("a").id == ids[1]


def test_at_most_the_limit_run_for_each_key_and_a_retry_holds_no_place(given, script):
    given(concurrency_key="{key}", concurrency_limit=2)
    enqueue_many(flows, [{"key": key} for key in "aaaab"])
    first, _, _ = inline.claim(5)
    assert states() == ["running", "running", "blocked", "blocked", "running"]

    script.append(errors.Transient())
    inline.run(first)

    assert states() == ["scheduled", "running", "queued", "blocked", "running"]
    assert Job.objects.get(state="blocked").attempts == 0


def test_a_raised_limit_helps_the_jobs_that_are_already_stored(given, script):
    given(concurrency_key="{key}")
    enqueue_many(flows, [{}] * 5)
    (claim,) = inline.claim(5)
    given(concurrency_key="{key}", concurrency_limit=3)
    script.append("ok")
    inline.run(claim)
    assert len(inline.claim(5)) == 3


@pytest.mark.parametrize(
    "policy", [{"concurrency_limit": 1}, {"ordering_key": "k"}, {"rate_limit": "1/h"}]
)
def test_a_backlog_behind_one_key_is_blocked_in_bulk_and_others_go_on(given, policy):
    given(**policy)
    enqueue_many(flows, [{}] * 500)
    other = tasks.echo.enqueue()
    assert len(inline.claim(2)) == 1
    assert [str(claim.id) for claim in inline.claim(2)] == [other.id]
    assert Job.objects.filter(state="blocked", attempts=0).count() == 499


def test_ordered_jobs_keep_their_order_through_retries_delays_and_priorities(given, script):
    given(ordering_key="{key}")
    flows.using(run_after=timezone.now() + timedelta(hours=1)).enqueue(n=1)
    flows.enqueue(n=2), flows.using(priority=9, queue_name="mail").enqueue(n=3)
    script += [errors.Transient(), "first", errors.Skip(), "third"]
    results = run_jobs()
    assert [(r.kwargs["n"], r.attempts) for r in results] == [(1, 2), (2, 1), (3, 1)]


@pytest.mark.parametrize("decide", [starting.replay, dismissing.dismiss])
def test_a_dead_job_stops_its_ordering_key_until_a_person_acts(given, script, decide):
    given(ordering_key="{key}", max_attempts=1)
    enqueue_many(flows, [{"key": key} for key in "aab"])
    script += [errors.Transient(), "ok", "ok", "ok"]
    run_jobs()
    assert states() == ["dead", "blocked", "succeeded"]

    decide(letters.preview(DeadLetter.objects.get()).selection, user=letters.person(), reason="x")

    gate.check_due()
    ran = [outcome.id for _ in "12" for outcome in inline.run_once()]
    assert (ran, states()[1:]) == (sorted(ran), ["succeeded", "succeeded"])


def test_a_duplicate_in_line_behind_a_dead_job_does_not_block_its_replay(given, script):
    given(ordering_key="k", idempotency_key="k")
    letter = letters.dead(task=flows)
    flows.enqueue()
    inline.run_once()
    assert letters.replay(letters.person(), letter).done
    script.append("ok")
    run_jobs()
    assert states() == ["succeeded", "skipped"]


def test_cancelling_a_duplicate_does_not_take_on_the_effect_of_the_job_ahead(given, script):
    given(idempotency_key="k")
    _, duplicate = flows.enqueue(), flows.enqueue()
    script.append(lambda: effect("charge", lambda key: cancel(int(duplicate.id), "x")))
    inline.run(inline.claim()[0])
    assert states() == ["succeeded", "cancelled"]


def test_a_duplicate_does_not_hold_up_its_ordering_key(given, script):
    given(ordering_key="k", idempotency_key="{n}", concurrency_limit=1)
    enqueue_many(flows, [{"n": n} for n in (1, 1, 1, 2)])
    script += ["ok", "ok"]
    inline.drain()
    assert states() == ["succeeded", "skipped", "skipped", "succeeded"]


@pytest.mark.parametrize("rate", ["2/h", "2 / 60 minutes", (2, timedelta(hours=1))])
def test_a_rate_limit_counts_starts_for_each_key_over_its_period(given, rate):
    given(rate_limit=rate, concurrency_key="{key}")
    enqueue_many(flows, [{"key": key} for key in "aaaaab"])
    for claim in inline.claim(6):
        end(claim)
    assert (states().count("blocked"), check_keys()) == (3, 0)

    for key in Key.objects.all():
        assert 3600 < key.starts[0][0] - db.now() < 3700
        Key.objects.filter(pk=key.pk).update(starts=[[end - 3700, n] for end, n in key.starts])

    assert (check_keys(), len(inline.claim(6))) == (2, 2)


@pytest.mark.parametrize("rate", ["10", "0/s", "5/week", 1.5, (1, 0), True])
def test_a_rate_limit_that_makes_no_sense_is_refused(rate):
    with pytest.raises(TypeError, match="rate_limit: expected"):
        task(rate_limit=rate)(tasks.undecorated)


@pytest.mark.parametrize("error", [errors.Transient, errors.Unauthorized])
def test_a_breaker_counts_no_attempts_probes_with_newest_and_oldest_and_resumes(
    given, script, error
):
    given(breaker=2, max_attempts=1)
    enqueue_many(flows, [{}] * 6)
    script += [error(reason="down")] * 6
    inline.run_once()
    assert (states()[:2], inline.claim(6), check_keys()) == (["dead", "dead"], [], 0)
    assert pauses.in_force().get().note == "down"

    probes = []
    for answer in error(), error(), "back":
        script[:] = [answer]
        Key.objects.update(paused_until=F("paused_until") - 60)
        assert check_keys() == 1
        (probe,) = inline.run_once()
        probes.append(probe.id)
        if answer != "back":
            assert inline.claim(6) == []

    script += ["ok"] * 6
    inline.drain()
    assert probes[0] == probes[2] > probes[1]
    assert set(Job.objects.exclude(state="dead").values_list("state", "attempts")) == {
        ("succeeded", 1)
    }
    assert not pauses.in_force().exists()


def test_only_failures_in_a_row_trip_a_breaker(given, script):
    given(breaker=2, max_attempts=1)
    enqueue_many(flows, [{}] * 5)
    script += [errors.Transient(), "ok", errors.Transient(), errors.NotFound(), errors.Transient()]
    run_jobs()
    assert (pauses.in_force().exists(), Attempt.objects.count()) == (False, 4)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Key.Kind.QUEUE_PAUSE, "mail"), (Key.Kind.TASK_PAUSE, tasks.echo.module_path)],
)
def test_a_pause_holds_its_jobs_and_no_others_until_it_is_lifted(kind, name):
    with db.transaction():
        pauses.pause(kind, [name], None, "maintenance")
    enqueue_many(tasks.echo.using(queue_name="mail"), [{}] * 3)
    tasks.plain.enqueue(1, 2)
    run_jobs()
    assert states() == ["blocked"] * 3 + ["succeeded"]

    with db.transaction():
        assert pauses.resume([pauses.in_force().get().digest])

    assert len(inline.run_once()) == 3


def test_a_pause_ends_by_itself_and_spends_no_window(script):
    script += [errors.Transient(), errors.Transient()]
    tasks.scripted.enqueue()
    inline.run_once()
    with db.transaction():
        pauses.pause(Key.Kind.QUEUE_PAUSE, ["default"], db.now() + 5, "")
    inline.skip_waits(), inline.run_once()
    job = Job.objects.get()
    assert (job.state, job.window_since, pauses.in_force().get().check_at < db.now() + 6) == (
        "blocked",
        None,
        True,
    )

    Key.objects.update(paused_until=F("paused_until") - 6, check_at=F("check_at") - 6)

    assert (gate.check_due()[0], len(inline.run_once())) == (1, 1)


def test_a_waiting_job_can_be_cancelled_and_those_behind_it_go_on(given, script):
    given(ordering_key="k", unique_key="{n}")
    later = flows.using(run_after=timezone.now() + timedelta(hours=1)).enqueue(n=1)
    _, last = flows.enqueue(n=2), flows.enqueue(n=3)
    inline.claim(3)

    assert cancel(int(last.id), "a mistake") == "cancelled"
    assert cancel(int(later.id), "a mistake") == "cancelled"

    assert cancel(int(later.id), "again") is None
    assert states() == ["cancelled", "queued", "cancelled"]
    later.refresh()
    assert (later.status, later.attempts) == ("FAILED", 0)
    assert flows.enqueue(n=1).id != later.id


def test_a_job_cancelled_while_it_ran_is_not_retried(script):
    result = tasks.scripted.enqueue()

    def fails_after_the_request():
        assert cancel(int(result.id), "stop") == "running"
        raise errors.Transient

    script.append(fails_after_the_request)
    inline.run_once(), inline.run_once()
    assert list(Job.objects.values_list("state", "attempts")) == [("cancelled", 1)]


def test_cancelling_hides_neither_an_effect_in_doubt_nor_a_replayed_dead_letter(script):
    def times_out(key):
        raise TimeoutError

    replayed = letters.dead()
    script.append(lambda: effect("charge", times_out, repeat_within=60))
    in_doubt = tasks.scripted.enqueue()
    inline.run_once()
    starting.replay(letters.preview(replayed).selection, user=letters.person(), reason="x")

    assert [cancel(pk, "stop") for pk in (replayed.job_id, int(in_doubt.id))] == ["dead"] * 2
    assert list(DeadLetter.objects.order_by("pk").values_list("state", "reason")) == [
        ("open", "the provider is down"),
        ("open", "effect 'charge' in doubt"),
    ]


def test_only_a_scheduled_job_can_be_run_now():
    result = tasks.echo.using(run_after=timezone.now() + timedelta(days=7)).enqueue()
    assert [cancelling.run_now(int(result.id)) for _ in "12"] == [True, False]
    assert len(inline.run_once()) == 1


@pytest.mark.parametrize("waiting_before", [0, 1])
def test_a_job_that_arrives_just_after_a_dismissal_delays_nobody(given, waiting_before):
    given(ordering_key="k")
    letter = letters.dead(task=flows)
    enqueue_many(flows, [{}] * waiting_before)
    inline.claim()
    dismissing.dismiss(letters.preview(letter).selection, user=letters.person(), reason="obsolete")

    flows.enqueue()
    inline.claim()

    assert gate.check_due()[0] == 1


def test_a_pause_that_has_ended_by_itself_locks_nothing_for_later_claims():
    with db.transaction():
        pauses.pause(Key.Kind.QUEUE_PAUSE, ["default"], db.now() - 1, "")
    tasks.echo.enqueue()
    with CaptureQueriesContext(db.connection()) as queries:
        assert len(inline.claim()) == 1
    assert sum(db.KEY in query["sql"] for query in queries) == 1
