from datetime import timedelta
from typing import Annotated

import pytest
from django.core.exceptions import PermissionDenied
from django.core.validators import validate_email
from hypothesis import given
from hypothesis import strategies as st

from django_deadletter import errors, task
from django_deadletter.models import AuditEvent, DeadLetter, Job
from django_deadletter.payloads.arguments import Arguments
from django_deadletter.payloads.redaction import MASK, Redactor
from django_deadletter.services.edit import editing, masks
from django_deadletter.services.edit.drafts import BadEdit
from django_deadletter.services.edit.editing import Edit
from django_deadletter.services.exceptions import BadReason
from django_deadletter.services.replay import starting
from django_deadletter.store import audit
from tests.support import inline
from tests.support.letters import dead, person, preview, replay, states
from tests.testapp import tasks


@task(
    idempotency_key="invite:{number}",
    secret_args=["phrase"],
    tags=["plan:{plan}"],
)
def invite(number: int, to: Annotated[str, validate_email], plan: str = "free", phrase: str = ""):
    return tasks.play()


@task(idempotency_key=lambda country, note: country.lower())
def by_function(country, note):
    return tasks.play()


@pytest.fixture
def lead(script):
    return person("lead", "supervisors")


def wanted(letter, **changes):
    letter.refresh_from_db()
    return Edit(letter.pk, letter.revision, **changes)


def edit(user, letter, **changes):
    event = editing.edit(wanted(letter, **changes), user=user, reason="fixing it")
    return AuditEvent.objects.get(pk=event.pk).details["changes"]


def arguments(letter):
    job = Job.objects.get(pk=letter.job_id)
    return Arguments.load(job.payload, job.secrets).by_name()


def override(settings, task, **options):
    settings.DEADLETTER = {"OVERRIDES": {task.module_path: options}}


def invited():
    error = errors.InvalidInput()
    return dead(7, "sam@example.com", phrase="open sesame", task=invite, error=error)


def test_an_edit_is_saved_and_audited_and_the_first_original_is_kept(lead):
    letter = invited()
    before = Job.objects.get()
    changes = edit(lead, letter, arguments={"to": "kim@example.org"})
    assert changes == [{"field": "to", "old": "s***@example.com", "new": "k***@example.org"}]
    changes = edit(lead, letter, arguments={"plan": "paid"})
    assert changes == [{"field": "plan", "old": None, "new": "paid", "kind": "added"}]

    job = Job.objects.get()
    assert (job.original_payload, job.original_secrets) == (before.payload, before.secrets)
    assert (job.idempotency_key, job.key_digest) == ("invite:7", before.key_digest)
    assert [tag.name for tag in job.tags.all()] == ["plan:paid"]
    assert "sesame" not in job.payload
    expected = {"number": 7, "to": "kim@example.org", "phrase": "open sesame", "plan": "paid"}
    assert arguments(letter) == expected


def test_edited_arguments_make_it_ready_until_it_dies_again(lead, script):
    letter = invited()
    edit(lead, letter, queue="mail")
    assert preview().needs_choice
    edit(lead, letter, arguments={"plan": "paid"})
    assert preview().ready and DeadLetter.objects.get().is_fixed
    script.append(errors.InvalidInput())
    replay(lead)
    inline.drain()
    assert preview().needs_choice and not DeadLetter.objects.get().is_fixed


def test_an_edit_makes_older_previews_and_edits_stale(lead):
    letter = dead(n=1)
    plan, second = preview(), wanted(letter, arguments={"n": 3})
    edit(lead, letter, arguments={"n": 2})
    (left_out,) = starting.replay(plan.selection, user=lead, reason="go").left_out
    assert (left_out.cause, left_out.detail) == ("changed", "Edited by lead")
    with pytest.raises(BadEdit, match="Edited by lead"):
        editing.edit(second, user=lead, reason="again")
    assert arguments(letter) == {"n": 2}


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"arguments": {"number": 8}}, "idempotency key is made from it"),
        ({"arguments": {"phrase": "other"}}, "is a secret"),
        ({"arguments": {"to": "kim@@example.com"}}, "valid email"),
        ({"arguments": {"plan": 3}}, "Expected `str`"),
        ({"arguments": {"plan": {1}}}, "Unsupported type"),
        ({"arguments": {"colour": "red"}}, "no argument 'colour'"),
        ({"arguments": {"to": "k***@example.com"}}, "masked or cut part"),
        ({"arguments": {"plan": MASK}}, "masked or cut part"),
        ({"removed": ("to",)}, "missing a required argument"),
        ({"arguments": {"to": "s***@example.com", "number": 7}}, "Nothing was changed"),
        ({"queue": "nowhere"}, "It has: default, mail"),
        ({"overrides": {"timeout": float("nan")}}, "timeout"),
        ({"overrides": {"max_attempts": 0}}, "max_attempts"),
        ({"overrides": {"classify": "os.getcwd"}}, "Only the time-out"),
    ],
)
def test_a_bad_edit_is_refused_with_its_cause(lead, changes, problem):
    letter = invited()
    before = Job.objects.values().get()
    with pytest.raises(BadEdit, match=problem):
        edit(lead, letter, **changes)
    assert (Job.objects.values().get(), AuditEvent.objects.count()) == (before, 0)


def test_editable_names_the_arguments_but_never_frees_the_key(lead, settings):
    override(settings, invite, editable=["number", "phrase"])
    letter = invited()
    with pytest.raises(BadEdit, match="does not list it"):
        edit(lead, letter, arguments={"plan": "paid"})
    with pytest.raises(BadEdit, match="Changing number would change the idempotency key"):
        edit(lead, letter, arguments={"number": 8})
    changes = edit(lead, letter, arguments={"phrase": "abracadabra"})
    assert changes == [{"field": "phrase", "old": MASK, "new": MASK}]
    assert arguments(letter)["phrase"] == "abracadabra"
    assert "abracadabra" not in repr(Job.objects.values().get())


def test_a_key_function_is_asked_again_and_the_argument_at_fault_is_named(lead):
    letter = dead("fr", "old", task=by_function)
    for country in "de", None:
        with pytest.raises(BadEdit, match="Changing country would"):
            edit(lead, letter, arguments={"note": "new", "country": country})
    edit(lead, letter, arguments={"note": "new", "country": "FR"})
    assert arguments(letter) == {"country": "FR", "note": "new"}


@pytest.mark.parametrize("option", ["ordering_key", "concurrency_key"])
def test_an_edit_does_not_move_a_job_to_another_key_of_the_gate(lead, settings, option):
    letter = dead(account=1)
    override(settings, tasks.scripted, **{option: lambda account: account})
    with pytest.raises(BadEdit, match=option):
        edit(lead, letter, arguments={"account": 2})


def test_an_old_payload_is_upgraded_first_and_not_again(lead, settings, script):
    letter = dead(euros=2)
    upgrade = lambda named, version: {"cents": named["euros"] * 100}  # noqa: E731
    override(settings, tasks.scripted, version=2, upgrade=upgrade)
    changes = edit(lead, letter, arguments={"cents": 250})
    assert changes == [{"field": "cents", "old": 200, "new": 250}]
    script.append("done")
    replay(lead)
    inline.drain()
    assert (states(Job), arguments(letter)) == (["succeeded"], {"cents": 250})


def test_an_argument_that_the_task_no_longer_takes_can_be_removed(lead):
    letter = dead(7, task=tasks.keyed)
    Job.objects.update(payload='{"args":[7],"kwargs":{"gone":1},"names":["order_id"]}')
    changes = edit(lead, letter, removed=("gone",))
    assert changes == [{"field": "gone", "old": 1, "new": None, "kind": "removed"}]
    assert arguments(letter) == {"order_id": 7}


@pytest.mark.parametrize("damage", [{"task": "gone.task"}, {"secrets": "!x"}, {"version": 9}])
def test_a_job_that_cannot_be_loaded_cannot_be_edited(lead, damage):
    letter = invited()
    Job.objects.update(**damage)
    with pytest.raises(BadEdit, match="cannot be loaded"):
        edit(lead, letter, queue="mail")


def test_the_queue_time_out_and_attempts_apply_to_the_replay(lead, script):
    letter = dead()
    run = {"timeout": timedelta(minutes=10), "max_attempts": 2}
    assert edit(lead, letter, queue="mail", overrides=run) == [
        {"field": "(queue)", "old": "default", "new": "mail"},
        {"field": "(timeout)", "old": None, "new": 600, "kind": "added"},
        {"field": "(max_attempts)", "old": None, "new": 2, "kind": "added"},
    ]
    edit(lead, letter, overrides={"timeout": None})
    assert Job.objects.get().overrides == '{"max_attempts": 2}'
    assert DeadLetter.objects.get().queue == "mail"
    script[:] = [errors.Transient()] * 5
    replay(lead)
    inline.drain()
    job = Job.objects.get()
    assert (job.queue, job.attempts, job.overrides, job.original_payload) == ("mail", 3, "", "")


def test_only_an_open_dead_letter_is_edited_and_only_with_the_permission_and_a_reason(lead):
    letter = dead(n=1)
    with pytest.raises(PermissionDenied):
        edit(person(), letter, arguments={"n": 2})
    with pytest.raises(BadReason):
        editing.edit(wanted(letter, arguments={"n": 2}), user=lead, reason=" ")
    replay(lead)
    with pytest.raises(BadEdit, match="Only an open"):
        edit(lead, letter, arguments={"n": 2})


def test_nothing_is_edited_if_the_audit_entry_cannot_be_written(lead, monkeypatch):
    letter = dead(n=1)
    monkeypatch.setattr(audit, "record", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        edit(lead, letter, arguments={"n": 2})
    assert arguments(letter) == {"n": 1}


def test_values_that_no_json_column_holds_are_still_audited(lead):
    letter = dead(a="\0", b="\ud800", c=float("inf"))
    changes = edit(lead, letter, arguments={"a": 1, "b": True, "c": "é"})
    assert [change["old"] for change in changes] == ['"\\u0000"', '"\\ud800"', "Infinity"]


# Masks


def test_what_is_masked_or_cut_inside_a_value_stays_and_the_diff_names_the_path(lead):
    rows = [{"id": n, "to": f"user{n}@example.com"} for n in range(2000)]
    order = {"password": "hunter2", "city": "Prais", "text": "x " * 50_000, "rows": rows}
    letter = dead(order=order)
    shown = editing.draft(letter).shown("order")
    assert len(str(shown)) < 20_000
    shown["city"] = "Paris"
    del shown["rows"][1]
    assert edit(lead, letter, arguments={"order": shown}) == [
        {"field": "order.city", "old": "Prais", "new": "Paris"},
        {"field": "order.rows[1:2]", "old": [{"id": 1, "to": "u***@example.com"}], "new": []},
    ]
    assert arguments(letter)["order"] == order | {"city": "Paris", "rows": rows[:1] + rows[2:]}


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ([["Authorization", "hunter2hunter2"]], [["Note", MASK]]),
        ({"password": "hunter2", "hint": "hunter2"}, {"password": "other", "hint": MASK}),
    ],
)
def test_an_edit_cannot_uncover_a_secret(lead, stored, typed):
    with pytest.raises(BadEdit, match="would show a secret"):
        edit(lead, dead(value=stored), arguments={"value": typed})


A, B = "ann@example.com", "amy@example.com"
BOTH = "a***@example.com"


def restore(stored, typed):
    return masks.restore(stored, Redactor().value(stored, 1000), typed, Redactor())


@pytest.mark.parametrize(
    ("stored", "typed", "restored"),
    [
        ("alex@@example.com", "a***@example.com", "alex@example.com"),
        ("https://u:hunter2@a.test/", f"https://{MASK}@a.test/v2", "https://u:hunter2@a.test/v2"),
        ([A, B], [BOTH, BOTH, "new"], [A, B, "new"]),
        ([A, B], ["new", BOTH], ["new", B]),
        ([A, "bo@example.com"], ["b***@example.com", BOTH], ["bo@example.com", A]),
        ([{"token": "t1", "n": 1}], [{"token": MASK, "n": 2}], [{"token": "t1", "n": 2}]),
        ({A: 1, B: 2}, {f"{BOTH} (2)": 3}, {B: 3}),
        ({"n": 1}, {"n": True}, {"n": True}),
        (f"say {MASK}", f"shout {MASK}", f"shout {MASK}"),
    ],
)
def test_a_mask_that_was_left_alone_stands_for_its_value(stored, typed, restored):
    assert repr(restore(stored, typed)) == repr(restored)


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ([A, B], [BOTH]),
        (A, "a***"),
        (A, "b***@example.com"),
        (f"{A}, {B}", f"{BOTH}; {BOTH}"),
        ({"token": "t1"}, {"note": MASK}),
        ({"token": "t1"}, {"token": f"{MASK}!"}),
        ("https://u:hunter2@a.test/", MASK),
        ("x " * 1000, "y [...cut...] x"),
    ],
)
def test_a_mask_that_was_changed_moved_or_cannot_be_told_apart_is_refused(stored, typed):
    with pytest.raises(masks.TouchedMask):
        restore(stored, typed)


VALUES = st.recursive(
    st.sampled_from([A, B, "x " * 600, 1, None]),
    lambda inner: (
        st.lists(inner, max_size=30) | st.dictionaries(st.sampled_from([A, B, "token", "n"]), inner)
    ),
)


@given(st.lists(VALUES, max_size=4), st.dictionaries(st.text("abc"), VALUES, max_size=40))
def test_adding_to_a_redacted_value_changes_nothing_else(items, named):
    assert restore(items, [*Redactor().value(items, 1000), "new"]) == [*items, "new"]
    assert restore(named, {**Redactor().value(named, 1000), "new": 1}) == {**named, "new": 1}
