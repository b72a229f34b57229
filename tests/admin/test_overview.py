"""The overview, failure groups and `deadletter groups`."""

import re
from datetime import UTC, datetime, timedelta
from html import unescape
from itertools import pairwise

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_deadletter import errors
from django_deadletter.models import DeadLetter, Effect, Job, Worker
from django_deadletter.monitoring import trends
from django_deadletter.services import dismissing
from django_deadletter.services.replay import controls
from tests.support import inline, letters
from tests.support.letters import dead, many_dead, person, url
from tests.testapp import tasks

OVERVIEW = "/admin/django_deadletter/overview/"


@pytest.fixture
def operator(client, script):
    client.force_login(user := person())
    return user


def tiles(client):
    return {tile.label: tile for tile in client.get(OVERVIEW).context["tiles"]}


def groups(client, query=""):
    return [row["group"] for row in client.get(OVERVIEW + query).context["groups"]]


def rows(client, address):
    return client.get(address).context["cl"].result_count


def buttons(response):
    found = re.findall(r'<a class="button[^"]*" href="([^"]*)"[^>]*>([^<]*)', response.text)
    return {label: unescape(address) for address, label in found}


def age(letter, **span):
    then = timezone.now() - timedelta(**span)
    DeadLetter.objects.filter(pk=letter.pk).update(created_at=then, died_at=then)
    Job.objects.filter(pk=letter.job_id).update(scheduled_at=then - timedelta(minutes=20))


def dismiss(user, *chosen):
    dismissing.dismiss(letters.preview(*chosen).selection, user=user, reason="not needed")


def one_shop(user, action):
    return {"tags": ["shop:1"]}


def test_the_admins_index_links_to_the_overview(client, operator):
    assert url("deadletter_overview") == OVERVIEW
    assert re.search(f'href="{OVERVIEW}"[^>]*>Overview<', client.get("/admin/").text)


def test_staff_without_the_permission_see_neither_page(client, script):
    letter = dead()
    client.force_login(person(group=None))
    assert client.get(OVERVIEW).status_code == 403
    assert client.get(url("deadletter_group", letter.fingerprint)).status_code == 403


@pytest.mark.parametrize("use_tz", [True, False])
def test_every_number_links_to_as_many_rows(client, operator, settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Kolkata"
    old, closed, _fresh = dead(), dead(), dead()
    age(old, days=3)
    age(closed, hours=5)
    dismiss(operator, closed)
    tasks.script.append(errors.Transient())
    tasks.scripted.enqueue()
    inline.run_once()
    tasks.scripted.enqueue()

    shown = tiles(client)
    expected = {
        "Open dead letters": 2,
        "Added in the last hour": 1,
        "Running": 0,
        "Queued": 1,
        "Waiting for a retry": 1,
    }
    for label, count in expected.items():
        assert (shown[label].value, rows(client, shown[label].url)) == (str(count), count), label
    assert shown["Oldest open"][1:3] == ("3 days", url("deadletter_change", old.pk))
    assert shown["Time to dead letter"].value == "10 minutes"

    hours, days = client.get(OVERVIEW).context["charts"]
    assert (hours["summary"], days["summary"]) == ("2 dead letters", "3 dead letters")
    assert rows(client, days["url"]) == 3
    bars = [bar for bar in hours["bars"] if bar["total"]]
    assert [(rows(client, bar["url"]), bar["part"]) for bar in bars] == [(1, 0), (1, 1)]


def test_the_success_rate_counts_replayed_jobs_that_ended(client, operator):
    for letter, outcome in [(dead(), [None]), (dead(), [None]), (dead(), [errors.NotFound()])]:
        letters.replay(operator, letter)
        tasks.script[:] = outcome
        inline.drain()
    letters.replay(operator, dead())
    tile = tiles(client)["Replay success rate"]
    assert (tile.value, tile.note, rows(client, tile.url)) == ("66%", "2 of 3 jobs in 7 days", 4)


def test_charts_follow_a_change_of_the_clocks():
    now = datetime(2026, 10, 25, 12, 30, tzinfo=UTC)
    with timezone.override("Europe/Berlin"):
        hours, days = trends.hours(now), trends.days(now)
    assert [end - start for start, end in pairwise(hours)] == [timedelta(hours=1)] * 24
    assert days[-1].timestamp() - days[-2].timestamp() == 25 * 3600


def test_the_overview_warns_until_a_worker_is_alive(client, operator):
    now = timezone.now()
    Worker.objects.create(name="a", lease=30, started_at=now, heartbeat_at=now - timedelta(hours=1))
    page = client.get(OVERVIEW).text
    assert "No worker is running" in page and "Silent" in page

    Worker.objects.create(name="b:1", lease=3600, started_at=now, heartbeat_at=now)
    tasks.scripted.enqueue()
    Job.objects.update(state="running", worker="b:1", token=1)
    page = client.get(OVERVIEW).text
    assert "No worker is running" not in page
    assert rows(client, unescape(re.search(r'href="([^"]*worker=b[^"]*)">1<', page)[1])) == 1


def test_a_groups_button_previews_its_open_dead_letters_and_no_others(client, operator):
    many_dead(3)
    dismiss(operator, DeadLetter.objects.first())
    dismiss(operator, dead(error=errors.NotFound()))
    page = client.get(OVERVIEW)
    assert "Replay when the provider is back" in page.text
    dead(error=errors.Unauthorized())
    assert "2 dead letters match" in client.get(buttons(page)["Replay…"]).text


def test_a_viewer_is_offered_no_button(client, script):
    letter = dead()
    client.force_login(person(group="viewers"))
    assert not buttons(client.get(OVERVIEW))
    assert not buttons(client.get(url("deadletter_group", letter.fingerprint)))


def test_a_group_in_doubt_is_settled_first_and_replayed_afterwards(client, script):
    letter = dead()
    DeadLetter.objects.update(category="effect_in_doubt")
    effect = {"owner": f"job:{letter.job_id}", "task": letter.task, "job_id": letter.job_id}
    Effect.objects.create(**effect, state="started", token=1, can_settle_itself=False)
    client.force_login(person(group="supervisors"))
    assert list(buttons(client.get(OVERVIEW))) == ["Settle…"]
    Effect.objects.update(state="done")
    assert list(buttons(client.get(OVERVIEW))) == ["Replay…"]


def test_a_cleared_group_is_hidden_until_it_comes_back_as_a_regression(client, operator, settings):
    settings.DEADLETTER = {"CODE_VERSION": "first-build"}
    dismiss(operator, dead())
    assert groups(client) == []
    assert [group.is_cleared for group in groups(client, "?cleared=1&page=nonsense")] == [True]

    settings.DEADLETTER = {"CODE_VERSION": "second-build"}
    letter = dead()
    for page in (OVERVIEW, url("deadletter_group", letter.fingerprint)):
        assert re.search("Regression.*first-build", client.get(page).text, re.DOTALL)


def test_every_category_has_advice_of_its_own(client, operator):
    dead()
    advice = set()
    for category in errors.Category:
        DeadLetter.objects.update(category=category)
        advice.add(groups(client)[0].advice)
    assert len(advice) == len(errors.Category)


def test_a_groups_page_links_each_reason_to_its_rows_and_keeps_it_text(client, operator):
    for reason in ["<b>a&b</b>", "<b>a&b</b>", "other"]:
        letter = dead(error=errors.NotFound(reason=reason))
    page = client.get(url("deadletter_group", letter.fingerprint))
    assert "<b>a" not in page.text and "style=" not in page.text
    found = [value for values in page.context["breakdowns"].values() for value in values]
    assert [count for _, count, _ in found] == [2, 1, 3, 3, 3]
    assert [rows(client, address) for *_, address in found] == [2, 1, 3, 3, 3]


@pytest.mark.parametrize("fingerprint", ["0123456789abcdef", "a\0b"])
def test_an_unknown_group_is_not_found(client, operator, fingerprint):
    assert client.get(url("deadletter_group", fingerprint)).status_code == 404


def test_the_access_hook_narrows_numbers_and_groups(client, operator, settings):
    mine, _theirs = (dead(error=errors.NotFound(reason=name)) for name in ("mine", "of-another"))
    hidden = dead()
    mine.job.tags.create(name="shop:1")
    tasks.scripted.enqueue()
    settings.DEADLETTER = {"ACCESS": f"{__name__}.one_shop"}

    shown = tiles(client)
    assert (shown["Open dead letters"].value, shown["Queued"].value) == ("1", "0")
    assert [(group.total, sum(group.trend)) for group in groups(client)] == [(1, 1)]
    for page in (OVERVIEW, url("deadletter_group", mine.fingerprint)):
        assert "of-another" not in client.get(page).text
    assert client.get(url("deadletter_group", hidden.fingerprint)).status_code == 404


def test_more_groups_take_no_more_queries(client, operator):
    def queries():
        with CaptureQueriesContext(connection) as made:
            client.get(OVERVIEW)
        return len(made)

    dead()
    few = queries()
    for error in (errors.NotFound(), errors.Unauthorized(), errors.InvalidInput()):
        dead(error=error)
    assert queries() == few


def test_the_command_lists_the_largest_group_first(deadletter, script):
    assert deadletter("groups") == (0, "No dead letter is open.\n")
    dead(error=errors.Unauthorized(reason="expired\nkey"))
    many_dead(2)

    code, text = deadletter("groups")
    assert code == 0
    assert re.search(r"2 open of 2.*unauthorized: expired\\nkey.*Rotate the key", text, re.DOTALL)
    found = deadletter("groups", "--json")[1]["groups"]
    summary = [(g["category"], g["open"], sum(g["last_24_hours"])) for g in found]
    assert summary == [("transient", 2, 2), ("unauthorized", 1, 1)]


def test_a_replay_that_waits_for_a_person_is_listed(client, operator):
    many_dead(2)
    made = letters.replay(operator).replay
    assert url("replay_change", made.pk) not in client.get(OVERVIEW).text
    controls.apply(made.pk, "pause", user=operator)
    assert url("replay_change", made.pk) in client.get(OVERVIEW).text
