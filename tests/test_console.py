"""The console from Python. Replays are in services/test_replay_controls.py."""

import pytest
from django.core.exceptions import PermissionDenied

from django_deadletter import console, errors
from django_deadletter.models import AuditEvent, DeadLetter, Effect, Job
from tests.support import doubts
from tests.support.letters import dead, person, states
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


@pytest.fixture
def who(db):
    return {"user": person("lead", "supervisors"), "reason": "asked for"}


def test_resolving_and_reopening_return_those_that_moved(who):
    first, second = dead().pk, dead().pk
    assert console.resolve([first], **who) == [first]
    assert states(DeadLetter) == ["resolved", "open"]
    assert console.reopen([first, second], **who) == [first]
    assert states(DeadLetter) == ["open", "open"]


def test_an_edit_changes_only_what_it_names_and_never_the_key(who):
    letter = dead(7, note="old", task=tasks.keyed, error=errors.InvalidInput())
    console.edit(letter.pk, arguments={"note": "new"}, timeout=9, **who)
    console.edit(letter.pk, max_attempts=2, **who)
    assert tasks.keyed.get_result(str(letter.job_id)).kwargs == {"note": "new"}
    assert Job.objects.get().overrides == '{"timeout": 9.0, "max_attempts": 2}'
    assert console.preview([letter.pk], user=who["user"]).ready == [letter.pk]
    for letter_id, problem in (letter.pk, "idempotency key"), (0, "no dead letter 0"):
        with pytest.raises(ValueError, match=problem):
            console.edit(letter_id, arguments={"order_id": 8}, **who)


def test_settling_answers_for_one_effect_and_keeps_its_result(who):
    charge, _receipt = doubts.in_doubt(), doubts.in_doubt(name="receipt")
    letters = DeadLetter.objects.all()
    assert console.settle(letters, "refund", happened=True, **who) == []
    assert console.settle(letters, "charge", happened=True, result={"id": 1}, **who) == [charge.pk]
    effects = Effect.objects.order_by("pk").values_list("state", "result")
    assert list(effects) == [("done", '{"id":1}'), ("started", "")]


def test_a_dry_run_names_those_that_could_not_run_and_writes_nothing(who):
    _ready, doubted, unfit = dead(), doubts.in_doubt(), dead(7, task=tasks.keyed)
    Job.objects.filter(pk=unfit.job_id).update(payload='{"args": [], "kwargs": {}}')
    found = console.dry_run(DeadLetter.objects.all(), user=who["user"])
    assert found == {doubted.pk: "effect_in_doubt", unfit.pk: "arguments_do_not_fit"}
    assert not AuditEvent.objects.exists()


def test_a_viewer_may_do_none_of_it(db):
    ids, who = [doubts.in_doubt().pk], {"user": person("viewer", "viewers"), "reason": "why not"}
    for call in (
        lambda: console.dry_run(ids, user=who["user"]),
        lambda: console.resolve(ids, **who),
        lambda: console.reopen(ids, **who),
        lambda: console.edit(*ids, timeout=1, **who),
        lambda: console.settle(ids, "charge", happened=False, **who),
    ):
        with pytest.raises(PermissionDenied):
            call()


@pytest.mark.parametrize("user", [None, "lead"])
def test_what_is_no_user_is_told_what_to_pass(who, user):
    letter, given = dead(), {"user": user, "reason": "x"}
    previewed = console.preview([letter.pk], user=who["user"])
    for call in (
        lambda: console.resolve([letter.pk], **given),
        lambda: console.replay(previewed, **given),
        lambda: console.resume(1, **given),
        lambda: console.status(1, user=user),
    ):
        with pytest.raises(TypeError, match="a user of your project"):
            call()


def test_the_wrong_kind_of_subject_is_told_what_to_pass(who):
    letter = dead()
    with pytest.raises(ValueError, match=r"no replay \d+\..*cancel_jobs"):
        console.cancel(letter.job_id, **who)
    with pytest.raises(TypeError, match=r"console\.preview"):
        console.replay([letter.pk], **who)
    for letters in letter, letter.pk, [letter]:
        with pytest.raises(TypeError, match="a list of their ids"):
            console.dismiss(letters, **who)
