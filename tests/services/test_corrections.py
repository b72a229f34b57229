"""Doubt is no dead end: a replay may ask again, and a person's answer can be corrected."""

import json
from contextlib import suppress
from datetime import timedelta

import pytest
from django.core.exceptions import PermissionDenied
from django.db.models import F

from django_deadletter import console, effect, errors
from django_deadletter.models import AuditEvent, Effect
from tests.support.effects import Provider, replayed, run, verdict
from tests.support.letters import for_all, hidden_in, person, url

pytestmark = pytest.mark.usefixtures("policy", "script")


def settle(job, user, **answer):
    return console.settle([job.dead_letter.pk], "charge", user=user, reason="I looked", **answer)


def outage():
    return Provider(*[errors.Transient("503")] * 5, {"id": "ch_1"})


def age_effects(hours):
    Effect.objects.update(started_at=F("started_at") - timedelta(hours=hours))


def test_a_doubt_is_ready_for_as_long_as_the_provider_honours_its_key(lead, client):
    charge = outage()
    job = run(lambda: effect("charge", charge, repeat_within=timedelta(hours=23)))
    assert (job.dead_letter.category, verdict(job, lead)) == ("effect_in_doubt", "ready")
    assert "Replay…" in client.get(url("deadletter_group", job.dead_letter.fingerprint)).text
    assert "safe to replay" in client.get(url("deadletter_change", job.dead_letter.pk)).text
    assert "asks the provider again" in client.get(for_all("replay")).text
    age_effects(24)
    assert verdict(job, lead) == "effect_in_doubt"
    age_effects(-24)
    assert (replayed(job, lead).state, len(set(charge.keys))) == ("succeeded", 1)


@pytest.mark.parametrize("change", ["time passes", "the option goes"])
def test_that_is_checked_again_when_the_job_runs(lead, script, change):
    charge = outage()
    job = run(lambda: effect("charge", charge, repeat_within=3600))
    if change == "time passes":
        script[:] = [lambda: age_effects(2) or effect("charge", charge, repeat_within=3600)]
    else:
        script[:] = [lambda: effect("charge", charge)]
    assert (verdict(replayed(job, lead), lead), len(charge.keys)) == ("effect_in_doubt", 5)


def test_a_doubt_that_reconcile_may_settle_is_ready(lead):
    charge, look_up = Provider(TimeoutError()), Provider(None, {"id": "ch_1"})
    job = run(lambda: effect("charge", charge, reconcile=look_up)["id"])
    age_effects(1000)
    assert (replayed(job, lead).result, len(charge.keys)) == ('"ch_1"', 1)


def test_a_handler_that_ignores_a_missing_result_goes_on():
    assert run(lambda: [effect("charge", Provider(object())), 1][1]).result == "1"
    assert run(lambda: effect("charge", Provider(object()))).state == "succeeded"
    assert (
        run(lambda: effect("a", lambda key: effect("b", Provider(object())))).state == "succeeded"
    )
    assert run(lambda: effect("charge", Provider(None)) is None).result == "true"


@pytest.mark.parametrize(
    "use",
    [lambda r: r["id"], lambda r: r.id, bool, str, list, lambda r: f"{r}", lambda r: r == 1],
)
def test_a_handler_that_uses_one_stops_even_if_it_catches_the_error(use):
    def handler():
        result = effect("charge", Provider(object()))
        with suppress(Exception):
            use(result)

    letter = run(handler).dead_letter
    assert letter.reason == "effect 'charge' has no result"
    assert "result not kept" in letter.last_error.message


@pytest.mark.parametrize("through", ["python", "command", "admin"])
def test_a_person_supplies_a_result_that_they_left_out(lead, through, client, deadletter):
    charge = Provider(TimeoutError())
    job = run(lambda: effect("charge", charge)["id"])
    settle(job, lead, happened=True)
    job = replayed(job, lead)
    letter, result = job.dead_letter.pk, json.dumps({"id": "ch_1"})
    assert verdict(job, lead) == "not_retryable"
    if through == "python":
        assert settle(job, lead, happened=True, result={"id": "ch_1"}) == [letter]
    elif through == "command":
        answer = ["--effect", "charge", "--happened", "--result", result]
        assert (
            deadletter("settle", letter, *answer, "--yes", "--as", "lead", "--reason", "x")[0] == 0
        )
    else:
        assert "Supply the result" in client.get(url("deadletter_change", letter)).text
        page = client.get(address := url("deadletter_correct", letter))
        answer = {"effect": Effect.objects.get().pk, "happened": "yes", "result": result}
        posted = {**hidden_in(page), **answer, "reason": "I looked"}
        assert client.post(address, posted).status_code == 302
        posted["reason"] = "I looked again"
        assert "has changed since" in client.post(address, posted).text
    assert (replayed(job, lead).result, len(charge.keys)) == ('"ch_1"', 1)
    assert AuditEvent.objects.filter(details__is_correction=True).count() == 1
    assert "(a correction)" in client.get(url("deadletter_change", letter)).text


@pytest.mark.parametrize(("first", "calls"), [(True, 2), (False, 1)])
def test_an_answer_can_be_reversed_before_the_replay(lead, first, calls):
    charge = Provider(TimeoutError(), "charged")
    job = run(lambda: effect("charge", charge))
    settle(job, lead, happened=first)
    with pytest.raises(PermissionDenied):
        settle(job, person(), happened=not first)
    settle(job, lead, happened=not first)
    assert (replayed(job, lead).state, len(charge.keys)) == ("succeeded", calls)


def test_what_a_worker_saw_cannot_be_corrected(lead):
    lacking = run(lambda: effect("charge", Provider(object()))["id"])
    with pytest.raises(ValueError, match="saw it happen"):
        settle(lacking, lead, happened=False)
    whole = run(lambda: effect("charge", Provider({}))["id"])
    assert settle(whole, lead, happened=True, result={"id": 1}) == []


def test_no_filter_overturns_an_answer(lead, deadletter):
    settle(run(lambda: effect("charge", Provider(TimeoutError()))), lead, happened=True)
    answer = ["--effect", "charge", "--did-not-happen", "--yes", "--as", "lead", "--reason", "x"]
    assert (deadletter("settle", "--all", *answer)[0], Effect.objects.get().state) == (3, "done")
