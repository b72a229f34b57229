"""What people see of the gate, and what they do about it."""

from datetime import timedelta

import pytest
from django.core.exceptions import PermissionDenied
from django.db.models import F
from django.utils import timezone

from django_deadletter import enqueue_many, errors
from django_deadletter.maintenance import alerter
from django_deadletter.models import AuditEvent, DeadLetter, Job, Key, Watch
from django_deadletter.monitoring import waits
from django_deadletter.monitoring.health import stalled_queues
from django_deadletter.services import dismissing, job_controls, pausing
from django_deadletter.services.replay import controls, driver
from django_deadletter.signals import alert_raised
from django_deadletter.store import submissions
from tests.support import inline
from tests.support.forms import form_on
from tests.support.letters import dead, person, preview, replay, states, url
from tests.support.metrics import scrape
from tests.testapp import tasks
from tests.testapp.tasks import flows

pytestmark = pytest.mark.usefixtures("script")
QUEUE, TASK, FLOWS = Key.Kind.QUEUE_PAUSE, Key.Kind.TASK_PAUSE, flows.module_path
YES = ("--yes", "--as", "operator", "--reason", "a migration")


def later(**duration):
    return timezone.now() + timedelta(**duration)


def only_flows(user, action):
    return {"tasks": [FLOWS], "tags": ["ours"]}


@pytest.fixture
def given(settings):
    def set_policy(**options):
        settings.DEADLETTER = {"OVERRIDES": {FLOWS: options}}

    return set_policy


@pytest.fixture
def trip(given):
    given(breaker=1, max_attempts=1, concurrency_key="{key}")

    def run(key="acme"):
        tasks.script[:] = [errors.Transient(reason="provider_down")]
        enqueue_many(flows, [{"key": key}] * 3)
        inline.run(*inline.claim())
        inline.claim(2)

    return run


@pytest.fixture
def news():
    """The alerts of one pass that are about the gate."""
    heard = []

    def hear(alert, **kwargs):
        heard.append(alert)

    def run():
        heard.clear()
        alerter.run_once()
        return [(alert.kind, alert.count) for alert in heard if "group" not in alert.kind]

    alert_raised.connect(hear)
    yield run
    alert_raised.disconnect(hear)


def test_a_queue_is_paused_and_resumed_from_the_command_line(deadletter):
    enqueue_many(flows, [{}] * 2)
    assert "Queued now: 2" in deadletter("pause", "--queue", "default")[1]
    assert deadletter("pause") == (0, "Nothing is paused.\n")
    assert deadletter("pause", "--queue", "default", "--until", later(hours=1), *YES)[0] == 0
    assert inline.run_once() == []
    flows.enqueue()
    (row,) = deadletter("pause", "--json")[1]["pauses"]
    assert (row["kind"], row["waiting"], row["reason"]) == ("queue", 3, "a migration")
    assert "a migration" in deadletter("pause")[1]

    assert deadletter("resume", "--queue", "default", "--json")[1]["done"] is False
    assert deadletter("resume", "--queue", "default", *YES)[0] == 0

    assert states(Job) == ["queued"] * 3
    assert deadletter("resume", "--queue", "default", *YES)[0] == 1
    assert sorted(AuditEvent.objects.values_list("action", "actor", "details__queue")) == [
        ("pause_queue", "operator", "default"),
        ("resume_queue", "operator", "default"),
    ]


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (["pause", "--queue", "mial"], "did you mean 'mail'?"),
        (["pause", "--task", "flows"], f"did you mean '{FLOWS}'?"),
        (["resume", "--task", f"{FLOWS}z"], f"did you mean '{FLOWS}'?"),
        (["pause", "--queue", "a\0\udc80"], "Unknown queue"),
        (["pause", "--queue", "mail", "--until", "2001-01-01"], "That time has passed."),
        (["pause", "--queue", "mail", "--until", "9999-12-31"], "within 366 days"),
        (["pause"], "Give --queue, --task or --service."),
        (["resume", "--breaker", "7"], "no tripped breaker 7"),
        (["cancel", "7"], "There is no job 7."),
    ],
)
def test_bad_input_gets_a_clear_refusal(deadletter, arguments, answer):
    code, output = deadletter(*arguments, *YES)
    assert code and answer in output
    assert not (Key.objects.exists() or AuditEvent.objects.exists())


def test_a_task_is_paused_and_resumed_under_all_its_names(given):
    given(aliases=["old.name"])
    Job.objects.filter(pk=flows.enqueue().id).update(task="old.name")
    flows.enqueue()
    pausing.pause(TASK, "old.name", user=(user := person()), reason="a bug")
    assert inline.claim(2) == []
    (hold,) = waits.holds()
    assert (hold.name, hold.waiting) == (FLOWS, 2)

    pausing.resume(hold.key, user=user, reason="fixed")

    assert len(inline.claim(2)) == 2


def test_nothing_is_done_without_its_audit_entry(monkeypatch):
    monkeypatch.setattr(submissions, "save", lambda *args, **kwargs: 1 / 0)
    job, who = Job.objects.get(pk=flows.enqueue().id), {"user": person(), "reason": "x"}
    with pytest.raises(ZeroDivisionError):
        pausing.pause(QUEUE, "default", **who)
    with pytest.raises(ZeroDivisionError):
        job_controls.cancel(job, **who)
    assert (waits.holds(), states(Job)) == ([], ["queued"])


def test_the_access_hook_narrows_what_is_controlled_and_seen(settings, admin_user, client):
    pausing.pause(TASK, tasks.echo.module_path, user=admin_user, reason="not theirs")
    pausing.pause(QUEUE, "default", user=admin_user, reason="for everyone")
    theirs, other = (Job.objects.get(pk=t.enqueue().id) for t in (flows, tasks.echo))
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_flows"}
    who = {"user": person(), "reason": "x"}
    for refused in (
        lambda: pausing.pause(QUEUE, "mail", **who),
        lambda: pausing.pause(TASK, other.task, **who),
        lambda: pausing.resume(Key.objects.get(kind=QUEUE), **who),
        lambda: job_controls.cancel(other, **who),
    ):
        with pytest.raises(PermissionDenied):
            refused()
    assert [(hold.name, hold.waiting) for hold in waits.holds(who["user"])] == [("default", 1)]

    pausing.pause(TASK, FLOWS, **who)
    assert job_controls.cancel(theirs, **who).state == "cancelled"
    client.force_login(who["user"])
    shown = client.get(url("auditevent_changelist")).context["cl"].result_list
    assert [event.action for event in shown] == ["cancel_job", "pause_task"]


def test_a_pause_shows_on_the_overview_and_in_the_story_of_a_job_that_it_held(admin_client):
    job_id = flows.enqueue().id
    fields = {"what": f"task:{FLOWS}", "reason": "<b>bug</b>", "until": "soon"}
    assert "valid date" in admin_client.post(url("pause_new"), fields).text
    admin_client.post(url("pause_new"), fields | {"until": f"{later(days=2):%Y-%m-%dT%H:%M}"})
    inline.claim()

    assert "&lt;b&gt;bug" in admin_client.get(url("deadletter_overview")).text
    page = admin_client.get(url("job_change", job_id)).text
    assert "when its task is resumed" in page and "Task paused by admin" in page
    entry = admin_client.get(url("auditevent_change", AuditEvent.objects.get().pk)).text
    assert FLOWS in entry and "Until" in entry


def test_a_running_job_is_cancelled_after_a_warning_and_its_secret_stays_out(given, admin_client):
    given(secret_args=["key"])
    job_id = flows.enqueue("hunter2hunter2").id
    inline.claim()
    address = url("job_cancel", job_id)
    preview = admin_client.get(address)
    assert "is then in doubt" in preview.text
    form = form_on(preview, address)
    assert "Give a reason" in form.send(admin_client, reason=" ").text

    page = form.send(admin_client, reason="wrong\nhunter2hunter2").text

    assert "Cancelled by admin" in page and "hunter2" not in page
    assert Job.objects.get().cancel == "wrong [redacted]"
    assert "already being stopped" in form.send(admin_client).text
    assert AuditEvent.objects.get().subjects.get().job_id == int(job_id)


def test_a_job_is_run_now_and_cancelled_once_from_the_command_line(deadletter):
    job_id = flows.using(run_after=later(days=7)).enqueue().id
    for command, before, after in (
        ("run-now", "scheduled", "queued"),
        ("cancel", "queued", "cancelled"),
    ):
        assert deadletter(command, job_id, "--json")[1]["state"] == before
        assert deadletter(command, job_id, "--json", *YES)[1]["state"] == after
        assert deadletter(command, job_id, *YES)[0] == 1
    assert AuditEvent.objects.count() == 2


def test_a_tripped_breaker_is_shown_and_can_be_reset(trip, admin_client, deadletter):
    trip()
    page = admin_client.get(url("pause_changelist")).text
    assert "<code>acme</code>" in page and "provider_down" in page
    page = admin_client.get(url("job_change", Job.objects.latest("pk").pk)).text
    assert "Its breaker has tripped" in page and "<code>acme</code>" in page
    assert scrape()["tripped_breakers", FLOWS] == 1

    assert deadletter("resume", "--breaker", Key.objects.get().pk, *YES)[0] == 0

    assert (len(inline.claim(2)), AuditEvent.objects.get().action) == (2, "reset_breaker")


def test_a_breaker_alerts_once_for_each_trip(trip, news):
    trip("a"), trip("b")
    assert news() == [("breaker_tripped", 2)]
    Watch.objects.update(quiet_until=later(days=-1))
    assert news() == []
    trip("c")
    assert news() == [("breaker_tripped", 1)]


def test_a_stopped_ordering_key_is_explained_measured_and_alerted(given, admin_client, news):
    given(ordering_key="account:{key}")
    letter = dead(task=flows)
    last = enqueue_many(flows, [{}] * 2)[-1]
    inline.claim(2)

    page = admin_client.get(url("deadletter_change", letter.pk)).text
    assert "2 jobs wait behind it. Replaying or dismissing it lets them go on." in page
    page = admin_client.get(url("job_change", last)).text
    assert "account:k" in page and url("job_change", letter.job_id) in page
    assert url("deadletter_change", letter.pk) in admin_client.get(url("pause_changelist")).text
    assert (news(), news()) == ([("ordering_key_stopped", 1)], [])
    assert scrape()["stopped_ordering_keys", "default"] == 1

    dismissing.dismiss(preview(letter).selection, user=person(), reason="obsolete")
    assert scrape()["stopped_ordering_keys", "default"] == 0


def test_an_ordering_key_stays_stopped_until_a_replay_releases_its_job(given, news):
    given(ordering_key="account:{key}", needs_approval=True)
    letter = dead(task=flows)
    flows.enqueue(), inline.claim()
    waiting = replay(person(), letter).replay
    assert states(DeadLetter) == ["replaying"]
    assert ("ordering_key_stopped", 1) in news()

    controls.apply(waiting.pk, "approve", user=person("lead", "supervisors"), reason="checked")
    driver.drive()
    Watch.objects.update(quiet_until=later(days=-1))
    assert (states(Job), news()) == (["queued", "blocked"], [])


@pytest.mark.parametrize(("kind", "name"), [(QUEUE, "default"), (TASK, FLOWS)])
def test_a_long_pause_alerts_but_its_jobs_are_no_stall(kind, name, news):
    flows.enqueue(), flows.using(run_after=later(hours=1)).enqueue()
    Job.objects.update(**dict.fromkeys(["run_at", "state_changed_at"], later(days=-1)))
    assert len(stalled_queues()) == 1
    pausing.pause(kind, name, user=person(), reason="a migration")
    assert (stalled_queues(), news()) == ([], [])

    Key.objects.update(paused_at=F("paused_at") - 7200)

    assert (news(), news()) == ([("long_pause", 1)], [])
    assert scrape()[f"{kind}d_seconds", name] >= 7200


def test_a_breaker_that_stays_tripped_alerts_again(trip, news):
    trip()
    news()
    Key.objects.update(paused_at=F("paused_at") - 7200)
    assert [kind for kind, _ in news()] == ["long_pause"]


def test_jobs_at_the_gate_are_no_stall(trip):
    trip()
    Job.objects.update(**dict.fromkeys(["run_at", "state_changed_at"], later(days=-1)))
    assert (states(Job)[1:], stalled_queues()) == (["blocked"] * 2, [])
