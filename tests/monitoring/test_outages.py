"""What people are told of outages and services, and what they can do about them."""

from contextlib import contextmanager

import pytest

from django_deadletter import enqueue_many, errors
from django_deadletter.models import AuditEvent, DeadLetter, Job, Key
from django_deadletter.monitoring import waits
from django_deadletter.monitoring.inspection import next_steps, timeline
from django_deadletter.services import erasure
from tests.support import forms, metrics
from tests.support.clock import work_for
from tests.support.letters import url
from tests.support.outages import bad_gateway, charge, notify, numbered, refused, states, sync

pytestmark = pytest.mark.usefixtures("outside")
DECISION = ("--yes", "--as", "operator", "--reason", "moving")
finals = []


def only_tagged(user, action):
    return {"tags": ["ours"]}


class AsksIfFinal:
    @contextmanager
    def wrap(self, job):
        try:
            yield
        except Exception as error:
            finals.append(job.is_final(error))
            raise


@pytest.fixture
def crm(declare):
    uses = {"uses": ["crm"]}
    services = {"crm": {"rate_limit": "100/m", "concurrency_limit": 3}, "crm2": {}}
    declare(SERVICES=services, sync=uses, charge=uses, notify={"uses": ["crm2"]})


def kinds(alerts):
    return [alert.kind for alert in alerts if alert.kind != "effect_in_doubt"]


def go_down(outside, task=sync, error=refused, jobs=12, seconds=40):
    outside.error = error
    enqueue_many(task, numbered(jobs))
    work_for(seconds)


@pytest.mark.parametrize("services", [{}, {"SERVICES": {"crm": {}}, "sync": {"uses": ["crm"]}}])
def test_one_alert_says_that_an_outage_began_and_one_that_it_is_over(
    outside, declare, new_alerts, services
):
    declare(ALERT_PAUSE_AGE=1, **services)
    go_down(outside)
    (began,) = new_alerts()
    assert (began.kind, began.task) == ("outage", "" if services else sync.module_path)
    assert "retries wait" in began.summary and new_alerts(quiet_is_over=True) == []

    outside.error = None
    sync.enqueue(99)
    work_for(0)
    assert states()["blocked"] and new_alerts() == []
    assert "returning gradually" in next_steps.for_job(Job.objects.filter(state="blocked")[0])
    work_for(5)
    assert (kinds(new_alerts()), new_alerts()) == (["outage_over"], [])


def test_an_alert_says_when_the_limit_is_reached_and_what_stays_held(outside, declare, new_alerts):
    declare(OUTAGE_LIMIT=60)
    go_down(outside, charge, bad_gateway, 20)
    assert kinds(new_alerts()) == ["outage"]
    work_for(30)
    (alert,) = new_alerts()
    assert alert.kind == "outage_limit" and "never ran stay held" in alert.summary


def test_the_overview_shows_an_outage_first_with_what_waits_and_the_latest_probe(
    outside, admin_client
):
    go_down(outside)
    sync.enqueue(99)
    page = admin_client.get(url("deadletter_overview"))
    ((hold, _),) = page.context["outages"]
    assert (hold.waiting, hold.reason) == (12, "refused")
    first = page.text[page.text.index('id="outages"') : page.text.index("dl-tiles")]
    assert url("job_change", hold.outage.probe) in first and "New jobs still get" in first

    held, new = Job.objects.order_by("pk")[0], Job.objects.latest("pk")
    assert "has an outage" in admin_client.get(url("job_change", held.pk)).text
    assert "outage" not in next_steps.for_job(new).replace(sync.module_path, "")


def test_a_person_can_stop_waiting_for_a_probe(outside, deadletter):
    go_down(outside)
    (hold,) = deadletter("pause", "--json")[1]["pauses"]
    assert deadletter("resume", "--breaker", hold["id"], *DECISION)[0] == 0
    assert (states(), AuditEvent.objects.get().action) == ({"queued": 12}, "reset_breaker")


def test_a_narrowed_viewer_sees_neither_the_failure_nor_the_probe(outside, declare, lead):
    declare(ACCESS=f"{__name__}.only_tagged", sync={"tags": lambda n, tenant: tenant or None})
    sync.enqueue(50, "ours")
    go_down(outside)
    (hold,) = waits.holds(lead)
    assert (hold.waiting, hold.reason, hold.outage.probe) == (1, "", None)


def test_erasing_a_job_erases_the_failure_that_an_outage_quotes(outside, admin_user):
    go_down(outside, charge, lambda: errors.Transient(reason="no Ann Lee"), 5, 0)
    assert "Ann Lee" in Key.objects.get().note
    erasure.erase(Job.objects.latest("pk").pk, user=admin_user, reason="She asked")
    assert Key.objects.get().note == "[erased]"


def test_middleware_is_not_told_that_a_job_which_is_held_has_ended(outside, declare):
    declare(MIDDLEWARE=[f"{__name__}.AsksIfFinal"], sync={"max_attempts": 2})
    finals.clear()
    go_down(outside)
    assert len(finals) > 12 and not any(finals)


def test_a_service_is_paused_and_resumed_from_its_row(crm, admin_client, deadletter):
    row = admin_client.get(url("pause_changelist"))
    assert "100 in 1" in row.text and "0 of 3" in row.text
    page = admin_client.get(url("pause_new"), {"what": "service:crm"})
    assert "crm is paused" in forms.told(forms.form_on(page, url("pause_new")).send(admin_client))

    held = enqueue_many(sync, numbered(2))
    notify.enqueue()
    assert [(hold.kind, hold.waiting) for hold in waits.holds()] == [("service", 2)]
    work_for(0)
    figures = metrics.scrape()
    assert (figures["service_jobs", "crm", "waiting"], states()["succeeded"]) == (2, 1)
    assert figures["service_paused_seconds", "crm"] > figures["service_paused_seconds", "crm2"] == 0

    assert "2 waiting jobs will go on" in deadletter("resume", "--service", " crm ", *DECISION)[1]
    assert "resume_service" in [entry.kind for entry in timeline.of(Job.objects.get(pk=held[0]))]
    assert "did you mean 'crm'" in deadletter("pause", "--service", "crn")[1]


def test_the_metrics_show_a_services_outage_and_its_throttle(crm, outside, deadletter):
    go_down(outside)
    assert metrics.scrape()["service_outage_seconds", "crm"] > 30
    outside.error = lambda: errors.Throttled(retry_after=600)
    notify.enqueue()
    work_for(0)
    assert metrics.scrape()["service_throttled_seconds", "crm2"] > 0
    assert deadletter("resume", "--service", "crm2", *DECISION)[0] == 0
    assert metrics.scrape()["service_throttled_seconds", "crm2"] == 0


@pytest.mark.parametrize(
    ("options", "why"),
    [({}, "no attempts left"), ({"retry_window": 60}, "a retry would come after the retry window")],
)
def test_a_dead_letter_says_why_its_job_gave_up(
    outside, declare, admin_client, deadletter, options, why
):
    declare(sync=options)
    go_down(outside, jobs=1, seconds=3600)
    letter = DeadLetter.objects.get().pk
    assert f"Why it gave up: {why}." in admin_client.get(url("deadletter_change", letter)).text
    assert f"Why it gave up: {why}." in deadletter("show", letter)[1]
