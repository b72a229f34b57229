import json
import re
import threading
from contextlib import ExitStack, closing
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import ModuleType

import pytest
from django.contrib import admin
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, connections, transaction
from django.urls import path
from django.utils import timezone
from django.views.debug import SafeExceptionReporterFilter

from django_deadletter import enqueue_many, errors
from django_deadletter.admin import register
from django_deadletter.core.conf import config
from django_deadletter.core.records import SlotState
from django_deadletter.execution.run import Host, Run
from django_deadletter.maintenance import alerter
from django_deadletter.models import (
    AlertDelivery,
    AuditEvent,
    DeadLetter,
    FailureGroup,
    Job,
    Key,
    Replay,
    Worker,
)
from django_deadletter.monitoring import doctor
from django_deadletter.monitoring.alerts import delivery, detectors, storing
from django_deadletter.monitoring.alerts.alert import Alert, link
from django_deadletter.services.bulk import decisions
from django_deadletter.signals import job_dead
from django_deadletter.store import (
    alerts,
    claims,
    counters,
    db,
    leases,
    outcomes,
    pauses,
    transitions,
)
from django_deadletter.store.dead_letters import replays
from django_deadletter.store.status import server
from django_deadletter.testing import run_jobs
from tests.support import doubts, inline
from tests.support.letters import dead, many_dead, outage, person, replay
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("script")

KINDS = {kind for detector in detectors.DETECTORS for kind in detector.kinds}


def ago(**duration):
    return timezone.now() - timedelta(**duration)


@pytest.fixture
def webhook(settings, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.send_header("Location", self.path)
            self.end_headers()

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status = [], 200
        url = f"http://127.0.0.1:{server.server_port}/hooks/hush-hush"
        settings.DEADLETTER = {"ALERT_WEBHOOK_SECRET_URL": url}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def kinds(alerts):
    return [(alert.kind, alert.count) for alert in alerts]


def break_tasks(numbers, **fields):
    fields = {"category": "unexpected", "deaths": 1, **fields}
    FailureGroup.objects.bulk_create(FailureGroup(f"{n:016}", f"t{n}", **fields) for n in numbers)


def test_the_docs_list_exactly_the_declared_kinds():
    page = (Path(__file__).parents[2] / "docs/operate/alerts.md").read_text()
    table = page.partition("| `kind` |")[2].partition("\n\n")[0]
    assert set(re.findall(r"(?m)^\| `(\w+)`", table)) == KINDS


def test_a_storm_makes_one_alert_and_then_digests(new_alerts):
    many_dead(3)
    assert kinds(new_alerts()) == [("new_group", 3)]
    FailureGroup.objects.update(deaths=10_000)
    assert new_alerts() == []
    assert kinds(new_alerts(quiet_is_over=True)) == [("growing_group", 9_997)]
    assert new_alerts(quiet_is_over=True) == []
    assert not AlertDelivery.objects.exists()


def test_an_alert_names_the_job_and_holds_no_payload(
    new_alerts, settings, webhook, mailoutbox, caplog
):
    settings.DEADLETTER = {**settings.DEADLETTER, "ALERT_BASE_URL": "https://shop.example/"}
    letter = dead("private", error=errors.InvalidInput("private is wrong"))
    settings.ADMINS = ["admin@example.com"]
    (alert,) = new_alerts()
    assert (alert.task, alert.job_id, alert.attempt) == (letter.task, letter.job_id, 1)
    assert (alert.category, alert.first_seen <= letter.died_at) == ("invalid_input", True)
    for text in caplog.text, mailoutbox[0].body, webhook.posts[0]["text"]:
        assert (
            f"https://shop.example/admin/django_deadletter/overview/{letter.fingerprint}/" in text
        )
    assert "private" not in f"{caplog.text}{mailoutbox[0].message()}{webhook.posts}"


def test_a_bad_deploy_makes_ten_messages_and_a_count_of_the_rest(
    new_alerts, settings, webhook, mailoutbox
):
    def sent_to_people():
        sent = [(post["alert"]["kind"], post["alert"]["count"]) for post in webhook.posts]
        assert len(mailoutbox) == len(sent)
        webhook.posts.clear(), mailoutbox.clear()
        return sent

    settings.ADMINS = ["admin@example.com"]
    break_tasks(range(40))
    assert len(new_alerts()) == 41
    assert sent_to_people() == [("new_group", 1)] * 10 + [("held_back", 30)]

    break_tasks([40, 41])
    break_tasks([42], owner="payments")
    break_tasks([43], category="effect_in_doubt")
    new_alerts()
    assert sorted(sent_to_people()) == [("effect_in_doubt", 1), ("new_group", 1)]

    break_tasks([44])
    new_alerts(quiet_is_over=True)
    assert sent_to_people() == [("new_group", 1), ("held_back", 2)]
    assert new_alerts(quiet_is_over=True) == []


def test_a_flood_is_one_summary_and_hides_no_doubt_and_no_other_owner(new_alerts, webhook, caplog):
    break_tasks(range(250))
    break_tasks([250], owner="payments")
    doubts.in_doubt()
    told = [("effect_in_doubt", 1), ("new_group", 1), ("held_back", 250)]
    assert kinds(new_alerts()) == told
    assert [(post["alert"]["kind"], post["alert"]["count"]) for post in webhook.posts] == told
    assert caplog.text.count("Alert: ") == 3

    break_tasks(range(300, 450))
    assert new_alerts() == []
    FailureGroup.objects.filter(pk__lt=f"{120:016}", category="unexpected").update(deaths=2)
    found = sorted(kinds(new_alerts(quiet_is_over=True)))
    assert found == [("held_back", 120), ("held_back", 150)]
    assert new_alerts(quiet_is_over=True) == []


def test_a_flood_does_not_wait_behind_a_count_of_a_few(new_alerts, webhook):
    break_tasks(range(11))
    assert kinds(new_alerts())[-1] == ("held_back", 1)
    break_tasks(range(20, 170))
    assert kinds(new_alerts()) == [("held_back", 150)]


def test_a_slow_flood_is_capped_in_the_log_and_the_signal_too(new_alerts):
    break_tasks(range(90))
    new_alerts()
    break_tasks(range(90, 120))
    assert kinds(new_alerts()) == [("new_group", 1)] * 10 + [("held_back", 20)]


def test_of_two_workers_that_saw_a_flood_only_one_counts_it():
    for marks in [("a", 0, 1), ("b", 0, 2)], [("a", 1, 3), ("b", 2, 3)]:
        assert [storing.hold_back("new_group", "", "t", marks, 60) for _ in "ab"] == [2, 0]


def test_a_doubt_is_sent_before_the_alerts_that_were_waiting(new_alerts):
    break_tasks(range(3))
    detectors.failures.failure_groups()
    doubts.in_doubt()
    assert [alert.kind for alert in new_alerts()] == ["effect_in_doubt", *["new_group"] * 3]


def test_a_group_that_comes_back_alerts_at_once(new_alerts):
    dead()
    new_alerts()
    DeadLetter.objects.update(state="dismissed")
    dead()
    assert kinds(new_alerts()) == [("regression", 1)]


def test_a_group_that_was_pruned_is_new_again(new_alerts):
    dead()
    new_alerts()
    FailureGroup.objects.all().delete()
    dead()
    assert kinds(new_alerts()) == [("new_group", 1)]


def test_an_effect_in_doubt_is_called_that(new_alerts):
    doubts.in_doubt()
    assert kinds(new_alerts()) == [("effect_in_doubt", 1)]


@pytest.mark.parametrize("use_tz", [True, False])
def test_what_waits_alerts_once_and_links_to_its_page(
    new_alerts, admin_client, policy, settings, use_tz
):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Tokyo"
    policy(needs_approval=True, side_effects=[])
    old, asked = dead(), dead()
    DeadLetter.objects.filter(pk=old.pk).update(created_at=ago(days=4))
    replay(person(), asked)
    tasks.echo.enqueue()
    Job.objects.filter(state="queued").update(run_at=ago(hours=1), state_changed_at=ago(hours=1))
    counters.add({("skipped", old.task, "declined"): 100})
    found = {alert.kind: alert for alert in new_alerts()}
    assert new_alerts() == []
    replays.set_state(Replay.objects.get().pk, Replay.State.HALTED)
    found |= {alert.kind: alert for alert in new_alerts()}

    assert {kind: alert.job_id for kind, alert in found.items()} == {
        "new_group": asked.job_id,
        "approval_waiting": asked.job_id,
        "replay_halted": asked.job_id,
        "old_dead_letter": old.job_id,
        "stalled_queue": None,
        "skipped_rise": None,
    }
    assert {admin_client.get(alert.link).status_code for alert in found.values()} == {200}
    again = {alert.kind for alert in new_alerts(quiet_is_over=True)}
    assert again == {"replay_halted", "old_dead_letter", "stalled_queue"}


def test_steady_skips_are_no_rise(new_alerts):
    found = []
    for count in 99, 150, 150, 400:
        counters.add({("skipped", "shop.tasks.pay_order", "declined"): count})
        found.append(kinds(new_alerts(quiet_is_over=True)))
    assert found == [[], [], [], [("skipped_rise", 400)]]


def test_a_rise_in_skips_links_to_the_skipped_jobs(new_alerts, admin_client):
    doubts.run(errors.Skip("declined"))
    skipped = Job.objects.get()
    tasks.scripted.enqueue()
    new_alerts(quiet_is_over=True)
    counters.add({("skipped", skipped.task, "declined"): 400})
    (alert,) = new_alerts(quiet_is_over=True)
    assert list(admin_client.get(alert.link).context["cl"].result_list) == [skipped]


def test_of_two_workers_that_saw_the_same_only_one_raises_it():
    alert = Alert("new_group", "", 1, timezone.now())
    for mark in {}, {"mark": 1, "urgent": True}, {"seen": 1, "mark": 5, "urgent": True}:
        assert [storing.store_once(alert, "t", str(not mark), 60, **mark) for _ in "ab"] == [
            True,
            False,
        ]
    first, second = AlertDelivery.objects.first(), AlertDelivery.objects.first()
    assert [alerts.begin(first, 60, 60), alerts.begin(second, 60, 60)] == [True, False]


@pytest.mark.parametrize(
    ("owner", "admins", "to"),
    [
        ("Pay <pay@example.com>", ["admin@example.com"], [["pay@example.com"]]),
        ("payments", ["admin@example.com"], [["admin@example.com"]]),
        ("@payments", [("Admin", "admin@example.com")], [["admin@example.com"]]),
        ("payments", [], []),
    ],
)
def test_mail_goes_to_the_owner_or_else_to_the_admins(settings, mailoutbox, owner, admins, to):
    dead()
    settings.ADMINS = admins
    FailureGroup.objects.update(owner=owner, error_type="Odd\nBcc: other@example.com")
    alerter.run_once()
    assert [mail.recipients() for mail in mailoutbox] == to


def test_slacks_markup_stays_text(webhook):
    dead()
    FailureGroup.objects.update(error_type="<!channel> & co")
    alerter.run_once()
    assert "&lt;!channel&gt; &amp; co" in webhook.posts[0]["text"]


@pytest.mark.parametrize("status", [500, 302])
def test_a_broken_channel_is_retried_alone_and_within_bounds(
    settings, webhook, mailoutbox, caplog, status
):
    dead()
    settings.ADMINS, webhook.status = ["admin@example.com"], status
    alerter.run_once()
    alerter.run_once()
    assert len(webhook.posts) == 1
    while AlertDelivery.objects.update(due_at=ago(seconds=1)):
        alerter.run_once()
    assert (len(webhook.posts), len(mailoutbox)) == (delivery.TRIES, 1)
    assert f"given up after 8 tries: HTTP {status}" in caplog.text
    assert "hush-hush" not in caplog.text


@pytest.mark.parametrize(
    "url", ["file:///hush", "https://me:hush@chat.example/", "http://a/hush x"]
)
def test_a_wrong_webhook_is_refused_without_being_repeated(settings, url):
    settings.DEADLETTER = {"ALERT_WEBHOOK_SECRET_URL": url}
    with pytest.raises(ImproperlyConfigured, match="ALERT_WEBHOOK_SECRET_URL") as caught:
        config()
    shown = SafeExceptionReporterFilter().get_safe_settings()["DEADLETTER"]
    assert "hush" not in f"{caught.value}{shown}"


def test_links_find_the_console_on_another_site_or_do_without(settings):
    def mount(**sites):
        urls = ModuleType("urls")
        urls.urlpatterns = [path(f"{name}/", site.urls) for name, site in sites.items()]
        settings.ROOT_URLCONF = urls
        return link("replay_change", 7)

    register(ops := admin.AdminSite("ops"))
    settings.FORCE_SCRIPT_NAME = "/shop/"
    page = "/shop/ops/django_deadletter/replay/7/change/"
    assert (mount(admin=admin.AdminSite(), ops=ops), mount()) == (page, "")


def test_job_dead_is_sent_for_each_death_and_again_if_a_receiver_fails(connect, script):
    heard, failures = [], [ValueError()]

    def receiver(dead_letter, attempt, **kwargs):
        heard.append((dead_letter.job_id, attempt))
        if failures:
            raise failures.pop()

    connect(job_dead, receiver)
    job = dead().job_id
    replay(person())
    script.append(outage())
    run_jobs()
    AlertDelivery.objects.update(due_at=ago(seconds=1))
    alerter.run_once()
    assert heard == [(job, 1), (job, 2), (job, 1)]


def test_of_deaths_recorded_together_only_the_one_that_a_receiver_refused_is_sent_again(
    connect, script
):
    heard = []

    def receiver(dead_letter, **kwargs):
        heard.append(dead_letter.job_id)
        assert len(heard) != 2

    connect(job_dead, receiver)
    script.extend([ValueError()] * 3)
    first, second, third = map(int, enqueue_many(tasks.scripted, [{}] * 3))
    held = claims.take("worker", (), 3, claims.UNSUSPECTED)[0]
    outcomes.record([Run(claim, Host()).execute() for claim in held])
    assert AlertDelivery.objects.count() == 1
    alerter.run_once()
    AlertDelivery.objects.update(due_at=ago(seconds=1))
    alerter.run_once()
    assert heard == [first, second, third, second]


def test_a_death_that_is_rolled_back_is_not_announced(script):
    script.append(ValueError())
    enqueue_many(tasks.scripted, [{}])
    with transaction.atomic():
        inline.run_once()
        assert AlertDelivery.objects.count() == 1
        transaction.set_rollback(True)
    assert not AlertDelivery.objects.exists()


def test_a_quiet_queue_is_only_read(django_assert_max_num_queries):
    with django_assert_max_num_queries(2 * len(detectors.DETECTORS) + 2) as queries:
        assert alerter.run_once() == {"alerted": 0, "delivered": 0}
    assert {query["sql"].split()[0] for query in queries} <= {"SELECT", "WITH"}


def test_reap_leaves_a_hung_channel_behind(transactional_db, connect, deadletter, monkeypatch):
    monkeypatch.setattr(alerter, "LAST_PASS_SECONDS", 3)
    hung, released = [], threading.Event()
    connect(job_dead, lambda **kwargs: hung.append(threading.current_thread()) or released.wait())
    dead()
    code, counts = deadletter("reap", "--json")
    assert (code, counts["alerted"], AlertDelivery.objects.get().tries) == (0, 1, 1)
    monkeypatch.undo()
    released.set()
    hung[0].join()


@pytest.mark.parametrize("state", ["paused", "running"])
def test_a_replay_that_releases_nothing_for_long_alerts(new_alerts, state):
    many_dead(2)
    replay(person())
    Replay.objects.update(state=state)
    assert "replay_idle" not in [alert.kind for alert in new_alerts()]
    Replay.objects.update(start_at=ago(hours=2), state_changed_at=ago(hours=2))
    assert [alert.kind for alert in new_alerts()] == ["replay_idle"]


def test_a_bulk_action_that_stays_unfinished_alerts(new_alerts, settings):
    decisions.store(AuditEvent.Action.DISMISS, {dead().pk: 0}, person(), "obsolete")
    assert "bulk_unfinished" not in [alert.kind for alert in new_alerts()]
    settings.DEADLETTER = {"ALERT_PAUSE_AGE": 0.000001}
    (alert,) = new_alerts()
    assert alert.summary == "A bulk action has not finished: Dismissed (0 of 1 so far)"


@pytest.fixture
def starved():
    """A job that has been queued for two hours, behind urgent ones that keep a worker busy."""
    waiting = tasks.echo.using(priority=-5).enqueue()
    Job.objects.update(state_changed_at=ago(hours=2))
    urgent = enqueue_many(tasks.scripted.using(priority=5), [{}] * 300)
    leases.renew("busy", (), [SlotState("handler-1.0", 0.0, job_id=int(urgent[0]))], False)
    return Job.objects.get(pk=waiting.id)


def test_a_job_that_starves_behind_urgent_ones_alerts(starved, new_alerts, settings, admin_client):
    settings.DEADLETTER = {"ALERT_DUE_AGE": 3 * 3600}
    assert new_alerts() == []
    settings.DEADLETTER = {}
    (alert,) = new_alerts()
    assert (alert.kind, alert.count, alert.queue) == ("overdue_job", 1, "default")
    assert (alert.task, "priority -5" in alert.summary) == (starved.task, True)
    assert admin_client.get(alert.link).context["cl"].result_count == 301
    assert new_alerts() == []


@pytest.mark.parametrize("kind", [Key.Kind.TASK_PAUSE, Key.Kind.QUEUE_PAUSE])
@pytest.mark.parametrize("ends_by", ["hand", "time"])
def test_time_in_a_pause_does_not_make_a_job_overdue(starved, new_alerts, kind, ends_by):
    with db.transaction():
        name = starved.task if kind == Key.Kind.TASK_PAUSE else starved.queue
        pauses.pause(kind, [name], None, "")
    Key.objects.update(used_at=ago(hours=2))
    assert new_alerts() == []
    if ends_by == "hand":
        with db.transaction():
            pauses.resume([Key.objects.get().digest])
    else:
        Key.objects.update(paused_until=db.now() - 1)
    assert new_alerts() == []
    Key.objects.update(used_at=ago(hours=2), paused_at=None, paused_until=None)
    assert kinds(new_alerts()) == [("overdue_job", 1)]


def test_time_at_the_gate_does_not_make_a_job_overdue(starved, new_alerts):
    Job.objects.filter(pk=starved.pk).update(state="blocked", blocked_on=1, run_at=ago(hours=2))
    assert new_alerts() == []
    transitions.apply_to_ids(transitions.UNBLOCK, [starved.pk])
    assert new_alerts() == []


def test_a_stalled_queue_is_not_also_overdue_while_it_catches_up(starved, new_alerts):
    worker = Worker.objects.get()
    Worker.objects.all().delete()
    assert [alert.kind for alert in new_alerts()] == ["stalled_queue"]
    worker.save()
    assert new_alerts() == []


@pytest.fixture
def session(transactional_db, monkeypatch):
    """A function that runs SQL in a new session, which stays open. Three jobs count as many."""
    monkeypatch.setattr(detectors.server, "_MANY_JOBS", 3)

    def run(statement, **options):
        other = stack.enter_context(closing(connections.create_connection("default")))
        other.settings_dict = {**other.settings_dict, **options}
        other.cursor().execute(statement)
        return other

    with ExitStack() as stack:
        yield run


def finish_jobs(count, minutes_ago=0):
    for _ in range(count):
        result = tasks.echo.enqueue()
        run_jobs()
        Job.objects.filter(pk=result.id).update(finished_at=ago(minutes=minutes_ago))


SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 'hunter2'"


@pytest.mark.postgres
def test_an_old_snapshot_is_named_once_many_jobs_have_passed_it(session, new_alerts, monkeypatch):
    finish_jobs(3)
    reader = session(SNAPSHOT, OPTIONS={"application_name": "reports"})
    finish_jobs(2)
    monkeypatch.setattr(detectors.server, "_OLD_LEASES", 0)
    assert new_alerts() == []
    finish_jobs(1)
    monkeypatch.setattr(detectors.server, "_OLD_LEASES", 2)
    assert new_alerts() == []
    monkeypatch.setattr(detectors.server, "_OLD_LEASES", 0)
    (alert,) = new_alerts()
    pid = reader.connection.info.backend_pid
    assert f" s by process {pid} (user postgres, application reports, " in alert.summary
    assert (alert.kind, "hunter2" in str(alert)) == ("old_snapshot", False)
    assert new_alerts() == []
    reader.cursor().execute("COMMIT")
    assert new_alerts(quiet_is_over=True) == []


@pytest.mark.postgres
def test_in_another_database_only_a_writer_holds_vacuum_back(session):
    session(SNAPSHOT, NAME="template1")
    finish_jobs(3)
    assert server.snapshot_holders(0, 3) == []
    writer = session("BEGIN; SELECT pg_current_xact_id()", NAME="template1")
    finish_jobs(3)
    session(SNAPSHOT)  # It reaches back to the writer, through no fault of its own.
    (holder,) = server.snapshot_holders(0, 3)
    assert holder.name == f"process {writer.connection.info.backend_pid}"
    with connection.cursor() as cursor:
        cursor.execute(f"VACUUM {db.JOB}")
        cursor.execute(f"SELECT pg_stat_get_dead_tuples('{db.JOB}'::regclass)")
        assert cursor.fetchone()[0] >= 6


@pytest.mark.postgres
def test_another_roles_snapshot_is_dated_by_the_jobs_behind_it(session):
    pid = session(SNAPSHOT).connection.info.backend_pid

    def found_by_a_plain_role():
        with transaction.atomic():
            db.query(f"CREATE ROLE plain; GRANT SELECT ON {db.JOB} TO plain; SET LOCAL ROLE plain")
            found = list(doctor.database.long_transactions(doctor.Context()))
            transaction.set_rollback(True)
        return [(finding.subject, "for over 600 s" in finding.problem) for finding in found]

    finish_jobs(1, minutes_ago=9)
    assert found_by_a_plain_role() == []
    finish_jobs(1, minutes_ago=11)
    assert found_by_a_plain_role() == [(f"process {pid}", True)]


@pytest.mark.postgres
def test_a_prepared_transaction_is_named(session, cluster):
    session("ALTER SYSTEM SET max_prepared_transactions = 1")
    connection.close(), cluster.stop(), cluster.start()
    session("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'pay'")
    try:
        finish_jobs(3)
        assert [held.name for held in server.snapshot_holders(0, 3)] == ["prepared transaction pay"]
    finally:
        session("ROLLBACK PREPARED 'pay'")
