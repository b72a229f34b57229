"""The ACCESS hook gives the same answer in the admin, on the command line and in Python."""

import re
from datetime import timedelta

import pytest
from django.core.exceptions import PermissionDenied
from django.utils import timezone

from django_deadletter import console, enqueue_many
from django_deadletter.admin.pages import jobs
from django_deadletter.models import DeadLetter, Key, Tag
from django_deadletter.services import pausing, roles, selection
from django_deadletter.store import db as store
from tests.support import doubts
from tests.support.forms import told
from tests.support.letters import dead, for_all, person, replay, states, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("script")

BY_SAM = ["--all", "--yes", "--as=sam", "--reason=x"]


def sees_mine(user, action):
    return {"tags": ["mine"]} if action == "view" else None


def acts_on_mine(user, action):
    return None if action == "view" else {"tags": ["mine"]}


@pytest.fixture
def user(client, db):
    client.force_login(user := person("sam", "supervisors"))
    return user


@pytest.fixture
def narrow(settings):
    def to(hook, mine):
        Tag.objects.create(job_id=mine.job_id, name="mine")
        settings.DEADLETTER = {"ACCESS": f"{__name__}.{hook.__name__}"}

    return to


@pytest.mark.parametrize("hook", [sees_mine, acts_on_mine])
@pytest.mark.parametrize(("verb", "state"), [("replay", "replaying"), ("dismiss", "dismissed")])
def test_a_command_leaves_out_what_is_not_covered(user, narrow, deadletter, hook, verb, state):
    mine, _other = dead(), dead()
    narrow(hook, mine)
    assert deadletter(verb, "--all", "--as=sam", "--json")[1]["ready"] == 1
    assert deadletter(verb, *BY_SAM)[0] == 0
    assert states(DeadLetter) == [state, "open"]


def test_nobody_acts_on_what_they_may_not_see(client, user, narrow):
    mine, other = dead(), dead()
    narrow(sees_mine, mine)
    signed = selection.sign({other.pk: other.revision}, "replay")
    answer = client.post(url("deadletter_replay"), {"selection": signed, "reason": "x"})
    assert answer.status_code == 403
    with pytest.raises(PermissionDenied):
        pausing.pause(Key.Kind.TASK_PAUSE, other.task, user=user, reason="x")


def test_the_preview_of_settling_marks_what_is_not_covered(client, user, narrow, deadletter):
    mine, other = doubts.in_doubt(), doubts.in_doubt()
    narrow(acts_on_mine, mine)
    assert "Your permission does not cover it" in client.get(for_all("settle")).text
    (effect,) = deadletter("settle", "--all", "--as=sam", "--json")[1]["effects"]
    assert (effect["ready"], effect["blocked"]) == (1, 1)
    both = [mine.pk, other.pk]
    assert console.settle(both, "charge", happened=True, user=user, reason="x") == [mine.pk]


def test_a_dead_letters_page_offers_only_what_is_covered(client, user, narrow):
    mine, other = dead(), dead()
    narrow(acts_on_mine, mine)
    for letter in mine, other:
        page = client.get(url("deadletter_change", letter.pk)).text
        for action in "replay", "dismiss":
            assert (url(f"deadletter_{action}", letter.pk) in page) is (letter == mine)


@pytest.mark.postgres
def test_the_list_for_someone_with_a_few_tagged_jobs_reads_no_others(client, user, narrow):
    def jobs_read():
        sql = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables"
        return store.query(f"{sql} WHERE relname = '{store.JOB}'")[0][0]

    narrow(sees_mine, mine := dead())
    enqueue_many(tasks.echo, [{}] * 2000)
    store.query(f"ANALYZE {store.JOB}, {Tag._meta.db_table}")
    before = jobs_read()
    shown = client.get(url("job_changelist")).context["cl"]
    assert list(shown.result_list) == [mine.job]
    assert jobs_read() - before < 100


def test_no_page_shows_an_audit_entry_that_the_log_hides(client, user, narrow, deadletter):
    mine, other = dead(), dead()
    stale = {"selection": selection.sign({mine.pk: mine.revision}, "dismiss"), "reason": "x"}
    console.dismiss([mine.pk, other.pk], user=person("kim"), reason="about another tenant")
    console.reopen([mine.pk], user=user, reason="only about mine")
    console.dismiss([mine.pk, dead().pk], user=person("kai"), reason="about another tenant")
    narrow(sees_mine, mine)
    pages = [
        client.get(url("job_change", mine.job_id)).text,
        client.get(url("deadletter_change", mine.pk)).text,
        deadletter("show", mine.pk, "--as=sam")[1],
    ]
    assert all("only about mine" in page for page in pages)
    pages += [
        client.get(url("deadletter_replay", mine.pk)).text,
        client.post(url("deadletter_dismiss"), stale, follow=True).text,
    ]
    assert [page for page in pages if re.search("another tenant|by kim|by kai", page)] == []


@pytest.mark.parametrize(
    "command",
    [
        *(f"{verb} --all" for verb in ("replay", "dismiss", "settle", "list", "groups", "export")),
        "show {letter}",
        "jobs --state=all",
        "jobs show {job}",
        "cancel {job}",
        "run-now {job}",
        "erase {dead_job}",
        "replays",
        "replays show {replay}",
        "pause",
        "resume --task={task}",
    ],
)
def test_no_command_shows_its_user_what_the_pages_hide(user, narrow, deadletter, command):
    mine, hidden, kim = dead(), doubts.in_doubt(1, task=tasks.keyed), person("kim")
    made = replay(kim, dead(2, task=tasks.keyed), now=False, at=tomorrow(), reason="keyed").replay
    waiting = tasks.keyed.using(run_after=tomorrow()).enqueue(3)
    pausing.pause(Key.Kind.TASK_PAUSE, hidden.task, user=kim, reason="a migration")
    ids = {"letter": hidden.pk, "dead_job": hidden.job_id, "job": waiting.id, "replay": made.pk}
    arguments = command.format(**ids, task=hidden.task).split()
    assert "keyed" in deadletter(*arguments, "--as=sam")[1]
    narrow(sees_mine, mine)
    assert "keyed" not in deadletter(*arguments, "--as=sam")[1]


def tomorrow():
    return timezone.now() + timedelta(days=1)


@pytest.mark.parametrize("by", ["ACCESS", "a filter"])
def test_a_long_list_that_depends_on_tags_says_which_jobs_it_has(
    client, user, settings, monkeypatch, by
):
    def listed(query=""):
        page = client.get(f"{url('job_changelist')}?{narrowing}{query}")
        return [job.pk for job in page.context["cl"].result_list], told(page)

    *mine, _other = map(int, enqueue_many(tasks.echo, [{}] * 4))
    Tag.objects.bulk_create(Tag(job_id=job, name="mine") for job in mine)
    narrowing = "" if by == "ACCESS" else "tag=mine"
    settings.DEADLETTER = {} if narrowing else {"ACCESS": f"{__name__}.sees_mine"}
    monkeypatch.setattr(jobs, "MOST_LISTED", 3)
    assert listed() == (mine[::-1], "")

    monkeypatch.setattr(jobs, "MOST_LISTED", 2)
    (newest, warning), (oldest, other_warning) = listed(), listed("&o=7")
    assert (newest, set(oldest)) == (mine[:0:-1], set(mine[:2]))
    assert "newest 2 are listed" in warning and "oldest 2 are listed" in other_warning
    assert client.get(f"{url('job_cancel')}?scope=list&{narrowing}").context["plan"].matched == 3


def test_only_the_selected_dead_letters_need_to_be_covered(user, narrow):
    first, between, last = dead(), dead(), dead()
    narrow(acts_on_mine, first), narrow(acts_on_mine, last)
    roles.require(user, roles.DISMISS, [first.pk, last.pk])
    with pytest.raises(PermissionDenied, match=f"dead letter {between.pk} of"):
        roles.require(user, roles.DISMISS, [first.pk, between.pk, last.pk])
