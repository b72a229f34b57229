"""The list's filters, the search, the export and the detail page, in the console and the shell."""

import csv
import json
import re
from io import BytesIO, StringIO, TextIOWrapper

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_deadletter import errors
from django_deadletter.management.subcommands._terminal import progress, table
from django_deadletter.models import Attempt, AuditEvent, DeadLetter, Effect, Job, Tag
from django_deadletter.monitoring.inspection import export, timeline, tracebacks
from django_deadletter.services.replay import driver
from django_deadletter.store import audit
from tests.support import inline
from tests.support.letters import dead, many_dead, outage, person, replay, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")

ODD = ["\0", "%", "_", "\\", "9" * 40, "'\"", "(", "²", ":", "x" * 5000]


@pytest.fixture
def user(db, client):
    client.force_login(user := person("sam"))
    return user


def tagged(name, *args, **kwargs):
    letter = dead(*args, **kwargs)
    Tag.objects.create(job_id=letter.job_id, name=name)
    return letter


def listed(client, name="deadletter", **filters):
    return list(client.get(url(f"{name}_changelist"), filters).context["cl"].result_list)


def found(client, query):
    """The ids of the dead letters, the jobs and the effects on the page, each newest first."""
    page = client.get(url("deadletter_search"), {"q": query}).context["page"]
    kinds = [(x.letters, x.jobs, [effect for effect, _kept in x.effects]) for x in page]
    return [sorted((x.pk for rows in kinds for x in rows[at]), reverse=True) for at in range(3)]


def exported(client, **filters):
    return client.get(url("deadletter_export"), filters).getvalue().decode("utf-8-sig")


def test_each_filter_narrows_the_list_the_export_and_the_preview(client, user):
    dead()
    letter = tagged("order:7", error=errors.NotFound(reason="gone"))
    columns = ["error_type", "environment", "queue", "source", "owner", "fingerprint"]
    values = dict.fromkeys(columns, "other")
    DeadLetter.objects.filter(pk=letter.pk).update(**values, died_at="2001-01-01T00:00Z")
    values |= {"reason": "gone", "category__exact": "not_found", "tag": "order:7", "q": "order 7"}
    for name, value in (values | {"died_at__lt": "2001-01-01T00:01"}).items():
        assert listed(client, **{name: value}) == [letter], name
        assert json.loads(exported(client, format="jsonl", **{name: value}))["id"] == letter.pk
        assert "1 dead letter matches" in client.get(url("deadletter_replay"), {name: value}).text
    assert len(listed(client, queue=["default", "other"])) == 2


def test_a_filter_with_many_values_offers_a_few_and_a_box(client, user):
    many_dead(60)
    for letter in DeadLetter.objects.all():
        DeadLetter.objects.filter(pk=letter.pk).update(reason=f"trouble {letter.pk}")
    page = client.get(url("deadletter_changelist"), {"queue": "default"}).text
    assert page.count("reason=trouble") == 6
    assert page.count('<option value="trouble') == 50
    assert '<input type="hidden" name="queue" value="default">' in page
    assert "Queue: default ✕" in page


def test_a_bad_time_is_refused_aloud(client, user):
    bad = {"died_at__gte": "yesterday"}
    assert "not valid" in client.get(url("deadletter_changelist"), bad, follow=True).text
    assert client.get(url("deadletter_export"), bad).status_code == 400
    assert client.get(url("deadletter_export"), {"format": "xls"}).status_code == 400


def test_one_search_finds_an_order_in_every_state(client, user):
    letter = dead(8821, task=tasks.keyed)
    dead(88210, task=tasks.keyed)
    waiting = int(tasks.echo.enqueue().id)
    Tag.objects.create(job_id=waiting, name="order:8821")
    kept = Effect.objects.create(
        idempotency_key="order:8821", key="at-provider", job_id=10**9, token=1, can_settle_itself=0
    )
    Effect.objects.update(state="done")
    kept.tags.create(name=kept.idempotency_key)
    for query in ("8821", "ORDER 8821", "order:8821", "#8821"):
        assert found(client, query) == [[letter.pk], [waiting, letter.job_id], [kept.pk]]
    assert found(client, f"job:{letter.job_id}") == [[letter.pk], [letter.job_id], []]
    assert found(client, f"letter:{letter.pk}") == [[letter.pk], [], []]
    assert found(client, "at-provider") == [[], [], [kept.pk]]
    assert len(found(client, "provider down")[0]) == 2
    assert [job.pk for job in listed(client, "job", tag="order:8821")] == [waiting]


@pytest.mark.parametrize("rest", ["", " 0a1b2c3d"])
def test_a_search_finds_a_bridged_job_by_its_id_in_the_other_queue(client, user, rest):
    task_id, letter, _other = "5f0c1d52-8f0e-4c55-9a3b-6d1e7a20c9b4", dead(), dead()
    Job.objects.filter(pk=letter.job_id).update(source="celery", origin=task_id + rest)
    assert found(client, task_id) == [[letter.pk], [letter.job_id], []]
    assert listed(client, q=task_id) == [letter]
    assert found(client, task_id[:-1]) == [[], [], []]


def test_a_search_that_matches_too_many_jobs_asks_for_another_word(client, user, monkeypatch):
    monkeypatch.setattr("django_deadletter.monitoring.inspection.search.MANY", 1)
    first, second = tagged("region:eu"), tagged("region:us")
    assert found(client, "region") == [[second.pk, first.pk], [], []]
    assert "Add a word" in client.get(url("deadletter_search"), {"q": "region"}).text
    assert len(listed(client, "job", q="region")) == 2
    monkeypatch.setattr("django_deadletter.monitoring.inspection.search.LISTED", 1)
    page = client.get(url("job_changelist"), {"q": "region"})
    assert (page.context["cl"].result_count, "only some are listed" in page.text) == (1, True)
    assert len(listed(client, q="region")) == 2


def test_odd_text_is_only_text_and_never_matches_everything(client, user):
    dead(error=errors.NotFound(reason="gone"))
    for text in ODD:
        assert found(client, text) == [[], [], []]
        assert listed(client, q=text) == listed(client, reason=text, tag=text) == []
        assert listed(client, "auditevent", q=text) == []
    assert "0 dead letters match" in client.get(url("deadletter_replay"), {"q": "\0"}).text


def test_a_search_cannot_confirm_a_secret_and_finds_a_masked_address(client, user):
    letter = dead(password="hunter2-zebra", error=errors.NotFound(reason="no amy@example.com"))
    assert found(client, "hunter2-zebra") == [[], [], []]
    assert found(client, "amy@example.com")[0] == found(client, "al@example.com")[0] == [letter.pk]
    assert "zebra" not in client.get(url("deadletter_search"), {"q": "password=zebra"}).text


def test_an_export_is_redacted_and_its_text_stays_text(client, user):
    dead("\0\ud800", password="hunter2-zebra", error=errors.NotFound("hunter2-zebra"))
    for text in ("=1+1", "+1", "-1", "@a", " =1", "\uff1d1", "007", "12e3"):
        DeadLetter.objects.update(task=text, owner="a\r\n=b")
        (row,) = csv.DictReader(StringIO(exported(client)))
        assert (row["task"], row["owner"]) == (f"'{text}", "a\\r\\n=b")
    assert json.loads(row["arguments"])["password"] == "[redacted]"
    assert json.loads(exported(client, format="jsonl"))["task"] == "12e3"
    assert "zebra" not in exported(client) + exported(client, format="jsonl")


def test_an_export_reads_in_batches_and_cuts_large_arguments(script):
    many_dead(20)
    dead("begins " + "lorem " * 20_000)
    with CaptureQueriesContext(connection) as queries:
        ids = list(DeadLetter.objects.order_by("pk").values_list("pk", flat=True))
        lines = list(export.lines(export.records(ids), "jsonl"))
    assert (len(lines), len(queries)) == (21, 6)
    assert "begins lorem" in lines[-1]
    assert len(lines[-1]) < 12_000


def test_an_export_streams_under_asgi_too(async_client, user):
    letter = dead()
    async_client.force_login(user)

    async def read():
        response = await async_client.get(url("deadletter_export"), {"format": "jsonl"})
        return b"".join([chunk async for chunk in response.streaming_content])

    assert json.loads(async_to_sync(read)())["id"] == letter.pk


def only_mine(user, action):
    return {"tags": ["mine"]} if user.username == "sam" else None


def test_the_access_hook_narrows_every_list_page_search_and_export(
    client, user, settings, deadletter
):
    mine, also_mine, other = tagged("mine"), tagged("mine"), tagged("theirs")
    own, mixed = replay(user, mine), replay(user, also_mine, other)
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_mine"}

    assert listed(client, state="all") == [also_mine, mine]
    assert [job.pk for job in listed(client, "job")] == [also_mine.job_id, mine.job_id]
    assert (listed(client, "replay"), listed(client, "auditevent")) == ([own.replay], [own.event])
    hidden = {"deadletter": other, "job": other.job, "replay": mixed.replay}
    for name, row in (hidden | {"auditevent": mixed.event}).items():
        assert client.get(url(f"{name}_change", row.pk)).status_code == 404
    assert url("replay_change", mixed.replay.pk) not in (
        client.get(url("deadletter_change", also_mine.pk)).text
    )
    assert found(client, "theirs") == [[], [], []]
    assert "theirs" not in exported(client, state="all")
    assert deadletter("list", "--state=all", "--as=sam", "--json")[1]["matched"] == 2
    assert deadletter("show", other.pk, "--as=sam")[0] == 1


def test_search_and_export_need_the_permission_to_view(client, db):
    client.force_login(person("nobody", None))
    assert client.get(url("deadletter_search"), {"q": "1"}).status_code == 403
    assert client.get(url("deadletter_export")).status_code == 403


def test_the_navigation_offers_only_the_pages_that_one_may_open(client, db):
    client.force_login(person("narrow", None, ["view_job"]))
    page = client.get(url("job_changelist")).text
    assert re.findall(r'aria-current="true">([^<]*)', page) == ["Jobs"]
    assert url("deadletter_search") not in page
    assert url("replay_changelist") not in page


def test_the_detail_page_says_what_to_do_next(client, user, script):
    def steps(letter):
        return " ".join(client.get(url("deadletter_change", letter.pk)).context["next_steps"])

    assert "Rotate the key" in steps(dead(error=errors.Unauthorized()))
    letter = dead()
    assert "provider is back" in steps(letter)
    script.append("ok")
    replay(user, letter)
    assert "A replay has it" in steps(letter)
    inline.drain()
    assert "Nothing is left" in steps(letter)
    letter = dead(7, task=tasks.keyed)
    script.append("ok")
    tasks.keyed.enqueue(7)
    inline.drain()
    assert "Its work is done" in steps(letter)


def test_one_timeline_has_attempts_edits_notes_and_replays(client, user, script):
    letter = dead()
    changes = [{"field": "to", "old": "<b>", "new": "amy@example.com"}]
    for action, details in (("edit", {"changes": changes}), ("note", {})):
        audit.record(
            AuditEvent.Action(action),
            [letter.pk],
            actor=audit.Actor("bo"),
            reason="why",
            details=details,
        )
    replay(user, letter)
    script.append(outage())
    inline.drain()
    driver.drive()

    response = client.get(url("deadletter_change", letter.pk))
    entries = response.context["timeline"]
    assert [e.kind for e in entries] == ["enqueued", "attempt", "edit", "note", "replay", "attempt"]
    assert entries[4].outcome == "failed_same"
    assert "&quot;&lt;b&gt;&quot;" in response.text
    assert "a***@example.com" in response.text
    assert "<mark>" in response.text


def test_a_long_timeline_keeps_both_ends(script):
    job = dead().job
    times = dict.fromkeys(["started_at", "finished_at"], job.finished_at)
    Attempt.objects.bulk_create(Attempt(job=job, number=n, **times) for n in range(2, 201))
    titles = [entry.title for entry in timeline.of(job)]
    assert len(titles) == 52
    assert {"Attempt 1", "… 150 more …", "Attempt 200"} < set(titles)


def test_a_secret_that_was_edited_away_stays_masked(client, user):
    letter = dead(password="hunter2-zebra")
    Job.objects.update(
        original_payload=letter.job.payload,
        payload='{"args": [], "kwargs": {"password": "other-one"}}',
        checkpoint='"saw hunter2-zebra"',
    )
    page = client.get(url("deadletter_change", letter.pk)).text
    assert "Arguments as enqueued" in page
    assert "zebra" not in page


def test_the_projects_own_frames_are_told_from_libraries():
    text = (
        "Traceback (most recent call last):\n"
        '  File "/srv/shop/tasks.py", line 3, in pay\n    charge()\n'
        '  File "/venv/lib/python3.13/site-packages/shop/pay.py", line 1, in charge\n    post()\n'
        '  File "/venv/lib/python3.13/site-packages/httpx/api.py", line 9, in post\n'
        "  +-+---- 1 ----\n"
        '    |   File "/usr/lib/python3.13/ssl.py", line 2, in read\n    |     raise\n'
        "OSError: no\n"
    )
    parts = tracebacks.parts(text, "shop.tasks.pay")
    assert [part.kind for part in parts] == [
        "text",
        "own",
        "own",
        "library",
        "text",
        "library",
        "text",
    ]
    assert "".join(part.text for part in parts) == text


def test_list_prints_a_table_of_the_newest_that_match(deadletter):
    first, second = tagged("order:7"), dead(error=errors.NotFound(reason="gone"))
    code, text = deadletter("list", "--limit", 1)
    assert code == 0
    assert re.search(rf"ID +STATE.*\n{second.pk} +open .* gone\n2 dead letters. These", text)
    for option in ("--tag=order:7", "--search=order 7", "--category=transient"):
        assert [x["id"] for x in deadletter("list", option, "--json")[1]["dead_letters"]] == [
            first.pk
        ]
    assert deadletter("list", "--before=2001-01-01") == (0, "0 dead letters.\n")
    assert deadletter("list", "--since=soon")[0] == deadletter("list", "--limit=0")[0] == 2
    assert deadletter("replay", "--tag=order:7", "--json")[1]["matched"] == 1


def test_show_tells_the_story_and_refuses_an_unknown_id(deadletter):
    letter = dead(8821, task=tasks.keyed, error=errors.InvalidInput("bad\x1b[2J"))
    code, text = deadletter("show", letter.pk)
    assert code == 0
    for part in ("Fix the data first", "order:8821", '"order_id": 8821', "Traceback", "Attempt 1"):
        assert part in text
    assert "\x1b" not in text
    assert deadletter("show", letter.pk, "--json")[1]["verdict"] == "needs_choice"
    assert deadletter("show", letter.pk + 1)[0] == 1


def test_export_writes_to_the_output_or_to_a_new_file(deadletter, tmp_path):
    letter, file = dead(), tmp_path / "letters.csv"
    assert deadletter("export", "--json")[1]["id"] == letter.pk
    assert deadletter("export", "--output", file) == (0, f"Wrote 1 dead letter to {file}.\n")
    assert file.read_bytes().decode() == deadletter("export")[1]
    assert deadletter("export", "--output", file)[0] == 1


def test_tables_align_and_progress_shows_only_on_a_terminal(monkeypatch):
    assert table(["a", "n"], [["x\ny", 1000], ["", 2]]) == [
        "A         N",
        "x\\ny  1,000",
        "-         2",
    ]
    assert progress([], 0, "Working").disable
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with progress([], 0, "Working") as bar:
        assert not bar.disable


def test_exports_and_json_output_are_strict_json(client, user, deadletter):
    letter = dead(a=float("nan"), b=[float("inf"), float("-inf"), 1.5], c="NaN Café")
    (row,) = csv.DictReader(StringIO(exported(client)))
    for found in (
        json.loads(exported(client, format="jsonl"))["arguments"],
        json.loads(row["arguments"]),
        deadletter("show", letter.pk, "--json")[1]["arguments"],
    ):
        assert found == {"a": "NaN", "b": ["Infinity", "-Infinity", 1.5], "c": "NaN Café"}


def test_a_csv_says_that_it_is_utf_8_whatever_the_locale(client, user):
    dead(name="Café")
    output = TextIOWrapper(written := BytesIO(), encoding="ascii")
    call_command("deadletter", "export", stdout=output)
    assert written.getvalue() == client.get(url("deadletter_export")).getvalue()
    assert written.getvalue().startswith(b'\xef\xbb\xbf"id",')
    assert "Café".encode() in written.getvalue()


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize("format", export.FORMATS)
def test_an_export_has_the_lists_own_zone_and_its_offset(client, user, settings, format, use_tz):
    dead()
    DeadLetter.objects.update(died_at="2030-02-01T03:00Z")
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Tokyo" if use_tz else "America/Lima"
    day = {"died_at__gte": "2030-01-31", "died_at__lt": "2030-02-01", "format": format}
    # As a middleware would, it sets the zone only until the view has returned.
    with timezone.override("America/Lima"):
        response = client.get(url("deadletter_export"), day)
    assert b'"2030-01-31T22:00:00-05:00"' in response.getvalue()


def test_show_opens_every_attempt_and_its_error(deadletter):
    letter = dead()
    times = dict.fromkeys(["started_at", "finished_at"], letter.died_at)
    Attempt.objects.bulk_create(
        Attempt(
            job=letter.job,
            number=n,
            message=f"crash {n}.",
            traceback=n % 2 * f"trace {n}.",
            **times,
        )
        for n in range(2, 72)
    )
    assert "71 attempts failed. --attempt N" in deadletter("show", letter.pk)[1]
    assert deadletter("show", letter.pk, "--attempt", 21)[1].endswith("trace 21.\n")
    assert deadletter("show", letter.pk, "--attempt", 22)[1].endswith("crash 22.\n")
    every = deadletter("show", letter.pk, "--attempt", "all", "--json")[1]["attempts"]
    assert [attempt["number"] for attempt in every] == list(range(1, 72))
    for number, code in ((72, 1), (2**40, 1), (0, 2), ("last", 2)):
        assert deadletter("show", letter.pk, "--attempt", number)[0] == code
