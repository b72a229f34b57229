"""The Tasks page, a task's own page, and the work done on the overview."""

import re
import sys
from datetime import timedelta
from functools import partial
from html import unescape

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from django.utils.html import strip_tags

from django_deadletter.core import figures
from django_deadletter.models import BacklogPeak, Job, Key
from django_deadletter.services import pausing
from django_deadletter.store import counters
from django_deadletter.store.activity import SHORTEST
from tests.support import inline
from tests.support.activity import ran
from tests.support.letters import dead, person, url
from tests.testapp import tasks

ECHO, SCRIPTED = tasks.echo.module_path, tasks.scripted.module_path
pytestmark = pytest.mark.usefixtures("lead", "script")


def listed(client, **query):
    return client.get(url("taskactivity_changelist"), query)


def page_of(client, name, **query):
    return client.get(url("taskactivity_task"), {"name": name, **query})


def words(html):
    return " ".join(unescape(strip_tags(html)).split())


def row_of(response, name):
    rows = re.findall(r"<tr>.*?</tr>", response.text, re.DOTALL)
    return next(row for row in rows if words(row).split()[0] == name)


def names(response):
    return [row.name for row in response.context["page"]]


def one_task_and_one_shop(user, action):
    return {"tasks": [ECHO], "tags": ["shop:1"]}


def one_shop(user, action):
    return {"tags": ["shop:1"]}


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_row_has_the_tasks_figures_for_each_span(client, settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Kolkata"
    ran(ECHO, waits=[0.35] * 100, runs=[1.2] * 94 + [45] * 6, failed=25)
    ran(ECHO, ago=timedelta(hours=5))
    ran(ECHO, ago=timedelta(days=5))
    assert words(row_of(listed(client), ECHO)) == (
        f"{ECHO} 75 1.3 a minute 25% 25 of 100 "
        "p50 ≈ 350 ms p95 ≈ 390 ms p50 ≈ 1.3 s p95 ≈ 41 s 0 none open"
    )
    for span, attempts in {"hour": 100, "day": 101, "week": 102, "nonsense": 100}.items():
        for page in listed(client, span=span), page_of(client, ECHO, span=span):
            assert f"25 of {attempts}" in page.text and "is an estimate" in page.text
            assert sum(bar["total"] for bar in page.context["charts"][0]["bars"]) == attempts


def test_the_backlog_is_what_is_due_and_every_count_links_to_as_many_rows(client, lead):
    dead()
    pausing.pause(Key.Kind.TASK_PAUSE, SCRIPTED, user=lead, reason="a migration")
    tasks.scripted.enqueue()
    inline.run_once()
    tasks.scripted.enqueue(), tasks.echo.enqueue()
    Job.objects.filter(state="blocked").update(run_at=timezone.now() - timedelta(hours=3))
    tasks.scripted.using(run_after=timezone.now() + timedelta(days=1)).enqueue()

    row = row_of(listed(client), SCRIPTED)
    assert words(row).endswith("2 oldest 3 hours and 1 scheduled 1 open")
    assert "Paused task" in row and "Paused" not in row_of(listed(client), ECHO)
    links = re.findall(r'href="([^"]*\?task=[^"]*)">(\d+)', row + page_of(client, SCRIPTED).text)
    assert [int(count) for _, count in links] == [2, 1, 1, 1, 1, 0, 0, 1]
    for address, count in links:
        assert client.get(unescape(address)).context["cl"].result_count == int(count)


def test_the_backlogs_chart_has_the_present_and_tells_no_sample_from_no_backlog(client):
    def chart():
        page = page_of(client, ECHO)
        return page.context["charts"][-1], page.text.count(">?</text>")

    tasks.echo.enqueue(), tasks.echo.enqueue()
    shown, marks = chart()
    assert (shown["bars"][-1]["total"], marks) == (2, 29) and "no worker ran" in shown["summary"]

    for start in SHORTEST.starts(timezone.now().timestamp()):
        BacklogPeak.objects.create(seconds=120, start=start, expires_at=timezone.now())
    shown, marks = chart()
    assert (shown["bars"][-1]["total"], marks, shown["summary"]) == (2, 0, "Sampled")


def test_tasks_are_filtered_sorted_and_paged_in_the_same_few_queries(client):
    def queries():
        with CaptureQueriesContext(connection) as made:
            listed(client)
        return len(made)

    ran("mail.Slow", runs=[90])
    few = queries()
    ran("mail.busy", runs=[1] * 9, failed=1)
    for number in range(60):
        ran(f"other.{number}", fold=False)
    counters.fold()
    assert queries() == few
    assert names(listed(client, q=" MAIL. ")) == ["mail.busy", "mail.Slow"]
    assert names(listed(client, q="mail. slow")) == ["mail.Slow"]
    assert listed(client, q="mail.").context["charts"][0]["summary"] == "10 attempts"
    assert [names(listed(client, o=by))[0] for by in ("run", "failed")] == [
        "mail.Slow",
        "mail.busy",
    ]
    assert len(names(listed(client, q="other.", page=2))) == 10
    assert "No task that you may see" in listed(client, q="a\0b", page="x", o="x").text


def test_a_name_stays_text_and_one_that_was_only_typed_is_never_imported(client):
    name = '<b>a&b/../c?"\n'
    ran(name)
    page = listed(client)
    address = re.search(r'href="([^"]*\?name=%3Cb[^"]*)"', page.text)[1]
    own = client.get(unescape(address))
    assert "<b>a" not in page.text + own.text and "cannot load the task" in own.text
    for typed in "this.s", "", "a\0b":
        assert page_of(client, typed).status_code == 404
    assert "this" not in sys.modules


def test_the_policy_says_where_each_value_was_set(client, settings):
    settings.DEADLETTER = {
        "POLICY": {"owner": "all", "timeout": 5, "jitter": 0.5, "rate_limit": "100/m"},
        "OVERRIDES": {
            SCRIPTED: {
                "timeout": 120,
                "precheck": partial(print, "hunter2"),
                "schedule": "0 3 * * *",
                "retry_on": [KeyError],
            }
        },
    }
    page = page_of(client, SCRIPTED)
    shown = {each.name: (each.value, each.origin) for each in page.context["options"]}
    assert shown["timeout"] == ("2 minutes", "OVERRIDES")
    assert shown["owner"] == ("payments", "@task")
    assert shown["jitter"] == ("0.5 seconds", "POLICY")
    assert shown["rate_limit"][0] == "100 in 1 minute"
    assert shown["backoff"] == (
        "15 seconds, 1 minute, 4 minutes, 16 minutes, 30 minutes, …",
        "default",
    )
    assert shown["schedule"][0].startswith("0 3 * * * (")
    assert shown["retry_on"][0] == "builtins.KeyError" and "hunter2" not in page.text


def test_showing_a_task_runs_neither_it_nor_a_function_of_its_policy(client, settings, script):
    script.append("a step that any call would take")
    functions = dict.fromkeys(
        ["backoff", "precheck", "classify", "unique_key"], tasks.scripted.func
    )
    settings.DEADLETTER = {"OVERRIDES": {SCRIPTED: functions}}
    page = words(page_of(client, SCRIPTED).text)
    assert len(script) == 1
    assert "Its queue is “default”" in page and f"backoff {SCRIPTED} OVERRIDES" in page


def test_a_narrowed_user_gets_figures_only_of_whole_tasks_and_is_told_so(client, settings):
    for name in ECHO, SCRIPTED, "secret.task":
        ran(name, runs=[1] * (3 if name == ECHO else 777))
    Job.objects.get(pk=tasks.scripted.enqueue().id).tags.create(name="shop:1")
    tasks.scripted.enqueue()

    settings.DEADLETTER = {"ACCESS": f"{__name__}.one_task_and_one_shop"}
    page, overview = listed(client), client.get(url("deadletter_overview"))
    assert names(page) == [ECHO, SCRIPTED]
    assert re.search("only some of its jobs.* 1 oldest", words(row_of(page, SCRIPTED)))
    for chart in page.context["charts"][0], *overview.context["work_charts"]:
        assert chart["summary"] == "3 attempts"
    assert all("all of whose jobs you may see" in each.text for each in (page, overview))
    found = [page_of(client, name).status_code for name in (ECHO, SCRIPTED, "secret.task")]
    assert found == [200, 404, 404]

    settings.DEADLETTER = {"ACCESS": f"{__name__}.one_shop"}
    assert "Attempts" not in listed(client).text + client.get(url("deadletter_overview")).text


def test_the_overview_shows_work_done_to_those_who_may_view_jobs(client):
    ran(ECHO, runs=[1] * 8, failed=2)
    ran(ECHO, ago=timedelta(hours=2))
    page = client.get(url("deadletter_overview"))
    assert "Done in the last hour 6 25% of attempts failed" in words(page.text)
    assert [c["summary"] for c in page.context["work_charts"]] == ["8 attempts", "9 attempts"]

    client.force_login(person("letters", None, ["view_deadletter"]))
    assert "Done in the last hour" not in client.get(url("deadletter_overview")).text
    assert listed(client).status_code == 403
    client.force_login(person("jobs", None, ["view_job"]))
    assert "/deadletter/?task" not in listed(client).text + page_of(client, ECHO).text


def test_the_pages_say_when_nothing_has_added_the_latest_counts(client):
    def warnings():
        pages = listed(client), page_of(client, ECHO), client.get(url("deadletter_overview"))
        return ["are not counted yet" in page.text for page in pages]

    ran(ECHO)
    ran(ECHO, ago=timedelta(minutes=5), fold=False)
    assert warnings() == [True] * 3
    counters.fold()
    assert warnings() == [False] * 3


def test_a_refresh_leaves_a_message_for_the_page_that_it_is_meant_for(client):
    client.post(url("pause_new"), {"what": "queue:default", "reason": "a migration"})
    overview = url("deadletter_overview")
    assert "is paused." not in client.get(overview, headers={"X-Deadletter-Refresh": "1"}).text
    assert "is paused." in client.get(overview).text


def test_rounding_never_says_none_or_all_for_some():
    shares = [figures.share(part, 100_000) for part in (0, 1, 2_550, 99_999, 100_000)]
    assert shares == ["0%", "< 0.1%", "2.6%", "99%", "100%"]
    assert [figures.rate(count, 7 * 86400) for count in (1, 2 * 7 * 86400)] == [
        "0.1 a day",
        "2 a second",
    ]
