"""Addresses that were typed or kept, and lists that have changed since they were shown."""

import re

import pytest

from django_deadletter import console, errors
from django_deadletter.admin.pages.letters import DeadLetterAdmin
from django_deadletter.models import DeadLetter, Job, Replay, Tag
from django_deadletter.store import tags
from django_deadletter.testing import run_jobs
from tests.support import doubts
from tests.support.letters import dead, for_all, hidden_in, person, replay, selection_in, url

pytestmark = pytest.mark.usefixtures("script")

HUGE = "9" * 30
BAD_FILTERS = {
    "job": [
        "payload__contains=a",
        "envelope__contains=a",
        "order_digest__startswith=a",
        "attempts__gt=many",
        "enqueued_at__gte=0001-01-01T00:00%2B14:00",
    ],
    "deadletter": [
        "job__payload__contains=a",
        "catgory=transient",
        "category__exact=transient&category__exact=transeint",
        "state=opne",
        "died_at__gte=soon&died_at__gte=2001-01-01",
        "task__regex=(",
        "died_at__year=-1",
        f"id__in={HUGE}",
        f"replay_items__replay={HUGE}",
    ],
    "replay": ["created_at__lt=9999-12-31T23:59-14:00", "q=back"],
    "auditevent": ["at__gte=%00"],
}


@pytest.fixture
def user(client, db):
    client.force_login(user := person("sam", "supervisors"))
    return user


def told(response):
    return [str(message) for message in response.context["messages"]]


def test_a_filter_that_is_not_offered_or_cannot_be_read_is_refused(client, user):
    replay(user, dead())
    dead()
    for model, queries in BAD_FILTERS.items():
        for query in queries:
            answer = client.get(f"{url(f'{model}_changelist')}?{query}")
            assert answer.context["cl"].result_count == 0, query
            assert "A filter is not valid" in answer.text, query
    for query in BAD_FILTERS["deadletter"]:
        assert client.get(f"{url('deadletter_export')}?{query}").status_code == 400
        assert client.get(f"{url('deadletter_replay')}?{query}").url == url("deadletter_changelist")


def test_the_choices_of_djangos_own_filters_are_accepted(client, user):
    for model in "job", "replay", "auditevent":
        page = url(f"{model}_changelist")
        shown = client.get(page).context["cl"]
        for spec in shown.filter_specs:
            for choice in list(spec.choices(shown))[-1:] if spec.template else []:
                assert client.get(page + choice["query_string"]).context["cl"].is_valid


def test_a_page_past_the_end_shows_the_last_one_with_its_filters(client, user, monkeypatch):
    monkeypatch.setattr(DeadLetterAdmin, "list_per_page", 1)
    oldest, _newest = dead(), dead()
    page = client.get(url("deadletter_changelist"), {"queue": "default", "p": 7, "o": "6"})
    assert (page.context["cl"].page_num, len(page.context["cl"].result_list)) == (2, 1)
    page = client.get(url("deadletter_changelist"), {"queue": "default", "p": HUGE})
    assert list(page.context["cl"].result_list) == [oldest]


@pytest.mark.parametrize("few", [1, 2])
def test_a_common_tag_and_a_rare_one_list_the_same_jobs(client, user, monkeypatch, few):
    monkeypatch.setattr(tags, "_FEW", few)
    first, _other, last = (dead().job for _ in range(3))
    Tag.objects.bulk_create(Tag(job=job, name="eu") for job in (first, last))
    shown = client.get(url("job_changelist"), {"tag": "eu"}).context["cl"]
    assert (shown.result_count, list(shown.result_list)) == (2, [last, first])


def test_an_id_that_no_row_can_have_matches_nothing(client, user):
    for text in "x", "\0", HUGE:
        ticked = {"action": "replay", "_selected_action": text}
        answer = client.post(url("deadletter_changelist"), ticked, follow=True)
        assert told(answer) == ["That filter is not valid."]
    assert console.preview([2**63, (letter := dead()).pk], user=user).ready == [letter.pk]


def test_a_ticked_dead_letter_that_someone_else_has_taken_says_who(client, user):
    replay(person("kim"), taken := dead())
    ticked = {"action": "replay", "_selected_action": taken.pk}
    assert "Replayed by kim" in client.post(url("deadletter_changelist"), ticked, follow=True).text


def test_a_double_click_on_the_last_confirmation_ends_on_the_replays_page(client, user):
    dead(), dead()
    page = for_all("replay")
    last = hidden_in(client.post(page, {**hidden_in(client.get(page)), "reason": "it is back"}))
    answers = [client.post(page, last).url for _click in range(2)]
    assert answers == [url("replay_change", Replay.objects.get().pk)] * 2


@pytest.mark.parametrize("action", ["replay", "dismiss", "settle"])
def test_confirming_what_has_been_pruned_says_so(client, user, action):
    letter = doubts.in_doubt() if action == "settle" else dead()
    page = url(f"deadletter_{action}", letter.pk)
    fields = {"selection": selection_in(client.get(page)), "reason": "x", "happened": "yes"}
    DeadLetter.objects.all().delete()
    Job.objects.all().delete()
    answer = client.post(url(f"deadletter_{action}"), fields, follow=True)
    assert told(answer) == ["1 dead letter no longer exists."]


def test_a_list_offers_only_what_can_be_done_in_its_state(client, user):
    console.dismiss([dead().pk], user=user, reason="old")
    _, second = dead(), dead()
    replay(user, second)

    def offered(state):
        page = client.get(url("deadletter_changelist"), {"state": state}).text
        return [verb for verb in ("Replay", "Dismiss", "Reopen") if f"{verb} all" in page]

    found = [offered(state) for state in ("open", "replaying", "dismissed")]
    assert found == [["Replay", "Dismiss"], [], ["Reopen"]]
    everything = client.get(url("deadletter_changelist"), {"state": "all"}).text
    assert "Replay all 1…" in everything and "Dismiss all 1…" in everything


def test_a_finished_replay_leads_to_the_dead_letters_that_are_open_again(client, user, script):
    fails, _succeeds = dead(), dead()
    page = url("replay_change", replay(user).replay.pk)
    script[:] = [errors.NotFound(), lambda *_: None]
    run_jobs()
    link = re.search(r'href="([^"]*)">1 of its dead letters is open again', client.get(page).text)
    assert list(client.get(link[1]).context["cl"].result_list) == [fails]
