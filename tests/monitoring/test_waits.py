"""Why a job waits and what happens next, as the pages and the commands say it."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_deadletter import effect, enqueue_many, errors
from django_deadletter.maintenance.breaker_closer import BreakerCloser
from django_deadletter.models import AlertDelivery, Attempt, Job, Key, Tag
from django_deadletter.monitoring import waits
from django_deadletter.monitoring.alerts import detectors
from django_deadletter.monitoring.inspection import next_steps, timeline
from django_deadletter.services import erasure, job_controls, pausing
from django_deadletter.services.replay import driver
from django_deadletter.store import leases
from tests.support import inline
from tests.support.letters import dead, person, replay, url
from tests.support.workers import job_of
from tests.testapp import tasks
from tests.testapp.tasks import flows

pytestmark = pytest.mark.usefixtures("script")
QUEUE, TASK, FLOWS = Key.Kind.QUEUE_PAUSE, Key.Kind.TASK_PAUSE, flows.module_path
PAUSES, OVERVIEW = url("pause_changelist"), url("deadletter_overview")
delayed = flows.using(run_after=timezone.now() + timedelta(days=7))


def only_tagged(user, action):
    return {"tags": ["ours"]}


@pytest.fixture
def given(settings):
    def set_policy(**options):
        settings.DEADLETTER = {"OVERRIDES": {FLOWS: options}}

    return set_policy


@pytest.fixture
def by(admin_user):
    return {"user": admin_user, "reason": "a migration"}


def trip(tenant):
    tasks.script[:] = [errors.Transient(reason="provider_down", retry_after=600)]
    result = flows.enqueue(tenant)
    inline.run_once()
    return job_of(result)


def counts():
    return [(hold.title, hold.waiting, hold.going, hold.scheduled) for hold in waits.holds()]


def test_a_job_counts_under_every_hold_and_resuming_one_promises_no_more(by, deadletter):
    first, *_ = enqueue_many(flows, [{}] * 3)
    tasks.echo.enqueue(), delayed.enqueue()
    pausing.pause(TASK, FLOWS, **by), pausing.pause(QUEUE, "default", **by)
    expected = [(FLOWS, 3, 0, 1), ("default", 4, 1, 1)]
    assert counts() == expected
    inline.claim(10)
    assert counts() == expected

    told = next_steps.for_job(Job.objects.get(pk=first))
    assert "when its task is resumed and its queue is resumed" in told
    told = deadletter("resume", "--task", FLOWS)[1]
    assert "go on" not in told and "3 jobs will still wait" in told
    assert "Paused queue default" in told
    assert "1 waiting job will go on" in deadletter("resume", "--queue", "default")[1]

    pausing.resume(Key.objects.get(kind=QUEUE), **by)
    assert len(inline.claim(10)) == 1


def test_jobs_behind_a_key_are_not_promised_to_go_on(given, by):
    given(ordering_key="{key}")
    dead(task=flows), flows.enqueue(), inline.claim()
    pausing.pause(TASK, FLOWS, **by)
    assert counts() == [(FLOWS, 1, 0, 0)]
    told = next_steps.for_job(Job.objects.get(state="blocked"))
    assert "ordering key" in told and "its task is resumed" in told


def test_a_delayed_job_runs_by_itself_only_if_nothing_holds_it(by, admin_client):
    page = url("job_change", delayed.enqueue().id)
    assert "No running worker serves its queue" in admin_client.get(page).text
    leases.renew("worker", (), (), after_outage=False)
    assert next_steps.for_job(Job.objects.get()).endswith("runs by itself.")

    pausing.pause(TASK, FLOWS, until=(end := timezone.now() + timedelta(days=30)), **by)

    text = admin_client.get(page).text
    assert "by itself" not in text and "See the pauses" in text
    assert f"its task is resumed (at {end:%Y-%m-%d %H:%M} UTC at the latest)" in text


def test_a_dead_letter_and_its_replay_name_the_pause_that_holds_them(
    by, admin_client, deadletter, settings
):
    letter, *_others = (dead(task=flows) for _ in range(3))
    pausing.pause(TASK, FLOWS, **by)
    told = "A replay would have to wait. It runs only when its task is resumed."
    assert told in admin_client.get(url("deadletter_change", letter.pk)).text
    assert told in deadletter("show", letter.pk, "--json")[1]["next_steps"]

    settings.DEADLETTER = {"REPLAY_CANARY": 1, "ALERT_PAUSE_AGE": 0.000001}
    made = replay(by["user"]).replay
    driver.drive(), inline.claim(), detectors.replays.waiting_replays()
    told = f"Jobs that it has released are held: Paused task {FLOWS}"
    assert told in admin_client.get(url("replay_change", made.pk)).text
    assert told in deadletter("replays", "show", made.pk)[1]
    assert AlertDelivery.objects.filter(body__contains=told).exists()


def test_the_overview_counts_blocked_jobs(by, admin_client):
    pausing.pause(TASK, FLOWS, **by)
    enqueue_many(flows, [{}] * 2), inline.claim(2)
    (tile,) = [t for t in admin_client.get(OVERVIEW).context["tiles"] if t.label == "Blocked"]
    assert (tile.value, admin_client.get(tile.url).context["cl"].result_count) == ("2", 2)


def test_each_tenants_breaker_has_its_name_and_its_count(given, by, admin_client):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            admin_client.get(PAUSES)
        return len(captured)

    given(breaker=1, concurrency_key="{key}")
    trip("acme")
    for_one = queries()
    job_controls.cancel(trip("globex"), **by)
    flows.enqueue("acme"), flows.enqueue("initech")
    assert counts() == [(f"{FLOWS} (acme)", 1, 1, 1), (f"{FLOWS} (globex)", 0, 0, 0)]
    assert queries() == for_one


def test_the_audit_entry_of_a_reset_names_its_tenant(given, by, admin_client):
    given(breaker=1, concurrency_key="{key}")
    trip("acme"), trip("globex")
    entries = [pausing.resume(hold.key, **by) for hold in waits.holds()]
    for entry, tenant in zip(entries, ["acme", "globex"], strict=True):
        assert f"<code>{tenant}</code>" in admin_client.get(url("auditevent_change", entry.pk)).text
        found = admin_client.get(url("auditevent_changelist"), {"q": tenant})
        assert list(found.context["cl"].result_list) == [entry]
        assert f"{tenant}<br>" in found.text


def test_a_breaker_with_no_job_left_ends_and_trips_again_at_no_cost(given, by):
    given(breaker=1, concurrency_key="{key}")
    trip("acme"), job_controls.cancel(trip("globex"), **by)
    assert BreakerCloser().run().done == 0
    Key.objects.update(paused_until=F("paused_until") - 600)

    assert BreakerCloser().run().done == 1

    assert [hold.concurrency_key for hold in waits.holds()] == ["acme"]
    assert trip("globex").attempts == 0
    assert [hold.concurrency_key for hold in waits.holds()] == ["acme", "globex"]


def test_each_stopped_ordering_key_has_its_name_and_its_count_and_ends(
    given, by, admin_client, deadletter
):
    def listed():
        keys = deadletter("pause", "--json")[1]["stopped_ordering_keys"]
        return [(key["key"], key["waiting"]) for key in keys]

    given(ordering_key="account:{key}")
    dead("a", task=flows), dead("b", task=flows)
    *_, last = enqueue_many(flows, [{"key": key} for key in "aab"])
    inline.claim(3)
    assert listed() == [("account:a", 2), ("account:b", 1)]
    assert "account:b" in deadletter("pause")[1]
    for page in PAUSES, OVERVIEW:
        assert "<code>account:b</code>" in admin_client.get(page).text

    job_controls.cancel(Job.objects.get(pk=last), **by)

    assert listed() == [("account:a", 2)]


def test_a_narrowed_user_sees_the_hold_on_their_job_but_not_its_reason(by, client, settings):
    pausing.pause(TASK, FLOWS, **by), pausing.pause(TASK, tasks.echo.module_path, **by)
    ours, _ = enqueue_many(flows, [{}] * 2)
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_tagged"}
    client.force_login(user := person())
    page = client.get(PAUSES).text
    assert "Nothing is paused" not in page and url("pause_new") not in page
    refused = client.get(url("pause_new"))
    assert (refused.status_code, "does not cover this" in refused.text) == (403, True)

    Tag.objects.create(job_id=ours, name="ours")

    assert [(hold.name, hold.waiting) for hold in waits.holds(user)] == [(FLOWS, 1)]
    page = client.get(PAUSES).text
    assert FLOWS in page and "a migration" not in page and "Resume" not in page


def test_every_queue_in_use_can_be_paused_when_the_backend_takes_any(admin_client, settings):
    settings.TASKS = {"default": {**settings.TASKS["default"], "QUEUES": []}}
    tasks.echo.using(queue_name="drained").enqueue(), inline.run_once()
    delayed.using(queue_name="nightly").enqueue()
    leases.renew("worker", ["served"], (), after_outage=False)
    page = admin_client.get(url("pause_new")).text
    for queue in "default", "drained", "nightly", "served":
        assert f'value="queue:{queue}"' in page
        admin_client.post(url("pause_new"), {"what": f"queue:{queue}", "reason": "a migration"})
    assert len(waits.holds()) == 4


@pytest.mark.parametrize("is_blocked", [False, True])
def test_a_cancelled_retry_keeps_when_and_where_it_last_ran(by, admin_client, is_blocked):
    job = trip("acme")
    started_at = Attempt.objects.get().started_at
    if is_blocked:
        pausing.pause(TASK, FLOWS, **by), inline.skip_waits()
        inline.claims.promote(), inline.claim(worker="another")
        assert "another" not in admin_client.get(url("job_change", job.pk)).text

    job = job_controls.cancel(job, **by)

    assert (job.attempts, job.attempted_at, job.worker) == (1, started_at, "inline")
    assert not any("Unexpected" in entry.text for entry in timeline.of(job))


def test_a_cancelled_job_that_never_ran_has_no_worker(by):
    job = job_controls.cancel(job_of(flows.enqueue()), **by)
    assert (job.attempted_at, job.worker) == (None, "")


def test_a_cancelled_replay_does_not_read_as_another_failure(by):
    letter = dead()
    replay(by["user"], letter), driver.drive()
    job = job_controls.cancel(Job.objects.get(), **by)
    assert (job.state, job.worker) == ("dead", "inline")
    assert "Cancelled before it started" in [entry.text for entry in timeline.of(job)]


@pytest.mark.sqlite
@pytest.mark.django_db(transaction=True)
def test_cancelling_an_atomic_job_on_sqlite_is_warned_of_and_gets_a_message(given, deadletter):
    given(atomic=True)
    result = flows.enqueue()
    inline.claim()
    assert "write lock" in " ".join(job_controls.preview_cancel(job_of(result)))
    with closing(sqlite3.connect(connection.settings_dict["NAME"])) as handler:
        handler.execute("BEGIN IMMEDIATE")
        connection.cursor().execute("PRAGMA busy_timeout = 10")
        try:
            code, told = deadletter("cancel", result.id, "--yes", "--as=operator", "--reason=x")
            assert code == 1 and "The database is busy" in told
        finally:
            connection.close()


@pytest.mark.parametrize("ending", ["succeeded", "skipped", "erased"])
def test_a_job_that_cannot_run_again_is_promised_no_replay(by, admin_client, script, ending):
    def refuse(key):
        raise errors.InvalidInput(performed=False)

    def handler():
        effect("reserve", lambda key: 1)
        with pytest.raises(errors.InvalidInput):
            effect("charge", refuse)
        if ending != "succeeded":
            raise errors.Skip("not wanted") if ending == "skipped" else errors.InvalidInput()

    script.append(handler)
    result = tasks.keyed.enqueue(7)
    inline.run_once()
    pages = [url("job_change", result.id)]
    if ending == "erased":
        assert "so a replay runs it" in admin_client.get(pages[0]).text
        erasure.erase(int(result.id), **by)
        pages.append(url("deadletter_change", job_of(result).dead_letter.pk))
    else:
        assert job_of(result).state == ending

    for page in pages:
        text = admin_client.get(page).text
        assert "Not performed" in text and ("can never run again" in text) == (ending == "erased")
        for promise in "a replay", "If it runs again", "reopened and replayed", "Reopen…":
            assert promise not in text
