import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_deadletter import errors
from django_deadletter.models import AuditEvent, DeadLetter, Job, Replay
from django_deadletter.services import dismissing
from django_deadletter.services.replay import driver
from tests.support import inline
from tests.support.letters import (
    dead,
    for_all,
    many_dead,
    outage,
    person,
    preview,
    replay,
    states,
    url,
)
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")

MODELS = [DeadLetter, Job, Replay, AuditEvent]


@pytest.fixture
def operator(db, client):
    client.force_login(user := person())
    return user


def lists():
    return [url(f"{model._meta.model_name}_changelist") for model in MODELS]


def details():
    return [url(f"{m._meta.model_name}_change", m.objects.earliest("pk").pk) for m in MODELS]


def previews():
    letter = DeadLetter.objects.earliest("pk").pk
    names = ("replay", "dismiss")
    return [page for name in names for page in (for_all(name), url(f"deadletter_{name}", letter))]


def failed_replay(user, *args, error=None, reason="the provider is back", **kwargs):
    """Leaves a row of every model, and the dead letter open."""
    letter = dead(*args, error=error, **kwargs)
    replay(user, letter, reason=reason, force=True)
    tasks.script.append(error or outage())
    inline.drain()
    driver.drive()
    return letter


def listed(client, name="deadletter", **filters):
    return list(client.get(url(f"{name}_changelist"), filters).context["cl"].result_list)


def test_the_list_starts_with_open_dead_letters_and_filters_them(client, operator, settings):
    closed, transient, keyed = dead(), dead(), dead(1, task=tasks.keyed, error=errors.NotFound())
    dismissing.dismiss(preview(closed).selection, user=operator, reason="obsolete")
    settings.DEADLETTER = {"ENVIRONMENT": "staging"}
    staging = dead()

    assert listed(client) == listed(client, _facets=1) == [staging, keyed, transient]
    assert listed(client, state="all") == [staging, keyed, transient, closed]
    assert listed(client, state="dismissed") == [closed]
    assert listed(client, task=keyed.task) == listed(client, category__exact="not_found") == [keyed]
    assert listed(client, environment="staging") == [staging]
    assert listed(client, died_at__lt="2001-01-01 00:00:00+00:00") == []


def test_the_detail_page_tells_the_whole_story(client, operator, script):
    first = errors.Transient("the first trouble")
    first.__cause__ = ConnectionResetError("its root cause")
    script[:] = [first, errors.Transient("in between"), errors.NotFound("the last trouble")]
    tasks.keyed.enqueue(8821, note="gift wrap")
    inline.drain()
    dismissing.dismiss(preview().selection, user=operator, reason="the order was cancelled")

    page = client.get(url("deadletter_change", DeadLetter.objects.get().pk)).text
    assert "order:8821" in page
    assert "&quot;order_id&quot;: 8821" in page
    assert "ConnectionResetError: its root cause" in page
    assert "Traceback (most recent call last)" in page
    assert re.findall(r"(?:Transient|Not found): ([a-z ]+)</div>", page) == [
        "the first trouble",
        "in between",
        "the last trouble",
    ]
    assert "Dismissed by operator" in page
    assert "the order was cancelled" in page


@pytest.mark.parametrize("group", [None, "viewers", "operators", "supervisors"])
def test_each_role_opens_exactly_its_pages(client, operator, group):
    failed_replay(operator)
    client.force_login(person("someone", group))
    views = {client.get(page).status_code for page in lists() + details()}
    acts = {client.get(page).status_code for page in previews()}
    assert views == {200 if group else 403}
    assert acts == {200 if group in ("operators", "supervisors") else 403}


def test_visitors_are_sent_to_the_login_page(client, operator):
    failed_replay(operator)
    client.logout()
    for page in lists() + details() + previews():
        assert client.get(page).url.startswith("/admin/login/")


@pytest.mark.parametrize("model", MODELS)
def test_not_even_a_superuser_can_add_change_or_delete(admin_client, operator, model):
    failed_replay(operator)
    name, pk = model._meta.model_name, model.objects.get().pk
    for page in (url(f"{name}_add"), url(f"{name}_change", pk), url(f"{name}_delete", pk)):
        assert admin_client.post(page, {"post": "yes"}).status_code == 403
    delete = {"action": "delete_selected", "_selected_action": pk, "post": "yes"}
    admin_client.post(url(f"{name}_changelist"), delete)
    assert model.objects.count() == 1


def test_audit_entries_are_shown_only_to_those_who_may_read_the_log(client, operator):
    letter = failed_replay(operator, reason="for the log's readers")
    client.force_login(person("narrow", None, ["view_deadletter"]))
    assert "readers" not in client.get(url("deadletter_change", letter.pk)).text


@pytest.mark.parametrize("name", ["deadletter_change", "deadletter_replay", "job_change"])
@pytest.mark.parametrize("pk", [10**6, 10**30, "abc"])
def test_a_page_for_something_that_does_not_exist_is_not_found(client, operator, name, pk):
    assert client.get(url(name, pk)).status_code == 404


def test_no_page_shows_a_secret(client, operator, script):
    secret = "marked-secret-value"
    error = errors.Unauthorized(f"refused {secret}")
    failed_replay(operator, error=error, password=secret, note=f"echoes {secret}")
    stored = f'{{"echo": "{secret}"}}'
    Job.objects.update(result=stored, checkpoint=stored, metadata=stored)
    for page in lists() + details() + previews():
        assert secret not in client.get(page).text
    assert client.get(details()[1]).text.count("&quot;echo&quot;") == 3


def test_html_and_odd_characters_stay_text(client, operator):
    text = "=1+1\n<script>alert(1)</script>"
    failed_replay(operator, text, "\0\ud800", error=errors.NotFound(text), reason=text)
    for renamed in (False, True):
        if renamed:
            DeadLetter.objects.update(task=text)
            Job.objects.update(task=text)
        for page in lists() + details() + previews():
            html = client.get(page).text
            assert "<script>alert" not in html
            assert "&lt;script&gt;alert" in html or not renamed


def test_no_page_needs_inline_scripts_or_styles(client, operator):
    failed_replay(operator)
    for page in lists() + details() + previews():
        assert not re.search(r"<style|<script(?![^>]* src=)| style=| on\w+=", client.get(page).text)


def test_lists_never_load_a_large_argument_and_pages_cut_it(client, operator):
    failed_replay(operator, "begins " + "lorem ipsum " * 1_200_000)
    with CaptureQueriesContext(connection) as queries:
        for page in lists():
            client.get(page)
    assert not re.search(r'"(payload|result|checkpoint|metadata)"', str(queries.captured_queries))
    for page in details()[:2]:
        html = client.get(page).text
        assert "begins lorem" in html
        assert len(html) < 50_000


def test_a_job_whose_task_is_gone_or_whose_payload_is_broken_still_has_pages(client, operator):
    letter = dead()
    DeadLetter.objects.update(task="gone.task")
    Job.objects.update(task="gone.task", payload="{")
    assert "Its task cannot be loaded" in client.get(url("deadletter_change", letter.pk)).text


def test_the_number_of_queries_does_not_grow_with_the_rows(client, operator):
    def count():
        pages = lists() + details() + previews()
        with CaptureQueriesContext(connection) as queries:
            for page in pages:
                client.get(page)
        return len(queries)

    failed_replay(operator)
    dead()
    few = count()
    many_dead(30)
    for _ in range(3):
        failed_replay(operator)
    assert count() == few


def test_the_audit_log_finds_who_dealt_with_a_dead_letter_or_a_job(client, operator):
    tasks.echo.enqueue()
    inline.drain()
    first, second = dead(), dead()
    replayed = replay(operator, first, reason="the key was rotated").event
    dismissed = dismissing.dismiss(preview(second).selection, user=person("bo"), reason="old").event
    assert listed(client, "auditevent", q=f"job:{first.job_id}") == [replayed]
    assert listed(client, "auditevent", q=f"letter {second.pk}") == [dismissed]
    assert dismissed in listed(client, "auditevent", q=second.job_id)
    assert listed(client, "auditevent", q="rotated") == [replayed]
    assert listed(client, "auditevent", q="bo") == [dismissed]


def test_a_replays_page_counts_its_outcomes_and_links_to_them(client, operator, script):
    _, failing, blocked = dead(), dead(), dead(7, task=tasks.keyed)
    made = replay(operator).replay
    script[:] = ["ok", "ok", outage()]
    tasks.keyed.enqueue(7)
    inline.drain()
    driver.drive()
    inline.drain()
    driver.drive()

    page = client.get(url("replay_change", made.pk)).text
    assert "Another job has succeeded with its key" in page
    links = re.findall(r'href="([^"]*replay_items__state=(\w+))"', page)
    found = {
        state: list(client.get(link.replace("&amp;", "&")).context["cl"].result_list)
        for link, state in links
    }
    assert (found["failed_same"], found["blocked"]) == ([failing], [blocked])
    assert "1 of 3" in client.get(url("replay_changelist")).text
    assert states(DeadLetter) == ["resolved", "open", "open"]
