from datetime import timedelta

import pytest
from django.db import connection
from django.test import Client
from django.utils import timezone

from django_deadletter import errors
from django_deadletter.models import AuditEvent, DeadLetter, Job, Replay
from django_deadletter.services import dismissing, selection
from django_deadletter.services.replay import driver, dry_run, starting
from tests.support import inline
from tests.support.forms import address_of
from tests.support.letters import (
    dead,
    for_all,
    hidden_in,
    many_dead,
    outage,
    person,
    preview,
    selection_in,
    states,
    url,
)
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


@pytest.fixture(autouse=True)
def operator(db, client):
    client.force_login(user := person())
    return user


def submit(client, page, **fields):
    fields = {"selection": selection_in(page), "reason": "the provider is back", **fields}
    return client.post(address_of(page), fields, follow=True)


def agree(client, page, **fields):
    return client.post(address_of(page), hidden_in(page) | fields, follow=True)


def confirm(client, page, **fields):
    page = submit(client, page, **fields)
    return agree(client, page) if "confirmation" in hidden_in(page) else page


def told(response):
    return [str(message) for message in response.context["messages"]]


def test_one_dead_letter_is_previewed_with_its_risk_and_then_replayed(client, policy):
    policy(side_effects=["charges a card"])
    letter = dead(order=8821)
    page = client.get(url("deadletter_replay", letter.pk))
    assert "may repeat: charges a card" in page.text
    assert "8821" in page.text
    assert states(Job) == ["dead"]

    done = confirm(client, page)
    assert (told(done), states(Job)) == (["Replaying 1 dead letter."], ["queued"])
    assert done.request["PATH_INFO"] == url("deadletter_change", letter.pk)
    assert AuditEvent.objects.get().actor == "operator"


@pytest.mark.parametrize(("action", "state"), [("replay", "replaying"), ("dismiss", "dismissed")])
def test_a_selection_in_the_list_is_previewed_first(client, action, state):
    chosen = [dead().pk, dead().pk]
    dead()
    page = client.post(
        url("deadletter_changelist"), {"action": action, "_selected_action": chosen}, follow=True
    )
    assert states(DeadLetter) == ["open"] * 3
    confirm(client, page)
    assert states(DeadLetter) == [state, state, "open"]


def test_all_that_match_means_the_filter_at_the_time_of_the_preview(client):
    dead(1, task=tasks.keyed)
    many_dead(2)
    link = f"{url('deadletter_replay')}?task=tests.testapp.tasks.scripted"
    assert link in client.get(url("deadletter_changelist"), {"task": dead().task}).text
    page = client.get(link)
    dead()
    confirm(client, page)
    assert states(DeadLetter) == ["open", "replaying", "replaying", "replaying", "open"]


def test_thousands_of_selected_rows_still_post(client):
    many_dead(2100)
    across = {"action": "replay", "select_across": 1, "_selected_action": [1], "index": 0}
    done = confirm(client, client.post(url("deadletter_changelist"), across, follow=True))
    assert "0 of 2,100 are done" in done.text


@pytest.mark.parametrize(("start", "released"), [("delayed", 0), ("now", 2)])
def test_a_bulk_replay_starts_after_the_delay_or_now(client, start, released):
    many_dead(2)
    done = confirm(client, client.get(for_all("replay")), start=start)
    assert done.request["PATH_INFO"] == url("replay_change", Replay.objects.get().pk)
    assert driver.drive() == released


def test_a_bulk_replay_asks_again_and_names_the_tasks_and_their_risk(client, policy):
    policy(side_effects=["charges a card"])
    many_dead(2)
    second = submit(client, client.get(for_all("replay")))
    assert "tests.testapp.tasks.scripted" in second.text
    assert "may repeat: charges a card" in second.text
    assert "the provider is back</textarea>" in agree(client, second, back="").text
    assert not Replay.objects.exists()
    assert told(agree(client, second)) == ["Replaying 2 dead letters."]
    assert "Replay requested by operator (set for" in told(agree(client, second))[0]


@pytest.mark.parametrize("altered", [{"confirmation": "yes"}, {"force": "1"}, {"start": "now"}])
def test_a_second_confirmation_that_was_altered_is_asked_for_again(client, altered):
    many_dead(2)
    second = submit(client, client.get(for_all("replay")))
    assert "confirmation" in hidden_in(agree(client, second, **altered))
    assert not Replay.objects.exists()


@pytest.mark.parametrize("change", ["a dead letter", "the risk"])
def test_a_plan_that_went_stale_on_the_second_page_is_refused(client, operator, policy, change):
    first = dead()
    many_dead(2)
    second = submit(client, client.get(for_all("replay")))
    if change == "the risk":
        policy(side_effects=["charges a card"])
    else:
        dismissing.dismiss(preview(first).selection, user=operator, reason="obsolete")
    again = agree(client, second)
    assert ("things have changed" in again.text, Replay.objects.exists()) == (True, False)
    agree(client, again)
    assert Replay.objects.get().items.count() == (3 if change == "the risk" else 2)


def test_a_replay_can_start_at_a_time(client):
    many_dead(2)
    at = (timezone.now() + timedelta(days=1)).replace(second=0, microsecond=0)
    confirm(client, client.get(for_all("replay")), start="at", at=f"{at:%Y-%m-%dT%H:%M}")
    assert Replay.objects.get().start_at == at


@pytest.mark.parametrize(
    ("start", "at", "problem"),
    [
        ("at", "", "valid date"),
        ("at", "2001-01-01T00:00", "has passed"),
        ("now", "2099-01-01T00:00", "or clear it"),
    ],
)
def test_a_start_that_is_unclear_is_refused(client, start, at, problem):
    dead()
    assert problem in confirm(client, client.get(for_all("replay")), start=start, at=at).text
    assert not Replay.objects.exists()


def test_a_dry_run_from_the_preview_checks_a_share_of_every_task(client, policy, monkeypatch):
    many_dead(3)
    dead(1, task=tasks.keyed)
    policy(precheck=lambda **arguments: "order_id" not in arguments)
    monkeypatch.setattr(dry_run, "SAMPLE_SIZE", 2)
    page = submit(client, client.get(for_all("replay")), dry_run="", reason="")
    assert all(text in page.text for text in ("1 of 2 failed", "precheck_failed", "was a sample"))
    assert (states(DeadLetter), AuditEvent.objects.count()) == (["open"] * 4, 0)

    monkeypatch.setattr(dry_run, "SAMPLE_SECONDS", 0)
    assert "0 of 0 failed" in submit(client, page, dry_run="").text
    client.force_login(person("single", "viewers", ["replay_deadletter"]))
    assert submit(client, page, dry_run="").status_code == 403


def test_a_missing_reason_asks_again_for_the_same_dead_letters(client):
    dead()
    page = client.get(for_all("replay"))
    dead()
    again = confirm(client, page, reason="  ")
    assert "Give a reason" in again.text
    assert states(DeadLetter) == ["open", "open"]
    confirm(client, again)
    assert states(DeadLetter) == ["replaying", "open"]


def test_an_error_that_is_not_retryable_needs_the_box_ticked(client):
    dead(error=errors.InvalidInput())
    again = confirm(client, client.get(for_all("replay")), reason="fixed the address")
    assert "Tick the box" in again.text
    assert "fixed the address</textarea>" in again.text
    assert states(Job) == ["dead"]
    confirm(client, again, force="1")
    assert states(Job) == ["queued"]


def test_a_key_held_by_a_newer_job_is_shown_with_a_link_and_no_form(client):
    letter = dead(7, task=tasks.keyed)
    newer = tasks.keyed.enqueue(7).id
    inline.claim()
    page = client.get(url("deadletter_replay", letter.pk)).text
    assert "An unfinished job has its key" in page
    assert f'href="{url("job_change", newer)}"' in page
    assert 'name="selection"' not in page


@pytest.mark.parametrize("failed_again", [False, True])
def test_posting_again_replays_once_and_says_who_did_it(client, script, failed_again):
    dead()
    page = client.get(for_all("replay"))
    confirm(client, page)
    if failed_again:
        script.append(outage())
        inline.drain()
    client.force_login(person("other"))
    assert told(confirm(client, page)) == [
        "1 dead letter was left out. It has changed since the preview. Replayed by operator."
    ]
    assert (Job.objects.get().replays, AuditEvent.objects.count()) == (1, 1)


@pytest.mark.parametrize("signed_for", [None, "dismiss"])
def test_a_post_without_its_preview_does_nothing(client, signed_for):
    letter = dead()
    signed = selection.sign(preview().selection, signed_for) if signed_for else ""
    fields = {"selection": signed, "reason": "trust me"}
    done = client.post(url("deadletter_replay", letter.pk), fields, follow=True)
    assert told(done) == ["That preview is not valid, so nothing was done."]
    assert states(DeadLetter) == ["open"]


def test_a_broken_filter_previews_nothing(client):
    dead()
    page = client.get(url("deadletter_replay"), {"nonsense": 1}, follow=True)
    assert told(page) == ["That filter is not valid."]


@pytest.mark.parametrize("action", ["replay", "dismiss"])
def test_a_viewer_who_posts_to_an_action_gets_403(client, action):
    letter = dead()
    fields = {"selection": selection.sign(preview().selection, action), "reason": "because"}
    fields |= {"action": action, "_selected_action": letter.pk}
    client.force_login(person("viewer", "viewers"))
    name = f"deadletter_{action}"
    for page in (url(name), url(name, letter.pk), url("deadletter_changelist")):
        assert client.post(page, fields).status_code == 403
    assert states(DeadLetter) == ["open"]
    for page in (url("deadletter_changelist"), url("deadletter_change", letter.pk)):
        assert f"/{action}/" not in client.get(page).text.replace(url("replay_changelist"), "")


def test_someone_who_may_replay_only_one_cannot_confirm_more(client):
    many_dead(2)
    page = client.get(for_all("replay"))
    client.force_login(person("single", "viewers", ["replay_deadletter"]))
    assert "do not have the permission" in client.get(for_all("replay")).text
    assert confirm(client, page).status_code == 403


def test_a_confirmation_needs_the_csrf_token(operator):
    dead()
    strict = Client(enforce_csrf_checks=True)
    strict.force_login(operator)
    assert confirm(strict, strict.get(for_all("replay"))).status_code == 403


def test_the_service_opens_its_own_transaction_under_atomic_requests(
    transactional_db, client, monkeypatch
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    inside, real = [], starting.replay

    def replay(*args, **kwargs):
        inside.append(connection.in_atomic_block)
        return real(*args, **kwargs)

    monkeypatch.setattr(starting, "replay", replay)
    dead()
    confirm(client, client.get(for_all("replay")))
    assert (inside, states(Job)) == ([False], ["queued"])
