"""Cancelling a selection of jobs. test_guarantees.py has what it shares with every action."""

import pytest

from django_deadletter import enqueue_many
from django_deadletter.models import AuditEvent, DeadLetter, Job
from django_deadletter.services import job_controls
from tests.support import inline
from tests.support.forms import address_of, form_on, told
from tests.support.letters import dead, person, replay, states, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script", "lead")
EVERY_JOB = url("job_cancel") + "?scope=list"


def form(page):
    return form_on(page, address_of(page))


def only_keyed(user, permission):
    return {"tasks": [tasks.keyed.module_path]} if permission == "control" else None


def test_the_preview_says_what_happens_to_each_job_and_one_entry_names_them_all(client, lead):
    ended, replayed = dead(), dead()
    tasks.echo.enqueue()
    inline.claim()
    replay(lead, replayed)
    enqueue_many(tasks.flows, [{}] * 7)

    page = client.get(EVERY_JOB)
    for part in (
        *("10 jobs match", "To cancel (7)", "… and 2 more", "It is running.", "Cancel 9 jobs"),
        *("its dead letter is opened again", f"Job {ended.job_id} has already ended."),
        f"7 \N{MULTIPLICATION SIGN} {tasks.flows.module_path}",
    ):
        assert part in page.text
    later = tasks.echo.enqueue()

    assert told(form(page).send(client)) == (
        "Cancelled 9 jobs. 1 still runs, until its worker stops it. 1 has an open dead letter."
    )
    assert states(Job) == ["dead", "dead", "running", *["cancelled"] * 7, "queued"]
    assert states(DeadLetter) == ["open", "open"]
    event = AuditEvent.objects.get(action="cancel_job")
    assert event.subjects.exclude(job_id__in=[ended.job_id, later.id]).count() == 9
    assert "Cancelled by lead" in client.get(url("job_change", int(later.id) - 1)).text
    assert "9 jobs<br>of 3 tasks" in client.get(url("auditevent_changelist")).text
    assert "Jobs (9)" in client.get(url("auditevent_change", event.pk)).text


def test_a_job_that_has_started_since_the_preview_is_stopped_only_after_another_look(client):
    started = tasks.echo.enqueue().id
    tasks.echo.enqueue()
    both, one = form(client.get(EVERY_JOB)), form(client.get(url("job_cancel", started)))
    inline.claim()

    assert told(both.send(client)) == (
        f"Cancelled 1 job. 1 job was left out. Job {started} has started since the preview."
    )
    assert told(both.send(client)).endswith("acted once. 1 job was left out.")
    asked = one.send(client, reason="the wrong order")
    assert "nothing was cancelled" in asked.text and "It is running." in asked.text
    assert Job.objects.get(pk=started).cancel == ""
    form(asked).send(client)
    assert Job.objects.get(pk=started).cancel == "the wrong order"


def test_the_jobs_behind_the_cancelled_ones_go_on_in_their_order(client, settings, script):
    script += [None] * 3
    settings.DEADLETTER = {"OVERRIDES": {tasks.flows.module_path: {"ordering_key": "a:{key}"}}}
    ids = enqueue_many(tasks.flows, [{}] * 5)
    inline.run_once()
    form(client.get(f"{url('job_cancel')}?scope={ids[1]},{ids[2]}")).send(client)
    assert [str(outcome.id) for _ in range(3) for outcome in inline.run_once()] == ids[3:]
    assert states(Job) == ["succeeded", "cancelled", "cancelled", "succeeded", "succeeded"]


def test_of_too_many_the_page_takes_the_newest_and_the_command_all(client, deadletter, monkeypatch):
    monkeypatch.setattr(job_controls, "MOST_AT_ONCE", 2)
    dead()
    enqueue_many(tasks.echo, [{}] * 5)
    page = client.get(EVERY_JOB)
    for part in (
        "5 jobs match, not counting any that have ended",
        "To cancel: 2",
        "Not this time: 3",
    ):
        assert part in page.text
    form(page).send(client)
    assert states(Job) == ["dead", *["queued"] * 3, *["cancelled"] * 2]

    assert deadletter("jobs", "cancel", "--all", "--yes", "--as=lead", "--reason=x")[0] == 0
    assert (states(Job), AuditEvent.objects.count()) == (["dead", *["cancelled"] * 5], 3)


def test_access_narrows_the_preview_and_the_confirmation(client, settings):
    other = tasks.echo.enqueue().id
    tasks.keyed.enqueue(1)
    client.force_login(person())
    wide = form(client.get(EVERY_JOB))
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_keyed"}
    assert (wide.send(client).status_code, states(Job)) == (403, ["queued", "queued"])

    page = client.get(EVERY_JOB)
    assert f"operator may not do that to job {other}." in page.text
    form(page).send(client)
    assert states(Job) == ["queued", "cancelled"]


def test_a_reason_that_quotes_the_secret_of_any_of_the_jobs_is_masked(client):
    tasks.echo.enqueue()
    tasks.scripted.enqueue(password="hunter2-zebra")
    form(client.get(EVERY_JOB)).send(client, reason="hunter2-zebra has leaked")
    assert {job.reason for job in Job.objects.all()} == {"cancelled: [redacted] has leaked"}
    assert AuditEvent.objects.get().reason == "[redacted] has leaked"


def test_only_a_filtered_list_of_jobs_that_may_be_living_offers_to_cancel_its_matches(client):
    dead(), tasks.echo.enqueue()
    offers = {
        query: "Cancel those that match" in client.get(url("job_changelist") + query).text
        for query in ("", "?state__exact=dead", "?state__exact=queued", "?task=echo")
    }
    assert list(offers.values()) == [False, False, True, True]
