"""
What every action of the console guarantees.

The actions are read from the admin, and their forms are filled in from their pages. So a new one
is tested as it is, and needs a line in `subject` only if an ordinary row will not do.
"""

import html
import json
import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from urllib.parse import urlencode

import pytest
from django.contrib import admin
from django.contrib.auth.models import User
from django.db import connection, connections, transaction
from django.db.models import F
from django.http import QueryDict
from django.test import Client
from django.utils import timezone

from django_deadletter import effect, schedules
from django_deadletter.admin.actions.base import ConsoleAction
from django_deadletter.admin.actions.scope import ScopedAction
from django_deadletter.models import AuditEvent, DeadLetter, Effect, Job, Key, Replay, Schedule
from django_deadletter.services import dismissing, pausing
from django_deadletter.store import submissions
from tests.support import doubts, inline, undos
from tests.support.forms import address_of, form_on, told
from tests.support.letters import dead, person, preview, replay, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script", "schedulable")

ACTIONS = {
    f"{page.opts.model_name}_{action.name}": action
    for page in admin.site._registry.values()
    for action in getattr(page, "console_actions", ())
}
BULK = [name for name, action in ACTIONS.items() if issubclass(action, ScopedAction)]
every_action = pytest.mark.parametrize("name", ACTIONS)
# What has to be typed besides the fields that a form requires.
TYPED = {
    "deadletter_edit": {"value.n": "2"},
    "deadletter_correct": {"result": "{}"},
    "schedule_new": {"name": "new", "cron": "@daily"},
}
# Stopping a replay is safe whatever has happened to it, so nothing may slow that down.
NEVER_ASK = {"replay_pause", "replay_cancel"}


@pytest.fixture
def schedulable(settings, policy):
    given = getattr(settings, "DEADLETTER", {})
    settings.DEADLETTER = given | {"SCHEDULABLE_TASKS": [tasks.scripted.module_path]}


def other():
    return User.objects.get_or_create(username="kim", is_superuser=True)[0]


def subject(name):
    """Make a row that the action can be done to, and return its id."""
    model, _, action = name.partition("_")
    if model == "job":
        return int(tasks.echo.using(run_after=timezone.now() + timedelta(days=1)).enqueue().id)
    if model == "replay":
        made = replay(other(), dead(), dead()).replay
        state = {"approve": "awaiting_approval", "resume": "paused"}.get(action, "running")
        Replay.objects.filter(pk=made.pk).update(state=state)
        return made.pk
    if model == "pause":
        pausing.pause(Key.Kind.QUEUE_PAUSE, "mail", user=other(), reason="a migration")
        return Key.objects.get(task="mail").pk
    if model == "schedule":
        schedules.set(name, tasks.scripted, cron="@daily")
        Schedule.objects.filter(name=name).update(is_on=action != "switch_on")
        return Schedule.objects.get(name=name).pk
    # A job that an earlier action queued would be run in place of the new one.
    Job.objects.filter(state="queued").update(priority=-100)
    if action == "settle":
        return doubts.in_doubt().pk
    if action == "undo":
        return undos.half_done().pk
    if action == "supply_event":
        return undos.expired(f"paid:{Job.objects.count()}").pk
    if action == "correct":
        return doubts.run(lambda: effect("charge", lambda key: object())["id"]).pk
    if action == "renamed":
        letter = doubts.in_doubt(name="old")
        DeadLetter.objects.filter(pk=letter.pk).update(category="effect_changed")
        Effect.objects.filter(name="old").update(
            named_by=json.dumps({"literal": ["old"], "site": "gone:gone"}),
            successor=json.dumps({"name": "new", "name_digest": "new", "named_by": ""}),
        )
        return letter.pk
    letter = dead(n=1)
    if action == "reopen":
        dismissing.dismiss(preview(letter).selection, user=other(), reason="obsolete")
    return letter.pk


def address_for(name):
    if name == "pause_new":
        return f"{url(name)}?what=task:{tasks.flows.module_path}"
    return url(name) if name == "schedule_new" else url(name, subject(name))


def change_the_subject(name):
    if name.startswith("pause"):
        what = (Key.Kind.QUEUE_PAUSE, "mail")
        what = (Key.Kind.TASK_PAUSE, tasks.flows.module_path) if name == "pause_new" else what
        pausing.pause(*what, user=other(), reason="another incident")
    if name.startswith("schedule"):
        schedules.set("new" if name == "schedule_new" else name, tasks.scripted, every=60)
    DeadLetter.objects.update(revision=F("revision") + 1)
    Effect.objects.update(starts=F("starts") + 1)
    if name.startswith("job"):
        Job.objects.update(state="queued")
        inline.claim()
    Replay.objects.update(state_changed_at=timezone.now() + timedelta(seconds=1))


def entries():
    return AuditEvent.objects.filter(actor="lead").count()


def acted_on(name):
    column = "job_id" if name.startswith("job") else "letter_id"
    return sorted(AuditEvent.objects.get(actor="lead").subjects.values_list(column, flat=True))


def list_of(name):
    return url(f"{name.partition('_')[0]}_changelist")


def last_form(client, name, page, address=None):
    """Go through an action's pages, and return the form that would carry it out."""
    address, before = address or address_of(page), entries()
    for _page in range(3):
        form = form_on(page, address)
        form.fields |= {k: v for k, v in TYPED.get(name, {}).items() if k in form.fields}
        with transaction.atomic():
            page = form.send(client)
            is_last = entries() > before
            transaction.set_rollback(True)
        if is_last:
            return form
    raise AssertionError(f"{name} was never carried out")


def ready(client, name, query=""):
    address = address_for(name) + query
    return last_form(client, name, client.get(address, follow=True), address)


def says_done(page):
    levels = {message.level_tag for message in page.context["messages"]}
    return levels == {"success"} or (not levels and "Hide them again" in page.text)


def test_no_action_escapes_these_tests(client, lead, monkeypatch):
    def declared(kind):
        below = {each for child in kind.__subclasses__() for each in declared(child)}
        return below | {kind} if "name" in vars(kind) else below

    assert declared(ConsoleAction) == set(ACTIONS.values())

    # An action that a project adds to its whole site would get the rows unredacted.
    called = []
    monkeypatch.setitem(admin.site._actions, "dump", lambda *arguments: called.append(arguments))
    letter = dead()
    for name, pk in ("deadletter", letter.pk), ("job", letter.job_id):
        page = client.post(list_of(name), {"action": "dump", "_selected_action": pk, "index": 0})
        assert (called, 'value="dump"' in page.text) == ([], False)


@every_action
def test_a_double_click_acts_once_and_both_answers_say_that_it_was_done(client, lead, name):
    form = ready(client, name)
    first, second = form.send(client), form.send(client)
    assert (says_done(first), says_done(second), entries()) == (True, True, 1)
    assert "by lead" in told(second)
    assert address_of(first) == address_of(second)


def test_two_requests_at_once_act_once(transactional_db, client, lead, monkeypatch):
    both_have_looked, carrying_out = threading.Barrier(2), submissions.carrying_out

    def together(submission):
        both_have_looked.wait(60)
        return carrying_out(submission)

    def send(form):
        (twin := Client()).cookies["sessionid"] = client.cookies["sessionid"].value
        try:
            return twin.post(form.address, form.fields)
        finally:
            connections.close_all()

    for name in ACTIONS:
        form, before = ready(client, name), entries()
        with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
            patch.setattr(submissions, "carrying_out", together)
            answers = list(pool.map(send, [form] * 2))
        said = [list(answer.wsgi_request._messages) for answer in answers]
        assert {message.level_tag for each in said for message in each} == {"success"}, name
        assert sum("acted once" in str(message) for each in said for message in each) == 1, name
        assert len({answer.get("Location") for answer in answers}) == 1, name
        assert entries() == before + 1, name


@pytest.mark.parametrize("name", [name for name in ACTIONS if name not in NEVER_ASK])
def test_a_form_whose_subject_has_changed_does_nothing_and_says_so(client, lead, name):
    form = ready(client, name)
    change_the_subject(name)
    answer = form.send(client)
    assert entries() == 0
    assert any(words in answer.text for words in ("changed", "left out", "not waiting", "exists"))


@every_action
def test_a_login_leads_back_to_the_same_subject(client, lead, name):
    if name in BULK:
        subject(name)
    form = ready(client, name)
    client.logout()
    login = address_of(form.send(client))
    page = client.post(login, {"username": "lead", "password": "password"} | next_of(login))
    assert (page.url, entries()) == (form.address, 0)

    last_form(client, name, client.get(page.url, follow=True), form.address).send(client)
    if name in BULK:
        assert len(acted_on(name)) == 1


def next_of(login):
    return {"next": QueryDict(login.partition("?")[2])["next"]}


@pytest.mark.parametrize("name", BULK)
@pytest.mark.parametrize("chosen", ["ticked", "all that match"])
def test_a_choice_in_the_list_keeps_its_scope_and_leads_back_to_the_list(
    client, lead, name, chosen
):
    rows = [subject(name) for _ in range(3)]
    for model in Job, DeadLetter:
        model.objects.filter(pk__in=rows[:2]).update(queue="mail")
    filtered = list_of(name) + "?queue=mail" + "&state=all" * name.startswith("dead")
    choice = {"action": ACTIONS[name].name, "_selected_action": rows[:1]}
    choice["select_across"] = int(chosen != "ticked")
    page = client.post(filtered, choice, follow=True)
    assert f'dl-quiet" href="{html.escape(filtered)}">' in page.text
    if chosen == "ticked":
        # The list's filters never stand in for the ticked rows.
        unscoped = re.sub("scope=[^&]*", "", address_of(page))
        assert client.get(unscoped).url == filtered

    answer = last_form(client, name, page).send(client)

    assert acted_on(name) == rows[: 1 if chosen == "ticked" else 2]
    if address_of(answer) != filtered:
        # A page that follows the workers reloads itself.
        assert f'href="{html.escape(filtered)}">Back to' in client.get(address_of(answer)).text


@pytest.mark.parametrize("name", BULK)
def test_an_address_that_names_no_rows_offers_none(client, lead, name):
    subject(name)
    for query in "", "?scope=", "?fingerprint=", "?q=+&o=1&p=2", "?scope=1,x":
        answer = client.get(url(name) + query)
        assert answer.url.partition("?")[0] == list_of(name)


@pytest.mark.parametrize(
    "name", [n for n in ACTIONS if not n.startswith(("pause", "schedule_del"))]
)
def test_an_action_on_one_row_keeps_the_way_back_to_the_filtered_list(client, lead, name):
    kept = "?" + urlencode({"_changelist_filters": "task=x&p=2"})
    answer = ready(client, name, kept).send(client)
    filtered = list_of(name) + "?task=x&amp;p=2"
    assert f'href="{filtered}">Back to the list' in answer.text


@every_action
def test_someone_who_may_not_is_told_who_may(client, lead, name):
    form = ready(client, name)
    User.objects.filter(pk=person("gone", "supervisors").pk).update(is_active=False)
    client.force_login(person("viewer", "viewers"))
    answer = form.send(client)
    assert (answer.status_code, answer.context["people"]) == (403, ["lead"])
    assert "Dead letter supervisors" in answer.text


@pytest.mark.sqlite
def test_a_busy_database_gets_a_message_and_the_form_can_be_sent_again(
    transactional_db, client, lead
):
    connection.cursor().execute("PRAGMA busy_timeout = 0")
    with closing(connection), closing(sqlite3.connect(connection.settings_dict["NAME"])) as writer:
        for name in ACTIONS:
            form, before = ready(client, name), entries()
            writer.execute("BEGIN IMMEDIATE")
            busy = form.send(client)
            writer.rollback()
            assert ("database is busy" in busy.text, entries()) == (True, before), name
            assert says_done(form_on(busy, form.address).send(client)), name
            assert entries() == before + 1, name


@every_action
def test_a_writer_is_told_what_was_masked(client, lead, name):
    form = ready(client, name)
    field = "owner" if "owner" in form.fields else ACTIONS[name].reason_field
    answer = form.send(client, **{field: "Password: reset by IT"})
    assert "so it reads: “Password: [redacted]" in told(answer)
