"""The next job of an ordering key, claimed by the transaction that ends the one before."""

import pytest
from django.db import DataError

from django_deadletter import enqueue_many
from django_deadletter.core.records import Ending, Outcome
from django_deadletter.models import Job, Key
from django_deadletter.store import claims, counters, db, outcomes, pauses
from django_deadletter.store.gate import NextTurns
from tests.support import inline
from tests.testapp import tasks
from tests.testapp.tasks import flows

pytestmark = pytest.mark.django_db


@pytest.fixture
def first_in_line(settings):
    """Enqueue a job for each of `keys`, and return the claims that pass the gate."""

    def enqueue(keys="aaa", **policy):
        policy["ordering_key"] = "{key}"
        settings.DEADLETTER = {"OVERRIDES": {flows.module_path: policy}}
        enqueue_many(flows, [{"key": key, "n": n} for n, key in enumerate(keys)])
        return inline.claim(len(keys))

    return enqueue


def states():
    return list(Job.objects.order_by("pk").values_list("state", flat=True))


def asking(queues=(), limit=5):
    return NextTurns("next", queues, limit, claims.UNSUSPECTED)


def end(held, turns=None, ending=Ending.SUCCEED):
    turns = turns or asking()
    outcomes.record([Outcome(claim.id, claim.token, ending) for claim in held], turns=turns)
    return turns.claimed


@pytest.mark.parametrize("queues", [(), ("default", "mail")])
def test_each_job_is_claimed_in_turn_and_holds_its_key(first_in_line, queues):
    (first,) = first_in_line(unique_key="{n}")

    (second,) = end([first], asking(queues))

    assert states() == ["succeeded", "running", "blocked"]
    assert (second.worker, second.attempts) == ("next", 1)
    assert Key.objects.values_list("holders", "last_job").get() == ([second.id], second.id)
    assert Job.objects.get(pk=second.id).unique_digest is None
    assert end(end([second])) == []
    assert (states(), Key.objects.get().holders) == (["succeeded"] * 3, [])


def test_the_keys_beyond_the_limit_have_their_jobs_queued(first_in_line):
    assert len(end(first_in_line("abcabc"), asking(limit=2))) == 2
    assert states()[3:] == ["running", "running", "queued"]


def pause():
    with db.transaction():
        pauses.pause(Key.Kind.TASK_PAUSE, [flows.module_path], None, "")


def change_blocked(**columns):
    return lambda: Job.objects.filter(state="blocked").update(**columns)


@pytest.mark.parametrize(
    "obstacle",
    [
        tasks.echo.using(priority=9).enqueue,
        pause,
        change_blocked(queue="mail"),
        change_blocked(shared_losses=1),
        change_blocked(cancel="stop"),
        change_blocked(is_brokered=True),
    ],
    ids=["a queued job", "a pause", "another queue", "a suspect", "cancelled", "brokered"],
)
def test_a_job_that_a_claim_might_not_get_is_only_queued(first_in_line, obstacle):
    held = first_in_line()
    obstacle()
    assert end(held, asking(["default"])) == []
    assert states()[:3] == ["succeeded", "queued", "blocked"]


@pytest.mark.parametrize("other", [{"idempotency_key": "{n}"}, {"rate_limit": "1/h"}])
def test_a_job_with_another_key_still_goes_through_the_gate(first_in_line, other):
    assert end(first_in_line(**other)) == []
    assert states() == ["succeeded", "queued", "blocked"]


def test_no_job_overtakes_one_that_is_not_due(first_in_line):
    (first,) = first_in_line()
    Job.objects.filter(pk=first.id + 1).update(state="scheduled", blocked_on=None)
    assert end([first]) == []
    assert states() == ["succeeded", "scheduled", "blocked"]


def test_a_late_outcome_or_a_retry_passes_no_turn_on(first_in_line):
    held = first_in_line()
    assert end(held, ending=Ending.RETRY) == end(held) == []
    assert states() == ["queued", "blocked", "blocked"]


def test_a_transaction_that_fails_gives_the_worker_no_claim(first_in_line, monkeypatch):
    def refuse(counts):
        raise DataError

    held, turns = first_in_line(), asking()
    monkeypatch.setattr(counters, "add", refuse)
    with pytest.raises(DataError):
        end(held, turns)
    assert (turns.claimed, states()) == ([], ["running", "blocked", "blocked"])
