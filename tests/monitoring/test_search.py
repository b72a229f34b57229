"""What the search finds, and in which order."""

from datetime import timedelta
from importlib import import_module

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_deadletter import effect
from django_deadletter.models import Effect, EffectTag, Job, Key, Tag
from django_deadletter.monitoring.inspection import arguments, findings, search
from django_deadletter.store import db, retention
from django_deadletter.testing import run_jobs
from tests.support.letters import dead, person, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("script", "lead")


def page(client, query, **more):
    return client.get(url("deadletter_search"), {"q": query, **more})


def keys(client, query, **more):
    return [finding.key for finding in page(client, query, **more).context["page"]]


def letters(client, query):
    """The dead letters that the search finds, and that the list finds too."""
    found = [x for finding in page(client, query).context["page"] for x in finding.letters]
    listed = client.get(url("deadletter_changelist"), {"q": query}).context["cl"].result_list
    assert set(found) == set(listed)
    return found


def succeed(order, *names):
    """Run a job with the key "order:…" that has these effects."""
    tasks.script[:] = [lambda *_, **__: [effect(name, lambda key: 1) for name in names]]
    job_id = int(tasks.keyed.enqueue(order).id)
    run_jobs()
    return job_id


def prune_jobs():
    Job.objects.update(finished_at=timezone.now() - timedelta(days=8))
    retention.prune_batch(retention.RULES[0])
    assert not Job.objects.exists()


@pytest.mark.parametrize("many", [1000, 2])
def test_the_exact_key_comes_first_however_it_is_typed(client, monkeypatch, many):
    monkeypatch.setattr(search, "MANY", many)
    monkeypatch.setattr(findings, "MOST_LETTERS", many)
    dead(300, task=tasks.keyed)
    for order in 700, 701, 702:
        dead(f"{order}:instalment:300", task=tasks.keyed)
    for query in "order 300", "order-300", "Order 300?", '"order:300"', "order #300.":
        first, *others = page(client, query).context["page"]
        assert (first.key, len(first.letters), len(first.jobs)) == ("order:300", 1, 1), query
        assert others[0].key == "order:702:instalment:300"


def test_exact_matches_that_are_left_out_are_not_said_to_be_there(client, monkeypatch):
    monkeypatch.setattr(search, "MANY", 1)
    for order in 700, 701:
        Tag.objects.create(job_id=succeed(order), name="customer:17")
    answer = page(client, "customer:17")
    assert not answer.context["page"]
    assert "this page leaves them out" in answer.text and "Open the jobs as a list" in answer.text


def test_a_key_has_all_its_effects_and_further_keys_are_on_further_pages(client, monkeypatch):
    names = ["charge", *(f"mail {n}" for n in range(30))]
    succeed(800, *names)
    succeed("800:refund", "refund")
    monkeypatch.setattr("django_deadletter.admin.pages.search._KEYS_A_PAGE", 1)
    (finding,) = page(client, "order 800").context["page"]
    assert [row.name for row, _kept in finding.effects] == names
    assert keys(client, "order 800", page=2) == ["order:800:refund"]

    monkeypatch.setattr(findings, "MOST_EFFECTS_OF_A_KEY", 2)
    Effect.objects.filter(name="mail 20").update(state="started")
    shown = page(client, "order 800")
    assert [row.name for row, _kept in shown.context["page"][0].effects] == ["charge", "mail 20"]
    assert "Its journal has more entries" in shown.text


def test_a_tag_finds_the_effects_of_a_job_that_was_pruned(client, monkeypatch):
    job, other = succeed("a", "charge"), succeed("b", "charge")
    Tag.objects.bulk_create(Tag(job_id=job, name=name) for name in ("invoice:400", "user:900"))
    Tag.objects.create(job_id=other, name="invoice:400:copy")
    prune_jobs()
    assert keys(client, "Invoice 400") == ["order:a", "order:b"]
    assert keys(client, "user 900") == ["order:a"]
    assert keys(client, "invoice 900") == keys(client, "user 90") == []
    assert "Its job is no longer kept" in page(client, "user 900").text
    monkeypatch.setattr(search, "MANY", 1)
    assert keys(client, "invoice 400") == ["order:a"]

    Key.objects.all().delete()
    Effect.objects.update(state_changed_at=timezone.now() - timedelta(days=100))
    for rule in retention.due():
        retention.prune_batch(rule)
    assert not EffectTag.objects.exists()


def test_a_pruned_jobs_effects_are_found_by_its_key_its_id_and_the_provider_key(client):
    job = succeed("700:instalment:300", "charge")
    sent = Effect.objects.get().key
    prune_jobs()
    for query in "700", "order 700", "instalment 300", f"job:{job}", f" {sent.upper()}\n":
        assert keys(client, query) == ["order:700:instalment:300"], query
    assert page(client, "700").context["page"][0].tags == []

    # Release 0.1.0 pruned without leaving the key, and its migration may be run twice.
    EffectTag.objects.all().delete()
    migration = import_module("django_deadletter.migrations.0003_data_and_indexes")
    for _ in range(2):
        db.query(migration.KEYS_OF_PRUNED_JOBS)
    assert (keys(client, "700"), EffectTag.objects.count()) == (["order:700:instalment:300"], 1)


@pytest.mark.parametrize("more", ["", "long " * 390], ids=["short", "long"])
def test_a_job_is_found_by_whole_words_in_every_state(client, more):
    job = Job.objects.filter(pk=tasks.keyed.enqueue(f"Inv8821-x заказ {more}").id)
    for state in Job.State.values:
        ends = state in ("succeeded", "skipped", "cancelled", "dead")
        job.update(
            state=state,
            finished_at=timezone.now() if ends else None,
            blocked_on=1 if state == "blocked" else None,
            token=1,
            worker="one",
            reason="why " * 20,
        )
        for query in "8821", "ORDER inv8821-X", "заказ":
            assert search.Search(query).jobs(job, 10) == [job.get().pk], (state, query)
    assert keys(client, "882") == keys(client, "orde") == []


def test_a_dead_letter_is_found_by_an_id_in_long_arguments_and_after_its_replay(client):
    letter = dead(ids=list(range(7000, 7800)))
    assert letters(client, "7799") == [letter]
    Job.objects.update(state="succeeded", replays=1, reason="")
    assert letters(client, "7799") == [letter]


def test_a_tag_that_many_jobs_have_still_finds_every_dead_letter(client, monkeypatch):
    monkeypatch.setattr(search, "LISTED", 1)
    *tagged, _other = dead(), dead(), dead(), dead()
    Tag.objects.bulk_create(Tag(job_id=letter.job_id, name="region:eu") for letter in tagged)
    assert set(letters(client, "region")) == set(tagged)


@pytest.mark.postgres
def test_no_search_reads_every_job_tag_or_effect(client):
    """It also shows that the queries' expressions are those of the indexes."""
    dead(7700, task=tasks.keyed)
    with CaptureQueriesContext(connection) as queries:
        for query in "order 7700", "7700", "zebra", "5f0c1d52-8f0e-4c55-9a3b-6d1e7a20c9b4":
            findings.Findings(person(query), query)
    plans = ""
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL enable_seqscan = off; SET LOCAL enable_indexscan = off")
        # Reading all of this one can be the cheapest plan while the table has one row.
        cursor.execute("DROP INDEX deadletter_tag_name")
        for sql in (each["sql"] for each in queries if each["sql"].startswith("SELECT")):
            cursor.execute(f"EXPLAIN {sql}")
            plans += "\n".join(line for (line,) in cursor.fetchall())
    for name in "job_words", "tag_words", "effecttag_words", "effect_key", "job_request":
        assert f"deadletter_{name}" in plans
    for table in "job", "tag", "effect", "effecttag":
        assert f"Seq Scan on django_deadletter_{table} " not in plans


def test_a_request_id_finds_the_jobs_of_that_request(client):
    letter, _other = dead(700, task=tasks.keyed), dead()
    Job.objects.filter(pk=letter.job_id).update(request_id="4bf92f35-aB")
    for query in "4bf92f35-aB", ' "4bf92f35-aB", ':
        assert letters(client, query) == [letter]
        assert page(client, query).context["page"][0].jobs == [letter.job]
    assert keys(client, "4bf92f35") == []


def test_a_task_is_found_by_its_short_name_or_its_whole_one(client):
    letter, _other = dead(700, task=tasks.keyed), dead()
    assert letters(client, "keyed") == letters(client, letter.task) == [letter]
    assert letters(client, "eyed") == []
    listed = client.get(url("job_changelist"), {"q": "keyed"}).context["cl"].result_list
    assert list(listed) == [letter.job]


def test_a_dead_letter_is_found_by_an_argument(client):
    letter = dead(invoice_id=7700, to="amy@example.com", lines=[{"sku": "Café-9x"}], who="Ann Lee")
    dead(invoice_id=77001, customer="x", to="bo@example.com")
    for query in "7700", "invoice 7700", "invoice-7700?", "amy@example.com", "Café-9x", "Ann Lee":
        assert letters(client, query) == [letter], query
    for query in "customer 7700", "invoice_id", "770", "Ann":
        assert letters(client, query) == [], query


def test_no_secret_finds_a_dead_letter_even_if_it_was_stored_in_clear(client, monkeypatch):
    monkeypatch.setattr(arguments, "MOST_COMPARED", 1)
    dead(), dead()
    Job.objects.update(payload='{"args":[],"kwargs":{"password":"zebra77","pin_hint":"zebra77"}}')
    dead(password="otter88")
    for query in "zebra77", "otter88", "[redacted]":
        assert letters(client, query) == []
        assert "were compared" not in page(client, query).text


def test_it_is_said_when_not_every_argument_was_compared(client, deadletter, monkeypatch):
    monkeypatch.setattr(arguments, "MOST_COMPARED", 1)
    _older, newer = dead(shop=7700), dead(shop=7700)
    assert "were compared" in page(client, "7700").text
    assert "were compared" in client.get(url("deadletter_changelist"), {"q": "7700"}).text
    assert letters(client, "7700") == [newer]
    assert deadletter("list", "--search=7700")[0] == 1


def test_a_match_behind_the_same_number_under_another_name_is_not_denied(client, monkeypatch):
    monkeypatch.setattr(arguments, "MOST_COMPARED", 1)
    dead(order_id=7700), dead(cents=7700)
    assert "were compared" in page(client, "order 7700").text
    keyed = dead(7700, task=tasks.keyed)
    assert letters(client, "order 7700") == [keyed]
    assert "were compared" not in page(client, "order 7700").text


def test_no_word_of_a_long_query_is_dropped(client):
    dead("a:b:c:d:e:f:g:h:i:j:k", task=tasks.keyed)
    assert letters(client, "a b c d e f g h i j k")
    assert letters(client, "a b c d e f g h i j k z") == []


def only_echo(user, action):
    return {"tasks": [tasks.echo.module_path]}


def test_what_a_permission_hides_is_said_to_be_hidden_whether_or_not_it_exists(client, settings):
    succeed(800, "charge")
    dead(shop=7700)
    assert "hidden," not in page(client, "order 800").text
    client.force_login(person("clerk", None, ["view_deadletter"]))
    shown = page(client, "order 800")
    assert "Jobs and effects are hidden" in shown.text
    assert "Nothing was found that you may see" in shown.text

    client.force_login(person("narrow"))
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_echo"}
    for query in "order 800", "order 801", "7700":
        assert keys(client, query) == []
        assert "outside them are hidden" in page(client, query).text


def test_a_settled_effect_shows_when_it_began_and_when_it_was_settled(client):
    job = succeed(800, "charge")
    Effect.objects.update(started_at="2030-01-02T03:04Z", settled_at="2030-01-05T06:07Z")
    for shown in page(client, "order 800"), client.get(url("job_change", job)):
        assert "2030-01-02 03:04:00" in shown.text
        assert "Settled 2030-01-05 06:07:00" in shown.text
