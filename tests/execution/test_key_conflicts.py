"""An idempotency key is tied to the arguments that it was used with."""

from datetime import timedelta
from decimal import Decimal
from enum import Enum
from hashlib import sha256

import pytest
from django.db.models.functions import Now

from django_deadletter import console, effect, errors, task
from django_deadletter.models import DeadLetter, Effect, Job, Key
from django_deadletter.services import erasure
from tests.support.effects import Provider, ended, replayed, verdict
from tests.support.letters import url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy")

ran = []


@task(idempotency_key="order:{order}", secret_args=["card"], idempotency_ignores=["trace"])
def pay(order, cents=1000, card="tok_visa_4242", trace="", **more):
    ran.append(cents)
    return tasks.play()


@pytest.fixture
def charge(script):
    """Every attempt charges. The first `charge.deaths` of them then die."""
    provider = Provider(*["charged"] * 5)
    provider.deaths = 0
    ran.clear()

    def handler():
        effect("charge", provider)
        if len(ran) <= provider.deaths:
            raise errors.InvalidInput("the booking failed")

    script += [handler] * 20
    return provider


def paid(**arguments):
    return ended(pay.enqueue(order=1, **arguments))


@pytest.mark.parametrize("deaths", [0, 1], ids=["succeeded", "charged and died"])
def test_other_arguments_are_dead_with_nothing_run(charge, deaths, client, lead, deadletter):
    charge.deaths = deaths
    paid(cents=1000)
    letter = paid(cents=5000).dead_letter
    assert (letter.category, ran, len(charge.keys)) == ("key_conflict", [1000], 1)
    table = client.get(url("deadletter_change", letter.pk)).text.partition("that differ")[2]
    assert table.index("cents") < table.index(">1000<") < table.index(">5000<")
    assert "cents: 1000 then, 5000 now" in deadletter("show", letter.pk)[1]
    assert letter.pk in console.dry_run([letter.pk], user=lead)


def test_a_job_without_effects_ties_its_key_by_succeeding(script):
    script += [None, None]
    paid(cents=1000)
    assert paid(cents=5000).dead_letter.category == "key_conflict"


def test_what_is_compared_outlives_the_job_encrypted(charge):
    paid(cents=123456, card="tok_the_first_card")
    Job.objects.all().delete()
    assert "123456" not in Key.objects.get().arguments
    assert "cents: 123456 then" in paid(cents=5000).dead_letter.last_error.message
    assert paid(cents=123456).state == "skipped"


@pytest.mark.parametrize(
    "arguments",
    [{}, {"cents": 1000.0}, {"card": "tok_another_card"}, {"trace": "b"}, {"added": 1}],
    ids=["a default", "a float", "a secret", "an ignored one", "one that the first lacks"],
)
@pytest.mark.parametrize(("deaths", "state"), [(0, "skipped"), (1, "succeeded")])
def test_the_same_work_is_no_conflict(charge, arguments, deaths, state):
    charge.deaths = deaths
    first = ended(pay.enqueue(1, 1000, trace="a"))
    second = paid(**arguments)
    assert (second.state, len(charge.keys)) == (state, 1)
    assert second.duplicate_of == (None if deaths else first.pk)
    assert Key.objects.get().holders == []


def test_a_default_counts_against_a_value_that_is_passed(charge):
    paid()
    assert paid(cents=5000).state == "dead"


def test_after_a_job_that_did_nothing_other_arguments_are_fine(charge):
    charge.answers[0] = errors.InvalidInput("declined", performed=False)
    assert [paid(cents=n).state for n in (1000, 5000, 5000)] == ["dead", "succeeded", "skipped"]
    assert paid(cents=1000).dead_letter.category == "key_conflict"


def test_a_doubt_ties_the_key_too(charge):
    charge.answers[0] = TimeoutError()
    paid(cents=1000)
    assert paid(cents=5000).dead_letter.category == "key_conflict"


def test_values_are_compared_after_the_upgrade(charge, settings):
    paid(cents=10)

    def upgrade(named, version):
        return {**named, "cents": named["cents"] * 100}

    settings.DEADLETTER = {"OVERRIDES": {pay.module_path: {"version": 2, "upgrade": upgrade}}}
    assert [paid(cents=cents).state for cents in (1000, 10)] == ["skipped", "dead"]


def test_a_key_whose_effects_came_with_no_arguments_never_conflicts(charge, lead):
    charge.deaths = 2
    first = paid(cents=1000)
    Key.objects.update(arguments="")
    assert paid(cents=5000).dead_letter.category == "invalid_input"
    assert replayed(first, lead, force=True).state == "succeeded"
    assert paid(cents=7000).state == "skipped"


def test_erasing_a_job_erases_what_its_key_keeps(charge, lead):
    erasure.erase(paid(cents=1000).pk, user=lead, reason="a request")
    assert Key.objects.get().arguments == ""


def test_an_edit_after_an_effect_needs_a_choice_and_both_versions_match(
    charge, lead, client, deadletter
):
    charge.deaths = 1
    job = paid(cents=1000)
    letter = job.dead_letter.pk
    console.edit(letter, user=lead, reason="a discount", arguments={"cents": 900})
    assert verdict(job, lead) == "edited_after_effect"
    assert "not done again with the new" in client.get(url("deadletter_replay", letter)).text
    assert deadletter("replay", letter, "--yes", "--as", "lead", "--reason", "go")[0] == 3
    with pytest.raises(ValueError, match="edited after"):
        replayed(job, lead)
    assert (replayed(job, lead, force=True).state, ran) == ("succeeded", [1000, 900])
    assert [paid(cents=n).state for n in (1000, 900, 800)] == ["skipped", "skipped", "dead"]


def test_a_conflict_that_is_edited_to_match_goes_on(charge, lead):
    charge.deaths = 1
    paid(cents=1000)
    job = paid(cents=5000)
    assert replayed(job, lead, force=True).dead_letter.category == "key_conflict"
    console.edit(job.dead_letter.pk, user=lead, reason="a typo", arguments={"cents": 1000})
    assert (replayed(job, lead, force=True).state, ran) == ("succeeded", [1000, 1000])
    assert paid(cents=5000).state == "dead"


def test_a_bulk_replay_takes_the_first_job_and_not_its_conflict(charge, lead):
    charge.deaths = 1
    first, conflict = paid(cents=1000), paid(cents=5000)
    preview = console.preview(DeadLetter.objects.all(), user=lead)
    assert preview.needs_choice == [first.dead_letter.pk]
    assert preview.blocked == {conflict.dead_letter.pk: "key_repeated"}


def declined():
    return errors.InvalidInput("declined", performed=False)


@pytest.mark.parametrize("way", ["a new job", "a replay"])
def test_a_final_refusal_renews_the_provider_key(charge, lead, way):
    charge.answers[0] = declined()
    job = paid()
    job = paid(card="tok_another_card") if way == "a new job" else replayed(job, lead, force=True)
    assert (job.state, len(set(charge.keys))) == ("succeeded", 2)


@pytest.mark.parametrize(("is_edited", "keys"), [(False, 1), (True, 2)])
def test_after_a_refusal_that_is_retried_only_an_edit_renews_it(charge, lead, is_edited, keys):
    charge.answers[0] = errors.Throttled(performed=False, retry_after=10**6)
    job = paid()
    if is_edited:
        console.edit(job.dead_letter.pk, user=lead, reason="a typo", arguments={"cents": 900})
    assert (replayed(job, lead).state, len(set(charge.keys))) == ("succeeded", keys)


def test_a_key_that_was_in_doubt_is_kept_through_a_refusal(charge, lead):
    charge.answers[:2] = TimeoutError(), declined()
    job = paid()
    console.settle([job.dead_letter.pk], "charge", happened=False, user=lead, reason="I looked")
    assert replayed(replayed(job, lead), lead, force=True).state == "succeeded"
    assert (len(charge.keys), len(set(charge.keys))) == (3, 1)


def test_a_doubt_and_what_was_done_before_it_are_kept_until_it_is_settled(script, lead, deadletter):
    charge, receipt = Provider("charged", "charged again"), Provider(TimeoutError())
    script += [lambda: [effect("charge", charge), effect("receipt", receipt)]] * 3

    def close_and_age(job):
        console.dismiss([job.dead_letter.pk], user=lead, reason="later")
        long_ago = Now() - timedelta(days=108)
        for model in DeadLetter, Effect:
            model.objects.update(state_changed_at=long_ago)
        Key.objects.update(used_at=long_ago)
        assert deadletter("prune")[0] == 0
        assert not Job.objects.exists()

    close_and_age(paid())
    job = paid()
    assert (job.dead_letter.category, len(charge.keys)) == ("effect_in_doubt", 1)
    console.settle([job.dead_letter.pk], "receipt", happened=True, user=lead, reason="I looked")
    close_and_age(job)
    assert (Effect.objects.count(), Key.objects.count()) == (0, 0)


class Mode(Enum):
    FAST = "fast"


@task(idempotency_key="{order}:{mode}")
def bill(order: int, amount: Decimal, mode: Mode = Mode.FAST):
    return None


def test_one_value_in_two_texts_is_no_conflict(db):
    calls = [(Decimal("19.9"),), ("19.90", Mode.FAST), (Decimal(20), "fast")]
    assert [ended(bill.enqueue(1, *call)).state for call in calls] == [
        "succeeded",
        "skipped",
        "dead",
    ]


def test_an_edit_is_refused_what_enqueue_would_refuse(db, lead):
    ended(bill.enqueue(1, "5"))
    letter = ended(bill.enqueue(1, "6")).dead_letter
    with pytest.raises(ValueError, match="a float is not exact"):
        console.edit(letter.pk, user=lead, reason="a typo", arguments={"amount": 5.1})


def test_a_key_that_was_stored_with_a_default_as_it_was_still_counts(db):
    ended(bill.enqueue(1, "5"))
    Job.objects.all().delete()
    Key.objects.update(digest=sha256(b"1:Mode.FAST").hexdigest(), arguments="")
    assert ended(bill.enqueue(1, "5")).state == "skipped"
