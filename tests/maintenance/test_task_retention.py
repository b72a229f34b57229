"""What a task's own `retention` keeps, and what is kept for jobs that wait."""

import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_deadletter import current_job, effect, gather, send_event, sleep, step, task, wait_for
from django_deadletter.models import DeadLetter, Job
from django_deadletter.monitoring.inspection import policies
from django_deadletter.policy.definitions import define
from django_deadletter.store import db as store
from django_deadletter.store import events, retention
from django_deadletter.testing import run_jobs
from tests.maintenance.test_pruner import dismissed, pass_days
from tests.support.flows import DAY
from tests.support.letters import outage, person, replay

pytestmark = pytest.mark.django_db


@task(retention=timedelta(days=400), idempotency_key="{invoice}", aliases=["billing.old.bill"])
def bill(invoice, fails=False):
    effect("charge", lambda key: "ch_1")
    if fails and current_job().attempt == 1:
        raise outage()


@pytest.fixture
def given(settings):
    def set_up(name=bill.module_path, **options):
        settings.DEADLETTER = {"OVERRIDES": {name: options}}

    return set_up


def after_days(days):
    pass_days(days)
    return {rule.name: n for rule in retention.RULES if (n := retention.prune_batch(rule))}


def ended(name, count=1, days=0):
    at = timezone.now() - timedelta(days=days)
    Job.objects.bulk_create(
        Job(task=name, payload="{}", state="succeeded", finished_at=at) for _ in range(count)
    )


def test_a_longer_period_keeps_the_job_with_its_key_and_journal_under_any_of_its_names():
    bill.enqueue(1), run_jobs(), ended("billing.old.bill"), ended("another.task")

    assert after_days(399) == {"jobs": 1}
    assert after_days(2) == {"jobs": 2, "keys": 2, "effects": 1}


def test_a_shorter_period_prunes_only_the_job_so_a_duplicate_is_still_skipped(settings):
    settings.DEADLETTER = {
        "RETENTION": {"jobs": None},
        "OVERRIDES": {bill.module_path: {"retention": 3600}},
    }
    bill.enqueue(1), bill.enqueue(2, fails=True), run_jobs(), ended("another.task")
    dismissed(person(), DeadLetter.objects.get())

    assert after_days(1) == {"jobs": 1}

    again = bill.enqueue(1)
    run_jobs()
    assert Job.objects.get(pk=again.id).state == "skipped"


def test_none_is_for_ever_also_for_jobs_that_ended_before_it_was_set(given):
    bill.enqueue(1), bill.enqueue(2, fails=True), run_jobs()
    dismissed(person(), DeadLetter.objects.get())
    given(retention=None)
    bill.enqueue(3), run_jobs()

    assert after_days(20_000).keys() == {"audit_entries"}
    given(retention=DAY)
    assert after_days(0)["jobs"] == 2


def test_the_tasks_page_shows_for_ever_in_words(given):
    given(retention=None)

    assert ("retention", "for ever", "OVERRIDES", True) in policies.describe(define(bill))


def test_a_key_and_its_journal_stay_as_long_as_a_dead_letter_keeps_their_job(settings):
    settings.DEADLETTER = {"RETENTION": {"open_dead_letters": DAY}}
    bill.enqueue(1, fails=True), run_jobs()
    assert after_days(300) == {}
    replay(person(), DeadLetter.objects.get()), run_jobs()
    settings.DEADLETTER = {"RETENTION": {"dead_letters": 500 * DAY}}

    assert after_days(499) == {}
    assert after_days(2).keys() >= {"dead_letters", "keys", "effects"}


def test_a_worker_that_lacks_the_task_keeps_to_the_period_that_was_last_seen(monkeypatch, given):
    bill.enqueue(1), run_jobs()
    with monkeypatch.context() as patch:
        patch.delitem(globals(), "bill")
        given("another.task")
        assert after_days(399) == {}

    given(retention=500 * DAY), retention.due()
    monkeypatch.delitem(globals(), "bill")
    given("another.task")

    assert after_days(100) == {}
    assert after_days(2)["jobs"] == 1


@pytest.mark.parametrize("source", ["1 / 0", "import a_missing_library", "def ("])
def test_nothing_goes_while_the_import_is_broken_unless_the_settings_say_so(
    source, tmp_path, monkeypatch, given
):
    (tmp_path / "broken_billing.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    ended("broken_billing.bill")

    assert after_days(5000) == {}
    given("broken_billing.bill", retention=DAY)
    assert after_days(0) == {"jobs": 1}


def test_the_jobs_of_a_removed_task_go_as_usual():
    for name in "no_module.task", f"{__name__}.no_task", f"{__name__}.ended", "no_dots":
        ended(name)

    assert after_days(8) == {"jobs": 4}


def test_kept_jobs_are_not_read():
    ended(bill.module_path, 3000, days=30), ended("another.task", days=8)
    store.query(f"ANALYZE {store.JOB}")

    with CaptureQueriesContext(connection) as queries:
        assert retention.prune_batch(retention.RULES[0]) == 1

    names, batch = (
        query["sql"]
        for query in queries
        if "finished_at" in query["sql"][:600] and "has_effects" not in query["sql"]
    )
    assert "old.task = 'another.task'" in batch
    with connection.cursor() as cursor:
        cursor.execute(f"{connection.ops.explain_query_prefix()} {names}")
        plan = str(cursor.fetchall())
    assert "deadletter_job_ended_by_task" in plan
    assert not re.search("Seq Scan|Sort|TEMP B-TREE", plan)


def test_the_journal_of_a_long_wait_does_not_go_before_its_job(flow):
    @flow
    def parent(n):
        step("first", lambda: 1)
        sleep("a year", 365 * DAY)

    parent.enqueue(), run_jobs(advance=0)
    assert after_days(365) == {}
    run_jobs()

    assert after_days(6) == {}
    assert after_days(2) == {"jobs": 1, "effects": 1}


def test_an_event_stays_until_the_job_that_it_woke_has_read_it(flow):
    @flow
    def parent(n):
        return wait_for("paid", timeout=DAY)

    parent.enqueue(), run_jobs()
    send_event("paid", "by card"), send_event("nobody waits"), events.deliver()

    assert after_days(91) == {"events": 1}
    assert run_jobs()[0].return_value == "by card"
    assert after_days(0) == {"events": 1}


@pytest.mark.parametrize("name", ["parent", "keyed"])
def test_a_late_event_stays_for_the_replay_of_the_job_that_missed_it(flow, name):
    def body(n):
        return wait_for("paid", timeout=DAY)

    body.__name__ = name
    flow(body).enqueue(1), run_jobs(advance=2 * DAY)
    send_event("paid", "late"), events.deliver()

    assert after_days(91) == {}
    replay(person(), DeadLetter.objects.get())
    assert run_jobs()[0].return_value == "late"


def test_members_stay_while_their_parent_waits_even_if_open_dead_letters_go(flow, settings):
    @flow
    def member(n):
        if n:
            raise outage()

    @flow
    def parent(n):
        members = gather("all", lambda: [member.enqueue(0), member.enqueue(1)])
        return [members.succeeded, members.failed]

    settings.DEADLETTER = {"RETENTION": {"open_dead_letters": DAY}, "POLICY": {"retention": 60}}
    parent.enqueue(), run_jobs()

    assert after_days(91) == {}
    dismissed(person(), DeadLetter.objects.get())
    assert run_jobs()[0].return_value == [1, 1]
    assert after_days(1) == {"jobs": 2}
