"""What an approver is shown, and what a replay is called before its jobs have run."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_deadletter import console
from django_deadletter.models import Replay
from django_deadletter.services.replay import driver
from tests.support.letters import dead, many_dead, person, replay, url

pytestmark = pytest.mark.usefixtures("policy", "script")


@pytest.fixture
def edited(policy):
    """A replay that awaits approval, whose last dead letter was edited twice."""
    policy(needs_approval=True)
    many_dead(21)
    letter, editor = dead(cents=100, password="hunter2-zebra"), person("eddy", "supervisors")
    for cents in (555, 999900):
        console.edit(letter.pk, user=editor, reason="as agreed", arguments={"cents": cents})
    return replay(editor).replay, letter


def test_the_approver_sees_every_dead_letter_its_arguments_and_every_edit(client, lead, edited):
    made, letter = edited
    first, second = (client.get(url("replay_change", made.pk), {"page": n}) for n in (1, 2))
    cases = [case for page in (first, second) for case, _ in page.context["cases"]]
    assert (len({case.id for case in cases}), cases[0].id) == (22, letter.pk)
    changes = [(c["old"], c["new"]) for entry in cases[0].edits for c in entry.changes]
    assert changes == [("100", "555"), ("555", "999900")]
    for text in ("&quot;cents&quot;: 999900", "Edited by eddy", "as agreed", "has changed 1 of"):
        assert text in first.text
    assert "zebra" not in first.text


def test_the_approver_sees_the_same_in_the_shell(deadletter, edited):
    text = deadletter("replays", "show", edited[0].pk, "--limit", 1)[1]
    for part in ('"cents": 999900', "cents: 100 -> 555", "Edited by eddy", "These are 1 of 22"):
        assert part in text
    assert "zebra" not in text
    assert len(deadletter("replays", "show", edited[0].pk, "--json")[1]["dead_letters"]) == 22


def test_an_approver_is_shown_nothing_that_another_page_hides(client, edited):
    address = url("replay_change", edited[0].pk)
    client.force_login(person("a", None, ["view_replay", "view_deadletter"]))
    page = client.get(address).text
    assert ("<code>555</code>" in page, "as agreed" in page) == (True, False)
    client.force_login(person("b", None, ["view_replay"]))
    page = client.get(address).text
    assert ("999900" in page, "They are hidden" in page) == (False, True)


def test_the_approvers_page_makes_no_query_for_each_dead_letter(client, lead, edited):
    counts = []
    for page in (2, 1, 2):
        with CaptureQueriesContext(connection) as queries:
            client.get(url("replay_change", edited[0].pk), {"page": page})
        counts.append(len(queries))
    assert counts[1] == counts[2]


@pytest.fixture
def says(client, lead, deadletter):
    """Return what each place that tells of a dead letter's replay says."""

    def read(letter, event):
        pages = (
            url("auditevent_changelist"),
            url("auditevent_change", event.pk),
            url("deadletter_change", letter.pk),
        )
        texts = [client.get(page).text for page in pages] + [deadletter("show", letter.pk)[1]]
        return [text.lower() for text in texts]

    return read


def test_a_replay_is_not_called_replayed_until_it_is_approved_and_runs(says, lead, policy):
    policy(needs_approval=True)
    receipt = replay(person("kim"), letter := dead())
    for text in says(letter, receipt.event):
        assert ("replayed" in text, "awaiting approval" in text) == (False, True)
    console.approve(receipt.replay.pk, user=lead, reason="fine")
    for text in says(letter, receipt.event):
        assert ("replayed" in text, "waiting for a worker" in text) == (False, True)
    driver.drive()
    assert all("replayed" in text for text in says(letter, receipt.event))


def test_a_declined_replay_is_never_called_replayed(says, lead, policy):
    policy(needs_approval=True)
    receipt = replay(person("kim"), letter := dead())
    console.cancel(receipt.replay.pk, user=lead)
    texts = says(letter, receipt.event)
    assert all("cancelled before it ran" in text for text in texts)
    assert "replay declined by lead" in texts[2]
    Replay.objects.all().delete()
    assert not any("replayed" in text for text in texts + says(letter, receipt.event))


def test_a_replay_that_is_set_for_later_says_for_when(says, lead):
    at = timezone.localtime() + timedelta(days=7)
    receipt = replay(lead, letter := dead(), now=False, at=at)
    texts = says(letter, receipt.event)
    for text in texts:
        assert ("replayed" in text, f"set for {at:%Y-%m-%d %H:%M}" in text) == (False, True)
    assert "it has not run again yet" in texts[2]
