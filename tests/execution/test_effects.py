import asyncio
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal

import httpx
import pytest
import stripe
from django.db import transaction
from django.db.models import F
from django.utils import timezone

from django_deadletter import aeffect, effect, errors, task
from django_deadletter.core.records import Ending, Outcome
from django_deadletter.execution.run import Host, Run
from django_deadletter.models import Attempt, DeadLetter, Effect, Job
from django_deadletter.store import outcomes
from django_deadletter.testing import run_jobs
from django_deadletter.testing.running import unnoticed_savepoint
from tests.support import inline
from tests.support.effects import Provider, run
from tests.support.letters import preview
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


NOT_FOUND = [None, False, [], {}, httpx.Response(404)]


def caused_by(outer, cause):
    outer.__cause__ = cause
    return outer


def test_a_done_effect_is_not_repeated_and_returns_the_same_json_form():
    charge, seen = Provider({"ids": (1, 2), 3: date(2026, 1, 2), "sum": Decimal("1.50")}), []

    def handler():
        seen.append(effect("charge", charge))
        if len(seen) == 1:
            raise errors.Transient

    assert run(handler).state == "succeeded"
    assert len(charge.keys) == 1
    assert seen == [{"ids": [1, 2], "3": "2026-01-02", "sum": "1.50"}] * 2


class Pydantic:
    def model_dump(self):
        return {"id": "m"}


@pytest.mark.parametrize(
    ("returned", "stored"),
    [
        (
            stripe.Charge.construct_from({"id": "ch", "a": {"b": 1}}, "k"),
            {"id": "ch", "a": {"b": 1}},
        ),
        ([Pydantic()], [{"id": "m"}]),
    ],
    ids=["to_dict", "model_dump"],
)
def test_an_sdks_object_is_stored_as_its_dictionary(returned, stored):
    seen = []
    run(lambda: seen.append(effect("charge", Provider(returned))))
    assert (seen, Effect.objects.get().state) == ([stored], "done")


@pytest.mark.parametrize(
    "refusal",
    [
        ConnectionRefusedError(),
        errors.Transient(performed=False),
        caused_by(errors.Transient(), ConnectionRefusedError()),
    ],
)
def test_what_certainly_did_not_happen_is_tried_again_with_the_same_key(refusal):
    send = Provider(refusal, "sent")
    assert run(lambda: effect("send", send)).result == '"sent"'
    assert send.keys == [Effect.objects.get().key] * 2


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        errors.Transient(),
        KeyError(),
        errors.Skip(),
        caused_by(RuntimeError("retries ran out"), ConnectionRefusedError()),
    ],
)
def test_an_unknown_outcome_is_dead_at_once_and_keeps_its_error(policy, error):
    policy(best_effort=True)
    job = run(lambda: effect("send", Provider(error)))
    assert (job.attempts, job.dead_letter.category) == (1, "effect_in_doubt")
    assert "'send'" in job.dead_letter.reason
    if not isinstance(error, errors.Skip):
        assert job.dead_letter.error_type.endswith(type(error).__name__)


def test_a_handler_that_swallows_the_doubt_does_not_succeed():
    def handler():
        with pytest.raises(TimeoutError):
            effect("send", Provider(TimeoutError()), repeat_within=60)

    assert run(handler).dead_letter.category == "effect_in_doubt"


def test_doubt_is_repeated_with_the_same_key_while_the_provider_honours_it():
    charge = Provider(TimeoutError(), TimeoutError(), "charged")
    job = run(lambda: effect("charge", charge, repeat_within=timedelta(hours=23)))
    assert (job.state, len(charge.keys), len(set(charge.keys))) == ("succeeded", 3, 1)


def test_doubt_is_not_repeated_once_the_first_start_is_too_long_ago():
    charge = Provider(TimeoutError(), TimeoutError(), "charged twice")

    def handler():
        Effect.objects.update(started_at=F("started_at") - timedelta(hours=12))
        effect("charge", charge, repeat_within=timedelta(hours=23))

    job = run(handler)
    assert (job.attempts, len(charge.keys), job.dead_letter.category) == (3, 2, "effect_in_doubt")


def test_a_clean_failure_never_clears_earlier_doubt():
    charge = Provider(TimeoutError(), errors.Unauthorized(performed=False))
    job = run(lambda: effect("charge", charge, repeat_within=60))
    assert (job.dead_letter.category, Effect.objects.get().state) == ("effect_in_doubt", "started")


@pytest.mark.parametrize(
    ("answers", "state"),
    [([ConnectionError(), {"id": 1}], "succeeded"), *(([no], "dead") for no in NOT_FOUND)],
)
def test_reconcile_may_confirm_an_effect_in_doubt(answers, state):
    send, look_up = Provider(TimeoutError()), Provider(*answers)
    job = run(lambda: effect("send", send, reconcile=look_up))
    assert (job.state, job.result) == (state, '{"id":1}' if state == "succeeded" else "")
    assert set(look_up.keys) == set(send.keys)


def test_effects_belong_to_the_key_and_outlive_their_job_and_the_secret_key(settings):
    charge = Provider("first", "another job's")

    def handler():
        effect("charge", charge)
        raise KeyError

    run(handler, tasks.keyed)
    DeadLetter.objects.all().delete(), Job.objects.all().delete()
    settings.SECRET_KEY = "rotated"

    assert run(lambda: effect("charge", charge), tasks.keyed).result == '"first"'
    assert run(lambda: effect("charge", charge), tasks.keyed).state == "skipped"
    assert run(lambda: effect("charge", charge)).result == '"another job\'s"'


def test_another_job_with_the_key_meets_the_same_doubt():
    send = Provider(TimeoutError())
    for _ in range(2):
        job = run(lambda: effect("send", send), tasks.keyed)
        assert job.dead_letter.category == "effect_in_doubt"
    assert len(send.keys) == 1


@pytest.mark.parametrize("swallows", [True, False], ids=["swallowed", "best effort"])
def test_doubt_left_by_another_job_with_the_key_cannot_be_passed_over(policy, swallows):
    policy(best_effort=True)
    run(lambda: effect("send", Provider(TimeoutError())), tasks.keyed)

    def handler():
        with suppress(errors.EffectInDoubt if swallows else ()):
            effect("send", Provider("sent twice"))

    assert run(handler, tasks.keyed).state == "dead"


def test_keys_and_effects_follow_a_rename(script):
    charge = Provider("once")

    def enqueue_under_the_old_name():
        old = "tests.gone.old_name"
        Job.objects.filter(pk=tasks.renamed.enqueue(7).id).update(task=old, key_scope=old)

    script += [lambda: effect("charge", charge) and 1 / 0, lambda: effect("charge", charge)]
    enqueue_under_the_old_name()
    tasks.renamed.enqueue(7)
    enqueue_under_the_old_name()
    run_jobs()

    assert list(Job.objects.order_by("pk").values_list("state", "result")) == [
        ("dead", ""),
        ("succeeded", '"once"'),
        ("skipped", ""),
    ]


def lose(claim):
    outcomes.record([Outcome(claim.id, claim.token, Ending.HAND_BACK)])


def test_a_job_that_was_taken_away_cannot_begin_an_effect(script):
    send = Provider("sent")
    script.append(lambda: effect("send", send))
    tasks.scripted.enqueue()
    (claim,) = inline.claim()
    lose(claim)
    assert Run(claim, Host()).execute().ending is Ending.HAND_BACK
    assert (send.keys, Effect.objects.count()) == ([], 0)


@pytest.mark.parametrize(
    ("late", "state"), [("sent", "done"), (errors.Transient(performed=False), "started")]
)
def test_a_late_done_is_recorded_but_a_late_refusal_clears_no_newer_start(script, late, state):
    def overtaken(key):
        lose(claim)
        inline.run_once()
        return Provider(late)(key)

    script.append(lambda: effect("send", overtaken, repeat_within=60))
    script.append(lambda: effect("send", Provider(TimeoutError()), repeat_within=60))
    tasks.scripted.enqueue()
    (claim,) = inline.claim()
    inline.run(claim)
    assert Effect.objects.get().state == state


def in_a_transaction():
    with transaction.atomic():
        effect("a", Provider(1))


async def streams(key):
    yield key


@pytest.mark.parametrize("is_caught", [False, True], ids=["raised", "caught"])
@pytest.mark.parametrize(
    ("handler", "words", "done"),
    [
        (in_a_transaction, "inside a transaction", 0),
        (lambda: [effect("a", Provider(1)) for _ in "12"], "used twice", 1),
        (lambda: effect("a\nb", Provider(1)), "one line", 0),
        (lambda: effect("a", "already called"), "function of the key", 0),
        (lambda: effect("a", lambda key: asyncio.sleep(0)), "aeffect", 0),
        (lambda: effect("a", lambda key: map(str, "12")), "lazy", 0),
        (lambda: effect("a", lambda key: filter(None, "12")), "lazy", 0),
        (lambda: effect("a", streams), "lazy", 0),
    ],
)
def test_misuse_is_an_error_that_says_what_to_do(handler, words, done, is_caught):
    later = Provider("sent")

    def careless():
        with suppress(Exception if is_caught else ()):
            handler()
        with suppress(Exception):
            effect("later", later)

    letter = run(careless).dead_letter
    assert later.keys == []
    assert (letter.category, Effect.objects.filter(state="done").count()) == ("unexpected", done)
    assert words in letter.last_error.message


@pytest.mark.parametrize("attempt", ["the same", "a later one"])
def test_no_second_provider_is_tried_after_a_doubt(attempt):
    first, second = Provider(TimeoutError()), Provider("charged again")

    def handler():
        try:
            effect("first", first)
        except (TimeoutError, errors.EffectInDoubt):
            effect("second", second)

    job = run(handler, tasks.keyed)
    if attempt == "a later one":
        job = run(handler, tasks.keyed)
    assert (job.dead_letter.category, len(first.keys), second.keys) == ("effect_in_doubt", 1, [])


def test_a_second_provider_may_be_tried_after_a_refusal():
    def handler():
        try:
            return effect("first", Provider(errors.Transient(performed=False)))
        except errors.Transient:
            return effect("second", Provider("charged"))

    assert run(handler).result == '"charged"'


def refusal():
    return errors.Throttled(performed=False)


def test_a_retry_takes_the_same_fallback_and_leaves_the_refused_provider_alone():
    first, second = Provider(refusal(), "charged twice"), Provider("charged")
    receipt = Provider(refusal(), "sent")

    def handler():
        try:
            effect("first", first)
        except errors.Throttled:
            effect("second", second)
            effect("receipt", receipt)

    job = run(handler)
    assert (job.state, job.attempts, len(first.keys), len(second.keys)) == ("succeeded", 2, 1, 1)


@pytest.mark.parametrize("raises", ["the same", "another"])
def test_a_refusal_that_is_reported_and_then_ends_the_attempt_is_tried_again(raises):
    charge = Provider(refusal(), "charged")

    def handler():
        try:
            return effect("charge", charge)
        except errors.Throttled:
            effect("tell the team", Provider(None))
            if raises == "another":
                raise errors.Transient  # noqa: B904
            raise

    assert run(handler).result == '"charged"'


def test_a_refused_recipient_of_a_loop_is_tried_again():
    send = Provider(refusal(), "second", "first")

    def handler():
        failed = []
        for number in 1, 2:
            try:
                effect(f"mail:{number}", send)
            except errors.Throttled as error:
                failed.append(error)
        if failed:
            raise errors.Transient

    assert (run(handler).state, len(send.keys)) == ("succeeded", 3)


def test_a_handler_may_try_a_refused_effect_again_itself():
    charge = Provider(refusal(), refusal(), "charged")

    def handler():
        for _ in range(3):
            with suppress(errors.Throttled):
                return effect("charge", charge)
        return None

    job = run(handler)
    assert (job.result, job.attempts, len(set(charge.keys))) == ('"charged"', 1, 1)


def test_a_token_that_an_effect_returned_stays_secret_wherever_it_goes():
    def handler():
        token = effect("login", Provider({"access_token": "opaque-value-1"}))["access_token"]
        effect("echo", Provider(f"with {token}"))
        tasks.echo.using(run_after=timezone.now() + timedelta(days=1)).enqueue(token)
        raise ValueError(f"refused {token}")

    tasks.script[:] = [handler]
    tasks.scripted.enqueue()
    inline.run_once()
    stored = [list(model.objects.values()) for model in (Job, Attempt, DeadLetter, Effect)]
    assert (len(stored[0]), "opaque-value-1" in str(stored)) == (2, False)


def test_a_secret_that_is_a_word_of_a_constant_name_stops_nothing(script):
    script.append(lambda card: effect("welcome-mail", Provider(1)))
    tasks.with_secret.enqueue(7, "welcome")
    assert run_jobs()[0].return_value == 1


def test_a_job_with_the_id_of_a_pruned_one_does_not_inherit_its_effects(script):
    send = Provider("first", "second", "third")
    job_id = run(lambda: effect("send", send)).pk

    def again_with_that_id(handler):
        Job.objects.all().delete()
        Job.objects.filter(pk=tasks.scripted.enqueue().id).update(id=job_id)
        script[:] = [handler]
        run_jobs()
        return Job.objects.get(pk=job_id)

    assert again_with_that_id(lambda: effect("send", send)).result == '"second"'
    Effect.objects.update(state="started")
    letter = again_with_that_id(errors.Transient(retry_after=10**6)).dead_letter
    assert (letter.category, len(preview(letter).ready)) == ("transient", 1)
    assert Effect.objects.values("owner").distinct().count() == 2


def test_outside_a_job_each_call_gets_a_fresh_key():
    send = Provider((1,), (2,))
    assert [effect("send", send), effect("send", send)] == [[1], [2]]
    assert len(set(send.keys)) == 2
    assert not Effect.objects.exists()


@task
async def sends_twice_over():
    loop = asyncio.get_running_loop()

    async def send(key):
        assert asyncio.get_running_loop() is loop
        return tasks.play()

    sent = await asyncio.gather(aeffect("a", send), aeffect("b", lambda key: send(key)))
    tasks.play()
    return sent


def test_async_effects_are_recorded_too(script):
    script += ["A", "B", errors.Transient(), None]
    sends_twice_over.enqueue()
    (result,) = run_jobs()
    assert (result.return_value, result.attempts) == (["A", "B"], 2)


@pytest.mark.parametrize("declared", [tasks.scripted, tasks.keyed])
def test_a_token_in_a_result_is_encrypted_and_then_erased_with_the_last_job(declared):
    login, seen = Provider({"user": 7, "access_token": "opaque-value-1"}), []

    def handler():
        seen.append((effect("login", login)["access_token"], Effect.objects.get().result))
        if len(seen) == 1:
            raise errors.Transient

    assert run(handler, declared).state == "succeeded"
    assert [(token, token in stored) for token, stored in seen] == [("opaque-value-1", False)] * 2
    assert Effect.objects.get().result == '{"user":7,"access_token":"[redacted]"}'


def test_a_skipped_job_leaves_a_token_to_the_next_job_with_its_key():
    login = Provider({"access_token": "opaque-value-1"})

    def skips():
        effect("login", login)
        raise errors.Skip

    run(skips, tasks.keyed)
    job = run(lambda: effect("login", login)["access_token"] == "opaque-value-1", tasks.keyed)
    assert job.result == "true"


def test_a_name_that_would_give_a_pin_away_is_refused(script):
    script.append(lambda card: effect(f"unlock:{card}", Provider(1)))
    tasks.with_secret.enqueue(7, "482913")
    run_jobs()
    assert "can be guessed" in DeadLetter.objects.get().last_error.message
    assert not Effect.objects.exists()


class Authorised:
    def capture(self, task):
        return {"tenant": "acme", "api_key": "opaque-value-2"}


def test_a_secret_in_the_metadata_is_erased_when_the_job_succeeds(settings):
    settings.DEADLETTER = {"MIDDLEWARE": [f"{__name__}.Authorised"]}
    assert run(None).metadata == '{"tenant":"acme","api_key":"[redacted]"}'


def test_a_job_that_a_restored_backup_brings_back_sends_the_same_provider_key(script):
    charge = Provider(*"abc")
    script += [lambda: effect("charge", charge)] * 3
    tasks.scripted.enqueue()
    with unnoticed_savepoint("default"):
        run_jobs()
        transaction.set_rollback(True)
    tasks.scripted.enqueue()
    run_jobs()
    assert charge.keys[0] == charge.keys[1] != charge.keys[2]


@pytest.mark.parametrize("ending", ["succeeded", "skipped", "dead"])
def test_a_done_that_a_server_crash_undoes_is_restored_unless_a_person_gets_the_job(
    transactional_db, script, ending
):
    def handler():
        effect("charge", Provider("ch_1"))
        effect("receipt", Provider("sent"))
        with suppress(errors.InvalidInput):
            effect("gift", Provider(errors.InvalidInput(performed=False)))
        if ending != "succeeded":
            raise errors.Skip("enough") if ending == "skipped" else errors.InvalidInput()

    script.append(handler)
    tasks.scripted.enqueue()
    outcome = Run(inline.claim()[0], Host()).execute()
    Effect.objects.exclude(name="receipt").update(state="started", result="")

    outcomes.record([outcome])

    assert Job.objects.get().state == ending
    charge, receipt, gift = Effect.objects.order_by("pk")
    assert (receipt.state, receipt.result, receipt.note) == ("done", '"sent"', "")
    assert (charge.state, gift.state) == ("started" if ending == "dead" else "done", "started")
    assert ("database crashed" in charge.note) is (ending != "dead")
