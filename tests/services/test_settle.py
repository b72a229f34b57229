from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.core.exceptions import PermissionDenied
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_deadletter import effect, errors
from django_deadletter.models import AuditEvent, DeadLetter, Effect, Job
from django_deadletter.payloads import encoding, encryption
from django_deadletter.services.exceptions import BadReason
from django_deadletter.services.replay import starting
from django_deadletter.services.settle import effects_in_doubt
from django_deadletter.store import audit, effects
from tests.support import inline
from tests.support.doubts import in_doubt, offered, run, settle, time_out
from tests.support.letters import dead, outage, person, preview, replay, states
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")

YES = ("--yes", "--as", "lead", "--reason", "asked the provider")


@pytest.fixture
def lead(db):
    return person("lead", "supervisors")


def causes(verdicts):
    return [verdict.cause for verdict in verdicts]


def charged_then_down():
    effect("charge", lambda key: "ch_1")
    raise outage()


# Verdicts


@pytest.mark.parametrize("task", [tasks.scripted, tasks.keyed])
def test_an_effect_in_doubt_blocks_even_a_forced_replay(lead, task):
    in_doubt(7, task=task)
    receipt = starting.replay({DeadLetter.objects.get().pk: 0}, user=lead, reason="x", force=True)
    assert (causes(receipt.left_out), states(Job)) == (["effect_in_doubt"], ["dead"])


def test_a_doubt_blocks_every_dead_letter_with_its_key_and_task_and_no_other():
    dead(7, task=tasks.keyed)
    dead(8, task=tasks.keyed)
    dead(7, task=tasks.keyed_too)
    in_doubt(7, task=tasks.keyed)
    assert causes(preview().verdicts) == ["effect_in_doubt", None, None, "effect_in_doubt"]


def test_a_doubt_recorded_under_an_old_name_blocks_and_can_be_settled(lead):
    in_doubt(7, task=tasks.renamed)
    Effect.objects.update(task="tests.gone.old_name")
    DeadLetter.objects.update(key_scope="")
    assert causes(preview().verdicts) == ["effect_in_doubt"]
    settle(lead)
    assert causes(preview().verdicts) == [None]


def test_a_late_done_makes_it_ready():
    in_doubt()
    effects.finish(Effect.objects.get(), "1", "", False)
    assert preview().verdicts[0].kind == "ready"


def test_the_risk_says_what_recorded_effects_do_and_do_not_cover(policy):
    policy(side_effects=["charges a card"])
    run(charged_then_down)
    assert preview().tasks[0].risk == (
        "charges a card; recorded effects are not repeated, but anything done outside them may be"
    )
    dead()
    assert preview().tasks[0].risk == (
        "may repeat: charges a card; 1 of 2 have recorded effects, which are not repeated"
    )


def test_the_queries_do_not_grow_with_the_rows(lead):
    def count():
        with CaptureQueriesContext(connection) as queries:
            assert preview().effects
            assert settle(lead).done
        return len(queries)

    lead.get_all_permissions()
    dead()  # The last check is only made if something is left unblocked.
    for _ in range(21):  # With fewer, the reason is also searched for their secrets.
        in_doubt()
    few = count()
    for order in range(20):
        in_doubt(order, task=tasks.keyed)
        in_doubt()
    assert count() == few


# Settling


@pytest.mark.parametrize(
    ("answer", "returned"),
    [({"result": '{"id": "ch_1"}'}, {"id": "ch_1"}), ({}, None), ({"happened": False}, "again")],
)
def test_a_replay_follows_the_answer(lead, script, answer, returned):
    in_doubt()
    event = settle(lead, **answer).event
    assert (event.action, event.actor, event.details["effect"]) == ("settle", "lead", "charge")
    assert states(Job) == ["dead"]

    script.append(lambda: effect("charge", lambda key: "again"))
    replay(lead)
    inline.drain()
    assert (states(Job), encoding.load(Job.objects.get().result)) == (["succeeded"], returned)


def test_only_the_named_effect_of_the_previewed_dead_letters_is_settled(lead):
    in_doubt()
    in_doubt()
    in_doubt(name="receipt")
    chosen = offered()
    in_doubt()
    assert settle(lead, chosen).event.count == 2
    assert states(Effect) == ["done", "done", "started", "started"]


def test_an_effect_finished_since_the_preview_is_left_alone(lead):
    in_doubt()
    chosen = offered()
    effects.finish(Effect.objects.get(), "1", "", False)
    receipt = settle(lead, chosen, happened=False)
    assert (causes(receipt.left_out), receipt.event) == (["not_in_doubt"], None)
    assert states(Effect) == ["done"]


def test_an_effect_started_again_since_the_preview_is_left_alone(lead, policy):
    policy(max_attempts=1)
    in_doubt(7, task=tasks.keyed)
    chosen = offered()
    run(lambda: effect("charge", time_out, repeat_within=60), 7, task=tasks.keyed)
    assert causes(settle(lead, chosen).left_out) == ["started_again"]
    assert states(Effect) == ["started"]


def test_a_job_at_work_with_the_key_prevents_settling_and_one_that_only_waits_does_not(lead):
    in_doubt(7, task=tasks.keyed)
    newer = int(tasks.keyed.enqueue(7).id)
    chosen = offered()
    assert len(chosen) == 1
    inline.claim()
    (verdict,) = settle(lead, chosen).left_out
    assert (verdict.cause, verdict.other_job) == ("effect_in_use", newer)


def test_a_job_that_will_retry_the_effect_prevents_settling():
    in_doubt(7, task=tasks.keyed)
    run(lambda: effect("charge", time_out, repeat_within=60), 7, task=tasks.keyed)
    (doubt,) = effects_in_doubt.preview(DeadLetter.objects.all())
    assert (states(Job), causes(doubt.plan.verdicts)) == (["dead", "scheduled"], ["effect_in_use"])


def test_of_two_opposite_answers_at_once_one_is_recorded(transactional_db):
    in_doubt()
    user, chosen, together = person("lead", None, ["settle_deadletter"]), offered(), Barrier(2)

    def answer(happened):
        together.wait(10)
        try:
            return len(settle(user, chosen, happened=happened).done)
        finally:
            connection.close()

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(answer, [True, False])) == [0, 1]
    happened = AuditEvent.objects.get().details["happened"]
    assert states(Effect) == ["done" if happened else "not_performed"]


@pytest.mark.parametrize(
    ("jobs", "options"),
    [
        (1, {"happened": None}),
        (1, {"reason": " "}),
        (1, {"result": "{"}),
        (1, {"result": "NaN"}),
        (1, {"result": "[" * 200 + "]" * 200}),
        (1, {"result": "[" * 200_000}),
        (1, {"result": "1", "happened": False}),
        (2, {"result": "1"}),
    ],
)
def test_a_bad_answer_changes_nothing(lead, jobs, options):
    for _ in range(jobs):
        in_doubt()
    with pytest.raises((effects_in_doubt.BadAnswer, BadReason)):
        settle(lead, **options)
    assert (set(states(Effect)), AuditEvent.objects.count()) == ({"started"}, 0)


def test_an_operator_may_not_settle():
    in_doubt()
    with pytest.raises(PermissionDenied):
        settle(person())


def test_nothing_is_settled_without_its_audit_entry(lead, monkeypatch):
    in_doubt()
    monkeypatch.setattr(audit, "record", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        settle(lead)
    assert states(Effect) == ["started"]


def test_a_result_that_repeats_a_secret_is_encrypted_and_not_audited(lead):
    in_doubt(7, "tok_marked", task=tasks.with_secret)
    settle(lead, result='{"source": "tok_marked"}')
    assert encryption.is_encrypted(Effect.objects.get().result)
    assert "tok_marked" not in str(list(AuditEvent.objects.values()))


def test_a_result_is_refused_when_the_secrets_cannot_be_read(lead):
    in_doubt(7, "tok_marked", task=tasks.with_secret)
    Job.objects.update(secrets="!damaged")
    with pytest.raises(effects_in_doubt.BadAnswer, match="cannot be read"):
        settle(lead, result='"tok_marked"')


# The command line


def test_without_yes_the_command_lists_what_to_look_up(deadletter):
    in_doubt()
    code, output = deadletter("settle", "--all", "--effect", "charge", "--happened")
    assert (code, states(Effect)) == (0, ["started"])
    assert "charge: 1 can be settled, 0 blocked." in output
    assert Effect.objects.get().key in output
    (listed,) = deadletter("settle", "--all", "--json")[1]["effects"]
    assert listed["dead_letters"][0]["provider_key"] == Effect.objects.get().key


def test_the_command_settles_a_failure_group(deadletter, lead):
    group = in_doubt().fingerprint
    in_doubt()
    in_doubt(7, task=tasks.keyed)
    answer = ("--effect", "charge", "--did-not-happen", "--json")
    assert deadletter("settle", "--group", group, *answer, *YES) == (
        0,
        {"settled": 2, "left_out": []},
    )
    assert states(Effect) == ["not_performed", "not_performed", "started"]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (("--effect", "charge"), 2),
        (("--happened",), 2),
        (("--effect", "charge", "--happened", "--did-not-happen"), 2),
        (("--effect", "charge", "--happened", "--result", "{"), 1),
        (("--effect", "charge", "--happened", "--as", "operator"), 1),
        (("--effect", "chrage", "--happened"), 3),
    ],
)
def test_the_command_refuses_what_is_incomplete_or_wrong(deadletter, lead, options, code):
    assert deadletter("settle", in_doubt().pk, *YES, *options)[0] == code
    assert states(Effect) == ["started"]


def test_the_replay_preview_counts_effects_by_task_and_name(deadletter):
    def refuse(key):
        raise errors.InvalidInput(performed=False)

    in_doubt()
    run(charged_then_down)
    run(charged_then_down)
    run(lambda: effect("charge", refuse))
    output = deadletter("replay", "--all")[1]
    assert "scripted, charge: 2 done and so skipped, 1 will run, 1 in doubt" in output
