"""Undoing a dead job's effects, and what that stops afterwards."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from django.core.exceptions import PermissionDenied
from django.db import connection
from django.db.models.functions import Now

from django_deadletter import console, effect, errors, task
from django_deadletter.models import Attempt, AuditEvent, DeadLetter, Effect, Job, Key
from django_deadletter.services import erasure, job_controls
from django_deadletter.services.undo import undoing
from django_deadletter.store import retention
from django_deadletter.testing import run_jobs
from tests.support import doubts, flows, inline, undos
from tests.support.flows import DAY
from tests.support.forms import form_on, told
from tests.support.letters import dead, person, url
from tests.support.undos import BROKEN, UNDONE, half_done, refund, release, with_key

ALL = [("release", "fish"), ("release", "12A"), ("refund", {"id": "ch_1"})]


@pytest.fixture(autouse=True)
def _clean(flow, script):
    UNDONE.clear(), BROKEN.clear()


def undo(user, *letters):
    return console.undo([letter.pk for letter in letters], user=user, reason="it cannot ship")


def undo_jobs():
    return Job.objects.filter(task__contains=".undos.").order_by("pk")


def cause(letter):
    return undoing.preview(DeadLetter.objects.filter(pk=letter.pk))[0].verdict.cause


def test_effects_are_undone_last_first_each_after_the_one_before(lead):
    letter = half_done()
    assert undo(lead, letter) == [letter.pk]
    for count in 1, 2, 3:
        inline.run_once()
        assert ALL[:count] == UNDONE
    entry = AuditEvent.objects.get()
    assert (entry.action, entry.reason, entry.count) == ("undo", "it cannot ship", 1)
    assert (DeadLetter.objects.get().state, undo(lead, letter)) == ("dismissed", [])


def test_an_effect_that_was_refused_at_first_is_undone_by_when_it_happened(lead):
    def refuse(key):
        raise errors.Transient(performed=False)

    def handler(n):
        with pytest.raises(errors.Transient):
            effect("seat", refuse, undo=release)
        effect("meal", lambda key: "fish", undo=release)
        Effect.objects.update(started_at="2020-01-01T00:00Z")
        effect("seat", lambda key: "12A", undo=release)
        effect("never", refuse, undo=release)

    flows.BODIES["parent"] = handler
    flows.parent.enqueue()
    inline.run_once()
    run_jobs()
    undo(lead, DeadLetter.objects.get())
    run_jobs()
    assert UNDONE == [("release", "12A"), ("release", "fish")]


def test_a_dead_undo_job_holds_the_rest_until_it_is_replayed(lead):
    BROKEN.add("release")
    undo(lead, half_done())
    run_jobs(advance=30 * DAY)
    assert [job.state for job in undo_jobs()] == ["dead", "waiting", "waiting"]
    BROKEN.clear()
    stuck = console.preview(DeadLetter.objects.filter(state="open"), user=lead)
    console.replay(stuck, user=lead, reason="mended", force=True)
    run_jobs()
    assert UNDONE == ALL


def test_cancelling_an_undo_job_in_the_middle_lets_none_jump_the_line(lead):
    undo(lead, half_done())
    job_controls.cancel(undo_jobs()[1], user=lead, reason="released by hand")
    assert [job.state for job in undo_jobs()] == ["queued", "cancelled", "waiting"]
    run_jobs()
    assert [ALL[0], ALL[2]] == UNDONE


@pytest.mark.parametrize("make", [half_done, with_key])
def test_what_is_undone_is_never_replayed_or_undone_again(lead, client, make):
    undo(lead, letter := make())
    assert "can never be replayed" in client.get(url("deadletter_change", letter.pk)).text
    console.reopen([letter.pk], user=lead, reason="by mistake")
    assert console.preview([letter.pk], user=lead).blocked == {letter.pk: "undone"}
    assert "Its work has been undone" in client.get(url("deadletter_change", letter.pk)).text
    with pytest.raises(ValueError, match="has been undone"):
        undo(lead, letter)
    assert undo_jobs().count() == 3


@pytest.mark.parametrize("forgotten", ["", "before", "by erasure"])
def test_a_new_job_with_the_key_dies_before_its_handler_runs(lead, forgotten):
    letter = with_key()
    if forgotten == "before":
        Key.objects.update(arguments="")
    undo(lead, letter)
    run_jobs()
    if forgotten == "by erasure":
        erasure.erase(letter.job_id, user=lead, reason="a request")
    later = with_key(UNDONE.append)
    assert (later.category, later.reason) == ("key_conflict", "the work under its key was undone")
    assert (console.preview([later.pk], user=lead).blocked, UNDONE) == ({later.pk: "undone"}, ALL)


def test_dead_letters_with_one_key_share_their_undo_jobs(lead):
    first, second = with_key(), with_key()
    assert (undo(lead, first, second), undo_jobs().count()) == ([second.pk], 3)
    assert console.preview([first.pk], user=lead).blocked == {first.pk: "undone"}


def test_requests_at_the_same_moment_make_one_undo_job_for_each_effect(transactional_db):
    letters, user, ready = [with_key(), with_key()] * 2, person(), threading.Barrier(4)

    def request(letter):
        with closing(connection):
            found = undoing.preview(DeadLetter.objects.filter(pk=letter.pk))
            ready.wait(60)
            return undoing.undo(undoing.plan_of(found).selection, user=user, reason="x").done

    with ThreadPoolExecutor(4) as pool:
        assert sum(map(len, pool.map(request, letters))) == 1
    assert undo_jobs().count() == 3


def test_another_job_with_the_key_blocks_it(lead):
    letter = with_key()
    flows.BODIES["keyed"] = lambda n: None
    flows.keyed.enqueue(7)
    assert cause(letter) == "key_in_use"
    run_jobs()
    with pytest.raises(ValueError, match=r"succeeded with its key \(Job"):
        undo(lead, letter)


def test_a_doubt_is_settled_first_and_a_missing_result_supplied(lead):
    letter = doubts.run(lambda: effect("charge", doubts.time_out, undo=refund))
    with pytest.raises(ValueError, match="settle 'charge' first"):
        undo(lead, letter)
    answer = {"happened": True, "user": lead, "reason": "it is there"}
    console.settle([letter.pk], "charge", **answer)
    assert cause(letter) == "result_missing"
    console.settle([letter.pk], "charge", result={"id": "ch_2"}, **answer)
    undo(lead, letter)
    run_jobs()
    assert UNDONE == [("refund", {"id": "ch_2"})]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"undo": "shop.gone.refund"}, r"cannot be loaded \(Effect 'charge': shop.gone.refund"),
        ({"result": "[1]"}, "cannot take its effect's result .Effect 'charge'"),
        ({"state": "started", "can_settle_itself": True}, "in doubt"),
    ],
)
def test_one_effect_that_cannot_be_undone_stops_all_and_says_why(lead, change, why):
    letter = half_done()
    Effect.objects.filter(name="charge").update(**change)
    with pytest.raises(ValueError, match=why):
        undo(lead, letter)
    assert (DeadLetter.objects.get().state, undo_jobs().count()) == ("open", 0)


def test_the_preview_does_not_say_what_a_replay_would_do(lead, client):
    letter = with_key()
    for page, is_said in ("deadletter_change", True), ("deadletter_undo", False):
        text = client.get(url(page, letter.pk)).text
        assert ("a replay skips it" in text, "If it runs again" in text) == (is_said, is_said)


def test_with_nothing_to_undo_it_is_not_offered(lead, client):
    letter = dead()
    assert cause(letter) == "nothing_to_undo"
    assert "Undo and close" not in client.get(url("deadletter_change", letter.pk)).text


def test_an_effect_that_came_after_the_preview_is_not_undone_unseen(lead):
    letter = with_key()
    shown = undoing.plan_of(undoing.preview(DeadLetter.objects.all())).selection
    with_key(lambda n: [effect("extra", lambda key: "x", undo=release), undos.order()])
    receipt = undoing.undo(shown, user=lead, reason="x")
    assert [(v.letter, v.cause) for v in receipt.left_out] == [(letter.pk, "changed")]


@task(secret_args=["card"])
def pay(card):
    effect("charge", lambda key: {"with": card, "client_secret": "cs_98765"}, undo=refund)
    effect("seat", lambda key: "held under cs_98765", undo=release)
    raise errors.InvalidInput


def test_undo_jobs_inherit_the_secrets_and_the_metadata(lead):
    pay.enqueue("open sesame")
    run_jobs()
    Job.objects.update(metadata='{"tenant": "acme"}')
    undo(lead, DeadLetter.objects.get())
    stored = str(list(undo_jobs().values()))
    assert ("sesame" in stored, "cs_98765" in stored, stored.count("acme")) == (False, False, 2)
    run_jobs()
    assert UNDONE[1] == ("refund", {"with": "open sesame", "client_secret": "cs_98765"})


def test_it_takes_the_permission_of_a_replay_and_a_reason():
    letters = half_done(), half_done()
    single = person("single", "viewers", ["replay_deadletter"])
    for user, chosen in (person("viewer", "viewers"), letters[:1]), (single, letters):
        with pytest.raises(PermissionDenied):
            undo(user, *chosen)
    with pytest.raises(ValueError, match="Give a reason"):
        console.undo([letters[0].pk], user=single, reason=" ")
    assert undo(single, letters[0]) == [letters[0].pk]


def test_a_task_that_needs_approval_takes_a_second_person_who_may_approve(lead, policy):
    policy(needs_approval=True)
    letter, second = half_done(), person("second", "supervisors")
    assert [undo(user, letter) for user in (lead, lead)] == [[], []]
    # A request does not outlive a change.
    console.dismiss([letter.pk], user=lead, reason="x")
    console.reopen([letter.pk], user=lead, reason="x")
    assert [undo(user, letter) for user in (second, person())] == [[], []]
    assert (undo_jobs().count(), AuditEvent.objects.filter(action="note").count()) == (0, 3)
    assert undo(lead, letter) == [letter.pk]


def test_in_the_admin_one_person_asks_and_another_approves(lead, client, policy):
    policy(needs_approval=True)
    address = url("deadletter_undo", half_done().pk)
    page = client.get(address)
    assert page.text.index("1. meal") < page.text.index("3. charge") < page.text.index("What stays")
    assert "second person" in told(form_on(page, address).send(client))
    assert form_on(client.get(address), address) is None
    client.force_login(person("second", "supervisors"))
    assert "Its undo jobs, in order" in form_on(client.get(address), address).send(client).text


def test_the_command_previews_and_then_undoes(deadletter):
    letter, other = half_done(), dead()
    code, text = deadletter("undo", "--all")
    assert (code, undo_jobs().count()) == (0, 0)
    assert "mail: stays" in text and f"dead letter {other.pk}: None of the effects" in text
    decision = "--yes", "--as", "operator", "--reason", "x", "--json"
    code, data = deadletter("undo", letter.pk, other.pk, *decision)
    assert (code, data["undone"], undo_jobs().count()) == (3, 1, 3)


def test_the_mark_outlives_the_job_and_the_line_outlives_its_first_jobs(lead):
    def prune():
        long_ago = "2020-01-01T00:00Z"
        Job.objects.exclude(finished_at=None).update(finished_at=long_ago)
        DeadLetter.objects.update(state_changed_at=long_ago)
        Key.objects.update(used_at=long_ago)
        return [retention.prune_batch(rule) for rule in retention.RULES]

    letter = with_key()
    Effect.objects.update(state_changed_at="2020-01-01T00:00Z")
    undo(lead, letter)
    inline.run_once()
    prune()
    assert Job.objects.count() == 2
    run_jobs()
    prune()
    assert (UNDONE, with_key().category) == (ALL, "key_conflict")


def test_a_replay_from_python_says_that_the_work_was_undone(lead):
    letter = half_done()
    undo(lead, letter)
    console.reopen([letter.pk], user=lead, reason="a mistake")
    previewed = console.preview([letter.pk], user=lead)
    with pytest.raises(ValueError, match="Its work has been undone"):
        console.replay(previewed, user=lead, reason="a mistake", force=True)


def test_an_undo_task_with_options_that_would_be_lost_is_refused_before_the_effect():
    doubts.run(lambda: effect("charge", lambda key: 1, undo=refund.using(priority=7)))
    assert ".using(priority=...) would be lost" in Attempt.objects.get().message
    assert not Effect.objects.exists()


def test_a_key_stays_undone_for_as_long_as_an_undo_job_may_run(lead):
    BROKEN.add("release")
    undo(lead, with_key())
    run_jobs()
    long_ago = Now() - timedelta(days=400)
    Job.objects.exclude(finished_at=None).update(finished_at=long_ago)
    Key.objects.update(used_at=long_ago)
    for model in DeadLetter, Effect:
        model.objects.update(state_changed_at=long_ago)
    for rule in retention.RULES:
        retention.prune_batch(rule)
    assert set(Job.objects.all()) == set(undo_jobs())
    assert Effect.objects.exclude(undo_job=None).count() == 3
    assert with_key().category == "key_conflict"
