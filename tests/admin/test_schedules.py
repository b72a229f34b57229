"""Named schedules in the console. `test_guarantees.py` has what all actions share."""

import html
import json
import re
from decimal import Decimal

import pytest

from django_deadletter import schedules
from django_deadletter.models import AuditEvent, Job, Schedule
from django_deadletter.testing import run_jobs
from tests.maintenance.test_named_schedules import PIN, at, hourly  # noqa: F401
from tests.maintenance.test_ticker import HOUR, ticks
from tests.support.forms import form_on, told
from tests.support.letters import person, url
from tests.testapp import periodic
from tests.testapp.periodic import bill, report

ALLOWED = {"SCHEDULABLE_TASKS": [bill.module_path]}
NEW = {"name": " Acme ", "cron": "30 9 * * sat-sun", "timezone": "europe/paris"}


@pytest.fixture
def clock(at, client, settings):  # noqa: F811
    settings.DEADLETTER = ALLOWED
    client.force_login(person("planner", "schedulers"))
    return at


def form_for(client, action, name=None):
    ids = [Schedule.objects.get(name=name).pk] if name else []
    address = url(f"schedule_{action}", *ids)
    return form_on(client.get(address), address)


def test_a_preview_shows_the_next_runs_and_stores_nothing_until_it_is_saved(client, clock):
    typed = NEW | {"arguments": json.dumps({"shop": 7, "amount": "2.50", "pin": PIN})}
    preview = form_for(client, "new").send(client, **typed, preview="1")
    runs = ["Sat 2024-01-06 09:30:00 CET", "Sun 2024-01-07 09:30:00 CET"]
    assert preview.context["runs"][:2] == runs and not Schedule.objects.exists()

    page = form_on(preview, url("schedule_new")).send(client, reason=f"their pin is {PIN}")
    entry = AuditEvent.objects.values().get()
    assert (entry["action"], entry["details"]["schedule"]) == ("add_schedule", "Acme")
    assert runs[0] in page.text and "Schedule added by planner" in page.text
    assert PIN not in f"{page.text}{entry}{Schedule.objects.values().get()}"
    assert "Acme<br>" in client.get(url("auditevent_changelist") + "?q=acme").text
    clock(6 * 24 * HOUR), run_jobs()
    assert periodic.bills == [(7, Decimal("2.50"), PIN, "")]


@pytest.mark.parametrize(
    ("typed", "part"),
    [
        ({"cron": "*/90 * * * *"}, "Use an interval"),
        ({"every": "5"}, "either a cron expression or an interval"),
        ({"cron": "", "every": "nan"}, "expected seconds"),
        ({"timezone": "Paris"}, "Europe/Paris"),
        ({"arguments": "shop=1"}, "not JSON"),
        ({"arguments": "[1]"}, "JSON object"),
        ({"arguments": ""}, "missing a required argument"),
        ({"arguments": '{"shop": 1, "amount": 2.5}'}, "float is not exact"),
        ({"name": "a\0b"}, "one line"),
        ({"reason": " "}, "Give a reason"),
        ({"task": report.module_path}, "not in SCHEDULABLE_TASKS"),
    ],
)
def test_bad_input_gets_its_cause_and_keeps_what_was_typed(client, clock, typed, part):
    page = form_for(client, "new").send(client, **NEW | {"arguments": '{"shop": 1}'} | typed)
    assert part in page.context["error"] and not Schedule.objects.exists()
    assert form_on(page, url("schedule_new")).fields["cron"] == (NEW | typed)["cron"]


def test_an_edit_keeps_a_masked_secret_and_is_audited_as_its_changes(client, clock):
    hourly(shop=1, pin=PIN)
    form = form_for(client, "edit", "shop")
    assert PIN not in str(form.fields)
    arguments = json.dumps(json.loads(form.fields["arguments"]) | {"shop": 2})
    form.send(client, arguments=arguments, cron="", every="30", unit="60")
    changes = {c["field"]: c["new"] for c in AuditEvent.objects.get().details["changes"]}
    assert changes == {"(cron)": None, "(time zone)": None, "(every, in seconds)": 1800, "shop": 2}
    clock(1800), run_jobs()
    assert periodic.bills == [(2, 1, PIN, "")]


def test_what_a_person_switched_off_stays_off_and_makes_up_for_no_tick(client, clock):
    hourly()
    form_for(client, "switch_off", "shop").send(client)
    hourly(), hourly(shop=2), schedules.set("shop", bill, every=HOUR, kwargs={"shop": 2})
    assert clock(5 * HOUR + 5) == 0
    assert "Switched off</span>" in client.get(url("schedule_changelist") + "?state=off").text
    form_for(client, "switch_on", "shop").send(client)
    clock(5 * HOUR + 6), clock(6 * HOUR)
    assert ticks() == [6 * HOUR]


def test_running_one_now_leaves_its_next_tick_and_never_overlaps(client, clock):
    hourly()
    form_for(client, "run_now", "shop").send(client)
    again = form_for(client, "run_now", "shop").send(client)
    assert f"job {Job.objects.get().pk}, has not finished" in again.text
    run_jobs(), clock(HOUR)
    assert ticks() == [10, HOUR]


def test_a_form_for_a_schedule_that_was_deleted_says_so(client, clock):
    hourly()
    stale = form_for(client, "edit", "shop")
    assert told(form_for(client, "delete", "shop").send(client)) == "shop was deleted."
    assert told(stale.send(client)) == "That schedule no longer exists."
    assert (Schedule.objects.count(), AuditEvent.objects.count()) == (0, 1)


@pytest.mark.parametrize("action", ["edit", "switch_off", "run_now", "delete"])
def test_by_default_no_task_can_be_scheduled_there(client, clock, settings, action):
    hourly()
    form = form_for(client, action, "shop")
    settings.DEADLETTER = {}
    assert "not in SCHEDULABLE_TASKS" in told(form.send(client))
    assert not AuditEvent.objects.exists()
    assert "Add a schedule" not in client.get(url("schedule_changelist")).text


def only_viewing(user, action):
    return {} if action == "schedule" else None


def only_one_shop(user, action):
    return {"tags": ["shop:1"]}


def test_the_access_hook_narrows_changing_and_viewing(client, clock, settings):
    hourly("first"), hourly("second", shop=2), clock(HOUR)
    edit, new = form_for(client, "edit", "first"), form_for(client, "new")
    settings.DEADLETTER = ALLOWED | {"ACCESS": f"{__name__}.only_viewing"}
    assert (edit.send(client).status_code, new.send(client, **NEW).status_code) == (403, 403)

    settings.DEADLETTER = ALLOWED | {"ACCESS": f"{__name__}.only_one_shop"}
    rows = client.get(url("schedule_changelist")).context["rows"]
    assert [row["schedule"].name for row in rows] == ["first"]
    hidden = url("schedule_change", Schedule.objects.get(name="second").pk)
    assert (client.get(hidden).status_code, edit.send(client).status_code) == (404, 403)


def test_the_list_is_paged_and_searchable_and_points_to_failing_schedules(client, clock):
    def names(query):
        page = client.get(url("schedule_changelist") + query)
        link = re.search(r'href="([^"]*)" rel="next"', page.text)
        later = names(html.unescape(link[1])) if link else []
        return [row["schedule"].name for row in page.context["rows"]] + later

    shops = [f"<b>shop & {number:02}" for number in range(52)]
    for name in *shops, "other":
        hourly(name)
    assert names("?q=+SHOP+bill") == shops and names("?q=%00") == []
    Schedule.objects.filter(name="other").update(task="gone.bill")
    clock(HOUR)
    page = client.get(url("schedule_changelist")).text
    assert "Some schedules cannot be enqueued" in page and "<b>shop" not in page
    assert names("?state=failing") == ["other"]


def test_a_typed_task_name_is_never_imported(client, clock, tmp_path, monkeypatch):
    (tmp_path / "one_off_script.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    page = form_for(client, "new").send(client, **NEW, task="one_off_script.main")
    assert "not in SCHEDULABLE_TASKS" in page.context["error"]
    assert not list(tmp_path.glob("*.ran"))
