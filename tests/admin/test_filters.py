"""Every filter shows as a chip, takes what the page shows, and survives the others."""

import html
import re
from urllib.parse import parse_qsl

import pytest

from django_deadletter import errors
from django_deadletter.models import DeadLetter, Job
from tests.support.letters import dead, replay, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("script", "lead")


def shown(client, query, model="deadletter"):
    return client.get(f"{url(f'{model}_changelist')}?{query.lstrip('?')}")


def rows(client, query, model="deadletter"):
    return {row.pk for row in shown(client, query, model).context["cl"].result_list}


def chips(page):
    found = re.findall(r'href="([^"]*)" title="Remove this filter">([^<]*) ✕', page.text)
    return {html.unescape(label): html.unescape(query) for query, label in found}


@pytest.mark.parametrize(
    ("model", "query", "labels"),
    [
        (
            "job",
            "state__exact=dead&attempts__gt=0&worker=w1&enqueued_at__lt=2030-01-31",
            [
                "State: Dead",
                "Enqueued: before 2030-01-31 00:00:00",
                "Worker: w1",
                "Attempts: more than 0",
            ],
        ),
        (
            "deadletter",
            "state=resolved&task=a&task=b&replay_items__replay=3&q=order",
            ["State: Resolved", "Task: a", "Task: b", "Replay: 3", "Search: order"],
        ),
        ("replay", "state__exact=halted", ["State: Halted"]),
    ],
)
def test_each_value_has_a_chip_that_removes_it_alone(client, model, query, labels):
    found = chips(shown(client, query, model))
    assert list(found) == labels
    for label, without in found.items():
        assert list(chips(shown(client, without, model))) == [x for x in labels if x != label]


def test_a_filter_takes_a_value_as_the_page_shows_it(client):
    dead()
    letter = dead(7, task=tasks.keyed, error=errors.NotFound(reason="long " * 20 + "end"))
    DeadLetter.objects.exclude(pk=letter.pk).update(owner="payments")
    reason = (letter.reason)[:69] + "…"
    for query in (
        "task=keyed",
        "task=+tests.testapp.tasks.keyed%0D",
        "error_type=NotFound",
        f"category__exact={letter.get_category_display()}&state=Open",
        "owner=None",
        f"reason={reason}",
        f"fingerprint=keyed: NotFound ({letter.fingerprint[:7]})",
        "fingerprint=keyed: NotFound",
    ):
        assert rows(client, query) == {letter.pk}, query
    assert rows(client, "task=keyed", "job") == {letter.job_id}
    assert rows(client, "task=eyed") == rows(client, "task=tasks.keyed") == set()


def test_a_whole_name_never_stands_for_a_longer_one(client):
    bridged, _ours = dead(), dead()
    DeadLetter.objects.filter(pk=bridged.pk).update(task="scripted")
    assert rows(client, "task=scripted") == {bridged.pk}


def test_a_bad_value_keeps_the_other_filters_and_offers_nothing_to_replay(client):
    letter, _other = dead(7, task=tasks.keyed), dead()
    query = "task=keyed&died_at__gte=31.02.2030"
    page = shown(client, query)
    assert "Give a time such as" in page.text
    assert "Replay all" not in page.text
    assert rows(client, chips(page)["Time of death: 31.02.2030"]) == {letter.pk}
    every_page = {"action": "replay", "select_across": "1", "_selected_action": letter.pk}
    answer = client.post(f"{url('deadletter_changelist')}?{query}", every_page, follow=True)
    assert "1 dead letter matches" not in answer.text


def test_every_form_of_a_list_sends_all_the_other_values_along(client):
    dead()
    query = "task=scripted&task=keyed&q=provider&died_at__gte=2001-01-01"
    forms = re.findall(r'(?s)<form method="get"(?! action).*?</form>', shown(client, query).text)
    assert len(forms) == 3
    for form in forms:
        own = set(re.findall(r'type="(?!hidden)[^>]* name="(\w+)"', form))
        hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form)
        assert hidden == [pair for pair in parse_qsl(query) if pair[0] not in own]


def test_a_replays_outcome_is_that_of_the_same_replay(client, lead):
    letter = dead()
    first = replay(lead, letter).replay
    query = f"state=all&replay_items__replay={first.pk}&replay_items__state="
    assert (rows(client, query + "released"), rows(client, query + "succeeded")) == (
        {letter.pk},
        set(),
    )
    assert rows(client, "attempts__gt=0", "job") == {Job.objects.get().pk}


def test_groups_of_one_task_and_error_have_labels_that_differ(client):
    letters = dead(), dead(), dead()
    for letter, digit in zip(letters, "abc", strict=True):
        DeadLetter.objects.filter(pk=letter.pk).update(fingerprint=digit * 16)
    labels = re.findall(r'fingerprint=\w+" title="\w+">([^<]*)', shown(client, "").text)
    assert labels == [f"scripted: Transient ({digit * 7})" for digit in "abc"]
    assert f"Failure group: {labels[0]}" in chips(shown(client, f"fingerprint={'a' * 16}"))
