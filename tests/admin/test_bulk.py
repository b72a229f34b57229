"""A large selection is confirmed at once, and the workers carry it out in batches."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection
from django.db.models import F

from django_deadletter import console
from django_deadletter.models import AuditEvent, DeadLetter, Effect, Job, Replay, Tag
from django_deadletter.services.bulk import batches, decisions
from django_deadletter.services.replay import driver
from django_deadletter.store import audit
from django_deadletter.testing import run_jobs
from tests.admin.test_guarantees import BULK, last_form, subject
from tests.support.forms import address_of, form_on, told
from tests.support.letters import dead, for_all, many_dead, person, replay, states, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script", "lead")


@pytest.fixture(autouse=True)
def in_twos(monkeypatch):
    monkeypatch.setattr(decisions, "BATCH", 2)


def form_for(client, action, query=""):
    address = for_all(action) + query
    return last_form(client, f"deadletter_{action}", client.get(address), address)


def to_the_end():
    while batches.advance():
        pass


def subjects(action):
    entry = AuditEvent.objects.get(actor="lead", action=action)
    return sorted(entry.subjects.values_list("letter_id", flat=True))


def ids():
    return list(DeadLetter.objects.order_by("pk").values_list("pk", flat=True))


@pytest.mark.parametrize("name", [name for name in BULK if name.startswith("deadletter")])
def test_every_bulk_action_goes_on_in_the_background_for_exactly_what_was_shown(client, name):
    action, shown = name.removeprefix("deadletter_"), [subject(name) for _ in range(3)]
    form = form_for(client, action, "&state=all")
    subject(name)
    before = states(DeadLetter), states(Effect)

    page, again = form.send(client), form.send(client)
    assert (states(DeadLetter), states(Effect), subjects(action)) == (*before, [])
    assert address_of(page) == address_of(again)
    assert "0 of 3 are done" in page.text
    assert "No worker is running" in page.text

    assert driver.drive() == 2
    assert "2 of 3 are done" in client.get(address_of(page)).text
    for listing in "deadletter_changelist", "deadletter_overview", "auditevent_changelist":
        assert "2 of 3 so far" in client.get(url(listing)).text

    assert driver.drive() == 1
    assert subjects(action) == shown
    model, was = (Effect, before[1]) if action == "settle" else (DeadLetter, before[0])
    now = {"replay": "replaying", "dismiss": "dismissed", "resolve": "resolved"}
    now |= {"reopen": "open", "settle": "done"}
    assert states(model) == [now[action]] * 3 + was[3:]
    assert "so far" not in client.get(url("deadletter_changelist")).text


def test_an_answer_about_a_renamed_effect_goes_on_in_the_background(client):
    letters = [subject("deadletter_renamed") for _ in range(3)]
    page = client.get(url("deadletter_renamed", letters[0]))
    form = form_on(page, address_of(page))
    assert "0 of 3 are done" in form.send(client, selection=page.context["scopes"][3]).text
    to_the_end()
    assert subjects("settle") == letters
    assert not Effect.objects.exclude(successor="").exists()


def test_what_changes_before_its_turn_is_left_out_and_named(client):
    many_dead(4)
    first, resolved, gone, last = ids()
    page = form_for(client, "dismiss").send(client)
    console.resolve([resolved], user=person("kim"), reason="paid by hand")
    DeadLetter.objects.filter(pk=gone).delete()
    to_the_end()

    assert subjects("dismiss") == [first, last]
    assert states(DeadLetter) == ["dismissed", "resolved", "dismissed"]
    text = client.get(address_of(page)).text
    assert "Dismissed (2 of 4)" in text
    assert f"2 \N{MULTIPLICATION SIGN} {tasks.scripted.module_path}" in text
    assert "1 left out: It has changed since the preview" in text
    assert "1 left out: It no longer exists" in text
    assert url("deadletter_change", resolved) in text


def test_a_crash_within_a_batch_loses_nothing_and_repeats_nothing(client, monkeypatch):
    many_dead(5)
    form_for(client, "dismiss").send(client)
    batches.advance()
    with monkeypatch.context() as patch:
        patch.setattr(batches, "_note", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            batches.advance()
    assert (states(DeadLetter).count("dismissed"), subjects("dismiss")) == (2, ids()[:2])
    to_the_end()
    assert (states(DeadLetter), subjects("dismiss")) == (["dismissed"] * 5, ids())


def test_workers_that_race_do_each_batch_once(transactional_db, client):
    def work(_number):
        with closing(connection):
            while decisions.unfinished().exists():
                driver.drive()

    many_dead(21)
    form_for(client, "replay").send(client)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert (subjects("replay"), Replay.objects.get().items.count()) == (ids(), 21)
    assert states(Replay) == ["running"]


def test_a_burst_worker_finishes_a_decision(workers, client):
    many_dead(3)
    form_for(client, "resolve").send(client)
    workers.burst()
    assert (states(DeadLetter), subjects("resolve")) == (["resolved"] * 3, ids())


def test_reaping_finishes_a_decision(client, deadletter):
    many_dead(5)
    form_for(client, "dismiss").send(client)
    assert deadletter("reap", "--json")[1]["replayed"] == 5


def test_a_replay_runs_nothing_and_cannot_be_approved_until_it_is_prepared(client, policy):
    policy(needs_approval=True)
    many_dead(3)
    form_for(client, "replay").send(client)
    driver.drive()
    made, approver = Replay.objects.get(), person("kim", "supervisors")
    with pytest.raises(ValueError, match="Being prepared"):
        console.approve(made.pk, user=approver, reason="checked")
    assert (run_jobs(), states(Replay)) == ([], ["awaiting_approval"])

    client.force_login(approver)
    tasks.script[:] = [None] * 3
    client.post(url("replay_approve", made.pk), {"reason": "checked"})
    assert states(Replay) == ["running"]
    assert (len(run_jobs()), states(DeadLetter)) == (3, ["resolved"] * 3)
    assert AuditEvent.objects.get(action="approve").subjects.count() == 3


@pytest.mark.parametrize("passes", [0, 1, 2, 3])
def test_a_replay_can_be_cancelled_at_any_point_of_its_preparation(client, passes):
    many_dead(5)
    page = form_for(client, "replay").send(client)
    for _ in range(passes):
        driver.drive()
    cancel = url("replay_cancel", Replay.objects.get().pk)
    assert "Cancelled" in told(form_on(client.get(address_of(page)), cancel).send(client))
    assert (run_jobs(), states(DeadLetter), states(Replay)) == ([], ["open"] * 5, ["cancelled"])
    assert subjects("cancel_replay") == subjects("replay") == ids()[: 2 * passes]
    assert not decisions.unfinished().exists()


@pytest.mark.parametrize("change", ["a dead letter", "the policy"])
def test_a_large_replay_that_has_changed_since_its_last_page_asks_again(client, policy, change):
    many_dead(4)
    form = form_for(client, "replay")
    if change == "the policy":
        policy(side_effects=["charges a card"])
    else:
        DeadLetter.objects.filter(pk=ids()[0]).update(revision=F("revision") + 1)
    assert "things have changed since you looked" in form.send(client).text
    assert not Replay.objects.exists()


@pytest.mark.parametrize(("force", "taken"), [("", [0, 2]), ("1", [0, 1, 2])])
def test_a_large_replay_takes_only_the_risks_that_were_accepted(client, force, taken):
    dead(), dead(error=ValueError()), dead(), dead(1, task=tasks.keyed)
    first = form_on(client.get(for_all("replay")), for_all("replay"))
    form_on(first.send(client, force=force), for_all("replay")).send(client)
    tasks.keyed.enqueue(1)
    to_the_end()
    assert subjects("replay") == [ids()[n] for n in taken]
    page = client.get(url("replay_change", Replay.objects.get().pk))
    assert "1 left out: An unfinished job has its key" in page.text


def only_mine(user, action):
    return {"tags": ["mine"]} if user.username != "lead" else None


@pytest.mark.parametrize("action", ["dismiss", "replay"])
def test_an_unfinished_decision_shows_to_a_narrowed_user_only_if_it_is_theirs(
    client, settings, action
):
    many_dead(7)
    Tag.objects.bulk_create(Tag(job=job, name="mine") for job in Job.objects.order_by("pk")[:6])
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_mine"}
    page = form_for(client, action).send(client)
    batches.advance()

    client.force_login(person("sam"))
    assert client.get(address_of(page)).status_code == 404
    assert "so far" not in client.get(url("deadletter_changelist")).text
    own = form_on(client.get(for_all("resolve")), for_all("resolve")).send(client)
    assert "0 of 4 are done" in own.text


def test_commands_and_python_do_all_of_it_before_they_return(lead):
    many_dead(3)
    assert console.dismiss(DeadLetter.objects.all(), user=lead, reason="obsolete") == ids()
    assert console.reopen(DeadLetter.objects.all(), user=lead, reason="a mistake") == ids()
    assert replay(lead).replay.state == "running"
    assert not any(entry.bulk for entry in audit.with_replays(AuditEvent.objects.all()))
