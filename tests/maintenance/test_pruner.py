"""What goes after its period, and what never does."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.db.models import DateTimeField, F
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_deadletter import effect
from django_deadletter.core.conf import config
from django_deadletter.maintenance import services
from django_deadletter.maintenance.pruner import Pruner
from django_deadletter.models import (
    Attempt,
    AuditEvent,
    AuditSubject,
    BulkDecision,
    DeadLetter,
    Effect,
    FailureGroup,
    Job,
    Key,
    Replay,
    ReplayItem,
    Tag,
)
from django_deadletter.services import casework, dismissing
from django_deadletter.services.bulk import decisions
from django_deadletter.services.replay import driver
from django_deadletter.store import db as store
from django_deadletter.store import retention
from tests.support import doubts, inline
from tests.support.letters import dead, outage, person, preview, replay
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("script")


def pass_days(days):
    for model in apps.get_app_config("django_deadletter").get_models():
        names = [f.name for f in model._meta.local_fields if isinstance(f, DateTimeField)]
        if names:
            # Past the audit log's own refusal.
            rows = type(Job.objects.all())(model)
            rows.update(**{name: F(name) - timedelta(days=days) for name in names})


def prune():
    return {rule.name: n for rule in retention.RULES if (n := retention.prune_batch(rule))}


def old_jobs(count, days=8):
    at = timezone.now() - timedelta(days=days)
    Job.objects.bulk_create(
        Job(task="t", payload="{}", state="succeeded", finished_at=at) for _ in range(count)
    )


def dismissed(user, letter):
    dismissing.dismiss(preview(letter).selection, user=user, reason="obsolete")
    return letter


def charge():
    return effect("charge", lambda key: "ch_1")


def charge_and_die():
    charge()
    raise outage()


def test_each_thing_goes_after_its_own_period(script):
    user = person()
    doubts.run(charge, 1, task=tasks.keyed)
    Tag.objects.create(job=Job.objects.get(), name="tenant:1")
    dismissed(user, dead())
    replay(user, dead())
    script[:] = ["done"]
    inline.drain()
    driver.drive()

    pass_days(6)
    assert prune() == {}
    pass_days(2)
    assert prune() == {"jobs": 1}
    pass_days(81)
    assert prune() == {}
    pass_days(2)
    assert prune() == {
        "dead_letters": 2,
        "replays": 1,
        "failure_groups": 1,
        "keys": 1,
        "effects": 1,
    }
    for model in Job, Attempt, Tag, DeadLetter, Replay, ReplayItem, FailureGroup, Key, Effect:
        assert not model.objects.exists()
    pass_days(640)
    assert prune() == {"audit_entries": 2}
    assert not AuditSubject.objects.exists()
    connection.check_constraints()


@pytest.mark.parametrize("task", [tasks.keyed, tasks.scripted])
def test_a_dead_letter_keeps_its_key_and_effects_while_it_could_be_replayed(task):
    letter = doubts.run(charge_and_die, 1, task=task)
    pass_days(5000)
    assert prune() == {}
    dismissed(person(), letter)
    pass_days(89)
    assert prune() == {}
    pass_days(2)
    assert prune()["effects"] == 1


def test_an_unfinished_job_keeps_the_key_and_the_effects_that_it_will_need():
    doubts.run(charge, 1, task=tasks.keyed)
    tasks.keyed.enqueue(1)
    pass_days(5000)
    assert prune() == {"jobs": 1}
    inline.drain()
    assert Job.objects.get().state == "skipped"


def test_a_key_stays_while_it_is_held_waited_for_paused_or_named_by_a_job():
    def key(name, kind="limit", **fields):
        return Key.objects.create(digest=name, task="t", kind=kind, **fields)

    def job(state="queued", **fields):
        Job.objects.create(task="t", payload="{}", state=state, **fields)

    key("idle"), key("held", holders=[7]), key("paused", paused_at=1.0)
    job("blocked", blocked_on=key("waited for").pk)
    job(limit_digest=key("limit").digest)
    job(order_digest=key("order", "ordering").digest)
    pass_days(91)
    assert prune() == {"keys": 1}
    assert not Key.objects.filter(digest="idle").exists()


def test_an_open_dead_letter_goes_only_if_the_project_asks_and_is_audited(settings):
    user, letter = person(), dead()
    replay(user, dead(), dead(), now=False)
    pass_days(400)
    recent = dead()
    settings.DEADLETTER = {"RETENTION": {"open_dead_letters": timedelta(days=365)}}
    assert prune() == {"open_dead_letters": 1}
    subject = AuditEvent.objects.get(action="prune").subjects.get()
    assert (subject.letter_id, subject.job_id) == (letter.pk, letter.job_id)
    assert DeadLetter.objects.count() == 3 and DeadLetter.objects.get(state="open") == recent


def test_none_keeps_for_ever_and_a_wrong_period_is_named(settings):
    old_jobs(1)
    settings.DEADLETTER = {"RETENTION": {"jobs": None}}
    assert retention.due() == []
    for wrong, text in ({"job": 1}, "did you mean 'jobs'"), ({"keys": 0}, "keys: expected"):
        settings.DEADLETTER = {"RETENTION": wrong}
        with pytest.raises(ImproperlyConfigured, match=f"RETENTION: .*{text}"):
            config()


def test_the_command_counts_in_a_dry_run_and_else_deletes_every_batch(deadletter, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    old_jobs(5), old_jobs(1, days=1)
    assert deadletter("prune", "--dry-run", "--json")[1]["jobs"] == 5
    assert Job.objects.count() == 6
    assert deadletter("prune", "--json")[1]["jobs"] == 5
    assert Job.objects.count() == 1


def test_maintenance_prunes_in_batches_and_then_leaves_the_database_alone(monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    old_jobs(5)
    assert services.run_once()["pruned"] == 2
    pruner = Pruner()
    assert [pruner.run().done for _ in range(3)] == [2, 1, 0]
    with CaptureQueriesContext(connection) as queries:
        pruner.run()
    assert len(queries) == 0


def test_old_jobs_are_found_without_a_scan():
    old_jobs(3000, days=1), old_jobs(1)
    store.query(f"ANALYZE {store.JOB}")
    with CaptureQueriesContext(connection) as queries:
        retention.prune_batch(retention.RULES[0])
    statement = next(query["sql"] for query in queries if "finished_at <" in query["sql"])
    with connection.cursor() as cursor:
        cursor.execute(f"{connection.ops.explain_query_prefix()} {statement}")
        assert "deadletter_job_ended_by_task" in str(cursor.fetchall())


def alone(work):
    try:
        return work()
    finally:
        connection.close()


@pytest.mark.django_db(transaction=True)
def test_many_workers_prune_each_row_once(monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 20)
    old_jobs(400)

    def drain():
        return sum(iter(lambda: retention.prune_batch(retention.RULES[0]), 0))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(alone, [drain] * 4)) == 400
    assert not Job.objects.exists()


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_a_dead_letter_that_is_being_reopened_is_not_pruned(admin_user):
    dismissed(admin_user, doubts.run(charge_and_die, 1, task=tasks.keyed))
    pass_days(91)
    selection = casework.preview_reopening(DeadLetter.objects.all()).selection
    with ThreadPoolExecutor(1) as pool, store.transaction():
        casework.reopen(selection, user=admin_user, reason="needed after all")
        assert pool.submit(alone, prune).result() == {}
    assert prune() == {}


def test_a_reopening_that_comes_too_late_does_nothing(admin_user):
    dismissed(admin_user, dead())
    pass_days(91)
    selection = casework.preview_reopening(DeadLetter.objects.all()).selection
    prune()
    assert casework.reopen(selection, user=admin_user, reason="needed after all").done == []


def test_an_audit_entry_is_pruned_with_its_progress_but_not_while_that_is_unfinished():
    decisions.store(AuditEvent.Action.DISMISS, {dead().pk: 0}, person(), "obsolete")
    pass_days(1000)
    assert "audit_entries" not in prune()
    driver.drive()
    assert (prune()["audit_entries"], BulkDecision.objects.count()) == (1, 0)
