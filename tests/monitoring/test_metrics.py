import re
import sys
from datetime import timedelta

import pytest
from django.contrib.admin.views.decorators import staff_member_required
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connection, connections
from django.db.models import F
from django.db.models.functions import Now
from django.test.utils import CaptureQueriesContext
from django.urls import include, path
from django.utils import timezone
from django.views.decorators.cache import cache_page
from django_prometheus import exports
from prometheus_client import REGISTRY

from django_deadletter import effect, enqueue_many, errors, views
from django_deadletter.core.conf import config
from django_deadletter.models import Attempt, DeadLetter, Job, Replay
from django_deadletter.monitoring.metrics import prometheus, snapshot
from django_deadletter.services.edit import editing
from django_deadletter.services.replay import controls, driver
from django_deadletter.store import db
from django_deadletter.store.dead_letters import replays
from django_deadletter.store.status import gauges
from tests.support import doubts, inline, letters, metrics
from tests.support.metrics import TOKEN, WITH_TOKEN, a_bit_of_everything, parse, scrape
from tests.support.workers import ROOT
from tests.testapp import tasks

TASK = tasks.scripted.module_path


def ago(**span):
    return Now() - timedelta(**span)


def named(name):
    return {series[1:]: n for series, n in scrape().items() if series[0] == name and n}


def test_three_jobs_in_three_states_are_on_the_page_and_the_rest_is_zero(db):
    tasks.echo.enqueue()
    inline.run_once()
    enqueue_many(tasks.echo, [{}, {}])
    inline.claim()
    jobs = {series[1:]: n for series, n in scrape().items() if series[0] == "jobs"}
    zeros = {(queue, state): 0 for queue in ("default", "mail") for state in Job.State.values}
    assert jobs == zeros | {("default", s): 1 for s in ("succeeded", "running", "queued")}


def test_an_old_job_shows_its_age_until_it_moves_and_its_queue_is_stalled(db):
    tasks.echo.enqueue()
    Job.objects.update(state_changed_at=ago(hours=3))
    page = scrape()
    assert page["oldest_job_age_seconds", "default", "queued"] == pytest.approx(10800, abs=60)
    assert (page["queue_stalled", "default"], page["queue_stalled", "mail"]) == (1, 0)
    inline.run_once()
    assert named("oldest_job_age_seconds") == named("queue_stalled") == {}


def test_a_job_for_next_week_is_not_late_until_it_is_due(db):
    tasks.echo.using(run_after=timezone.now() + timedelta(days=7)).enqueue()
    Job.objects.update(state_changed_at=ago(days=1))
    assert scrape()["scheduled_lateness_seconds", "default"] == 0
    Job.objects.update(run_at=ago(hours=1))
    assert scrape()["scheduled_lateness_seconds", "default"] == pytest.approx(3600, abs=60)


def test_endings_are_counted_and_no_counter_falls_when_rows_are_pruned(script):
    script += [errors.Transient(), errors.Skip("declined")]
    tasks.scripted.enqueue()
    inline.drain()
    letters.dead(error=KeyError())
    DeadLetter.objects.update(created_at=ago(hours=2))
    page = scrape()
    assert page["oldest_open_age_seconds", "default"] == pytest.approx(7200, abs=60)
    assert page["open_dead_letters", "default"] == 1

    for model in DeadLetter, Attempt, Job:
        model.objects.all().delete()
    counted = {
        ("jobs", "default", "skipped"): 1,
        ("attempts_total", "unexpected", "dead", TASK): 1,
        ("retries_total", "transient", TASK): 1,
        ("skipped_jobs_total", "declined", TASK): 1,
        ("dead_letters_added_total", "unexpected", "KeyError", TASK): 1,
        ("reaped_jobs_total", "default"): 0,
        ("wait_seconds_count", "default"): 3,
        ("run_seconds_bucket", "3600.0", TASK): 3,
        ("time_to_dead_letter_seconds_bucket", "+Inf", "default"): 1,
    }
    assert counted.items() <= page.items() and counted.items() <= scrape().items()


def test_a_replay_takes_jobs_out_of_the_dead_and_its_outcomes_are_counted(script):
    letters.many_dead(3)
    letters.replay(letters.person())
    assert (named("jobs"), named("replays")) == ({("default", "dead"): 3}, {("running",): 1})
    driver.drive()
    assert named("jobs") == {("default", "queued"): 3}
    script += ["ok", letters.outage(), KeyError()]
    inline.drain()
    assert named("jobs") == {("default", "succeeded"): 1, ("default", "dead"): 2}
    ends = ("succeeded", "failed_same", "failed_new")
    assert named("replay_outcomes_total") == {(end, TASK): 1 for end in ends}


def test_the_items_of_a_replay_that_never_ran_are_counted_and_stay_dead(script):
    letters.many_dead(3)
    letters.replay(user := letters.person(group="supervisors"))
    replays.block(DeadLetter.objects.first().pk, "unknown_task", None)
    controls.apply(Replay.objects.get().pk, "cancel", user=user, reason="a mistake")
    assert named("replay_outcomes_total") == {("blocked", TASK): 1, ("cancelled", TASK): 2}
    assert named("jobs") == {("default", "dead"): 3}


def test_a_dead_job_is_counted_in_the_queue_that_an_edit_moved_it_to(script):
    letter, lead = letters.dead(), letters.person(group="supervisors")
    editing.edit(editing.Edit(letter.pk, letter.revision, queue="mail"), user=lead, reason="busy")
    assert named("jobs") == {("mail", "dead"): 1}


def test_an_effect_is_in_doubt_once_it_waits_for_a_person_and_until_it_is_settled(script):
    under_way = []
    doubts.run(lambda *_: effect("look", lambda key: under_way.append(named("effects_in_doubt"))))
    doubts.in_doubt()
    assert (under_way, named("effects_in_doubt")) == ([{}], {("default",): 1})
    doubts.settle(letters.person(group="supervisors"))
    assert named("effects_in_doubt") == {}


def test_queue_names_stay_text_and_those_past_the_limit_share_a_label(db):
    odd = 'a "queue"\\\n} 1'
    names = [odd, *(f"tenant-{n}" for n in range(120))]
    Job.objects.bulk_create(Job(task="t", state="queued", queue=n, payload="") for n in names)
    jobs = named("jobs")
    assert (jobs[odd, "queued"], jobs["other", "queued"], sum(jobs.values())) == (1, 23, 121)


def test_the_docs_explain_every_metric(script):
    served = re.findall(r"# TYPE (\w+)", metrics.page())
    explained = re.findall(
        r"^\| `(deadletter_\w+)", (ROOT / "docs/operate/metrics.md").read_text(), re.M
    )
    assert sorted(served) == sorted(explained)


def test_a_scrape_only_reads_and_never_scans_a_table_that_grows(transactional_db, script):
    a_bit_of_everything()
    # The worst statistics: taken when nearly every job was queued.
    enqueue_many(tasks.echo, [{}] * 1000)
    db.query("ANALYZE")
    with CaptureQueriesContext(connection) as captured:
        assert scrape()["database_up",] == 1
    statements = [query["sql"].strip() for query in captured]
    assert not re.search(r"\b(INSERT|UPDATE|DELETE|SHARE|IMMEDIATE)\b", " ".join(statements))

    explain = "EXPLAIN QUERY PLAN" if connection.vendor == "sqlite" else "EXPLAIN"
    steps = []
    with gauges.reading(), connection.cursor() as cursor:
        for statement in statements:
            if statement.startswith(("SELECT", "WITH")):
                cursor.execute(f"{explain} {statement}")
                steps += [row[-1] for row in cursor.fetchall()]
    growing = r"(django_deadletter_(job|deadletter|effect|replay|attempt)|effect)\b"
    scan = rf"Seq Scan on {growing}|SCAN {growing}(?! USING (COVERING )?INDEX deadletter_)"
    assert [step for step in steps if re.search(scan, step)] == []
    used = set(re.findall(r"\w+", " ".join(steps)))
    assert {f"deadletter_job_{state}" for state in snapshot.UNFINISHED} <= used


@pytest.mark.postgres
def test_waiting_jobs_are_counted_without_reading_their_rows(transactional_db):
    rows = (Job(task="t", state="waiting", payload="x" * 500) for _ in range(300))
    Job.objects.bulk_create(rows)
    db.query(f"VACUUM ANALYZE {db.JOB}")
    with gauges.reading(), connection.cursor() as cursor:
        with CaptureQueriesContext(connection) as captured:
            assert gauges.jobs("waiting")[0][:2] == ("default", 300)
        cursor.execute(f"EXPLAIN {captured[-1]['sql']}")
        plan = cursor.fetchall()
    assert "Index Only Scan using deadletter_job_waiting" in str(plan)


@pytest.mark.postgres
def test_a_locked_table_is_reported_and_not_waited_for(transactional_db, monkeypatch):
    monkeypatch.setattr(gauges, "STATEMENT_TIMEOUT", 0.05)
    other = connections.create_connection("default")
    try:
        other.cursor().execute(f"BEGIN; LOCK TABLE {db.JOB}")
        assert scrape() == {("database_up",): 0}
    finally:
        other.close()


@pytest.fixture(params=["one process", "multiprocess"])
def stock_page(request, monkeypatch, tmp_path, rf):
    """django-prometheus's own view, as it is once our app is ready."""
    monkeypatch.setattr(exports, "ExportToDjangoView", exports.ExportToDjangoView)
    if request.param == "multiprocess":
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "take", pytest.fail)
        prometheus.join_django_prometheus()
        prometheus.join_django_prometheus()
    yield lambda **headers: parse(exports.ExportToDjangoView(rf.get("/", headers=headers)).text)
    REGISTRY.unregister(prometheus._PUBLIC)


def test_django_prometheus_serves_them_but_not_around_the_token(db, stock_page, settings):
    tasks.echo.enqueue()
    settings.DEADLETTER = {"METRICS_PUBLIC": True}
    assert stock_page()["jobs", "default", "queued"] == 1
    assert REGISTRY.get_sample_value("deadletter_database_up") == 1
    settings.DEADLETTER = {"METRICS_PUBLIC": True, **WITH_TOKEN}
    assert ("database_up",) not in stock_page()
    assert REGISTRY.get_sample_value("deadletter_database_up") is None
    assert stock_page(**TOKEN)["jobs", "default", "queued"] == 1


@pytest.mark.parametrize("debug", [False, True])
def test_by_default_django_prometheus_leaves_them_out_and_says_why(stock_page, settings, rf, debug):
    settings.DEBUG = debug
    assert ("database_up",) not in stock_page(Authorization="Bearer ")
    assert REGISTRY.get_sample_value("deadletter_database_up") is None
    assert "METRICS_PUBLIC" in exports.ExportToDjangoView(rf.get("/")).text


def test_a_site_wide_cache_does_not_keep_django_prometheus_s_page(db, stock_page, settings, rf):
    settings.DEADLETTER = WITH_TOKEN
    view = cache_page(60, key_prefix=str(id(stock_page)))(exports.ExportToDjangoView)
    assert "deadletter_jobs" in view(rf.get("/", headers=TOKEN)).text
    assert "deadletter_jobs" not in view(rf.get("/")).text


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("more", [[], ["django.contrib.auth.middleware.LoginRequiredMiddleware"]])
def test_the_view_is_closed_until_the_project_opens_it(db, client, settings, debug, more):
    settings.DEBUG, settings.MIDDLEWARE = debug, [*settings.MIDDLEWARE, *more]
    for given in "", "Bearer ", "Bearer s3cret":
        refused = client.get("/metrics", headers={"Authorization": given})
        assert refused.status_code == 403 and "METRICS_TOKEN" in refused.text
    settings.DEADLETTER = {"METRICS_PUBLIC": True}
    assert "deadletter_database_up 1" in client.get("/metrics").text
    settings.DEADLETTER = {"METRICS_PUBLIC": True, **WITH_TOKEN}
    assert client.get("/metrics").status_code == 401
    assert "deadletter_database_up 1" in client.get("/metrics", headers=TOKEN).text


def test_a_check_warns_of_a_metrics_view_that_refuses_everyone(settings):
    def warnings(*routes):
        settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": list(routes)})
        return [message.id for message in run_checks(tags=["urls"])]

    guarded = path("ops/", include([path("metrics", staff_member_required(views.metrics))]))
    assert warnings(path("health", views.health)) == []
    assert warnings(guarded) == ["django_deadletter.W006"]
    for opened in WITH_TOKEN, {"METRICS_PUBLIC": True}:
        settings.DEADLETTER = opened
        assert warnings(guarded) == []


@pytest.mark.parametrize("error", [OperationalError("password=hunter2"), KeyError()])
@pytest.mark.parametrize("stock_page", ["one process"], indirect=True)
def test_without_the_database_the_rest_of_the_page_is_served(
    transactional_db, stock_page, monkeypatch, caplog, settings, error
):
    settings.DEADLETTER = {"METRICS_PUBLIC": True}

    def refuse():
        raise error

    with monkeypatch.context() as patch:
        connection.close()
        patch.setattr(connection, "connect", refuse)
        patch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
        assert scrape() == {("database_up",): 0}
        page = stock_page()
    assert page["database_up",] == 0 and any(name == "python_info" for name, *_ in page)
    assert "could not be read" in caplog.text and "hunter2" not in caplog.text
    assert scrape()["database_up",] == 1


def test_a_token_is_required_once_it_is_set(db, client, settings, django_assert_num_queries):
    settings.DEADLETTER = {"METRICS_TOKEN": "s3cret"}
    with django_assert_num_queries(0):
        for given in "", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer sécret":
            assert client.get("/metrics", headers={"Authorization": given}).status_code == 401
    assert client.get("/metrics", headers=TOKEN).status_code == 200


@pytest.mark.parametrize("token", [b"hunter2", "hunter2\n"])
def test_a_token_that_cannot_be_sent_is_refused_without_being_shown(settings, token):
    settings.DEADLETTER = {"METRICS_TOKEN": token}
    with pytest.raises(ImproperlyConfigured, match="METRICS_TOKEN") as caught:
        config()
    assert "hunter2" not in str(caught.value)


def test_without_the_client_the_view_says_what_to_install(
    client, monkeypatch, deadletter, settings
):
    settings.DEADLETTER = {"METRICS_PUBLIC": True}
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, prometheus.__name__)
    response = client.get("/metrics")
    assert response.status_code == 501 and "django-deadletter[prometheus]" in response.text
    assert deadletter("stats")[0] == 0


def test_stats_gives_the_same_numbers_to_people_and_to_programs(script, deadletter):
    letters.dead()
    tasks.echo.enqueue()
    Job.objects.filter(state="queued").update(state_changed_at=ago(hours=3, minutes=1))
    code, text = deadletter("stats")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert code == 0
    assert {"default 0 0 0 1 0 0 0 0 1", "default 0 3 hours - - STALLED"} <= set(lines)

    data = deadletter("stats", "--json")[1]
    assert data["queues"]["default"]["open_dead_letters"] == 1
    assert data["attempts"] == [
        {"task": TASK, "outcome": "dead", "category": "transient", "count": 1}
    ]


def test_an_attempt_that_ends_in_a_retry_records_its_wait(script):
    script.append(errors.Transient())
    tasks.scripted.enqueue()
    Job.objects.update(run_at=F("run_at") - timedelta(seconds=100))
    inline.run_once()
    assert Job.objects.get().state == "scheduled"
    assert scrape()["wait_seconds_sum", "default"] >= 100
