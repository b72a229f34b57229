"""A database that an earlier release left behind is whole after `migrate`."""

import io
import json
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from django.apps import apps
from django.contrib.auth.models import User
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from django_deadletter import console, errors, get_progress, send_event
from django_deadletter.bridges.streams import consume
from django_deadletter.maintenance import outbox
from django_deadletter.models import (
    AlertDelivery,
    AuditEvent,
    DeadLetter,
    FailureGroup,
    Job,
    Replay,
    Schedule,
    TaskActivity,
)
from django_deadletter.policy import sources
from django_deadletter.signals import job_dead
from django_deadletter.store import counters
from django_deadletter.testing import run_jobs
from tests.stored import bridged, tasks
from tests.stored.make import APP, address
from tests.support.letters import url
from tests.support.metrics import scrape

RELEASES = sorted(Path(__file__).with_name("stored").glob("[0-9]*"))


def schema():
    found = {}
    with connection.cursor() as cursor:
        for model in apps.get_app_config(APP).get_models():
            table, look = model._meta.db_table, connection.introspection
            columns = look.get_table_description(cursor, table)
            constraints = look.get_constraints(cursor, table)
            found[table] = (
                {(column.name, column.type_code, column.null_ok) for column in columns},
                {name: c["columns"] for name, c in constraints.items() if "deadletter" in name},
            )
    return found


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def jobs(request, transactional_db, settings, tmp_path, monkeypatch):
    """Turns to a new database with a release's own tables and rows, and migrates it."""
    dump = request.param / f"{connection.vendor}.sql"
    contents = json.loads(dump.with_suffix(".json").read_text())
    for name, value in tasks.SETTINGS.items():
        setattr(settings, name, value)
    monkeypatch.setattr(outbox, "_senders", {})
    monkeypatch.setitem(sources.registered, "stored", tasks.Broker())
    tasks.steps.clear()

    def turn_to(name):
        connection.close()
        connection.settings_dict["NAME"] = name
        ContentType.objects.clear_cache()

    if settings.POSTGRES:
        cluster, name = request.getfixturevalue("cluster"), request.param.name
        psql = [cluster.programs / "psql", "-Xq", "-v", "ON_ERROR_STOP=1"]
        create = ["-c", f'CREATE DATABASE "{name}"', "-c", f'\\connect "{name}"']
        subprocess.run([*psql, *create, "-f", dump, address(cluster, "postgres")], check=True)
    else:
        with closing(sqlite3.connect(name := str(tmp_path / "stored.sqlite3"))) as database:
            database.executescript(f"BEGIN; {dump.read_text()} COMMIT;")

    usual = connection.settings_dict["NAME"]
    of_a_new_site = schema()
    turn_to(name)
    try:
        for migration in contents["migrations"]:
            MigrationRecorder(connection).record_applied(APP, migration)
        call_command("migrate", run_syncdb=True, verbosity=0)
        assert schema() == of_a_new_site, "A released migration was edited. Add a new one."
        yield {part: Job.objects.get(pk=pk) for part, pk in contents["jobs"].items()}
    finally:
        turn_to(usual)


def test_there_is_a_dump_to_open():
    assert RELEASES


def test_a_released_database_is_whole_after_migrate(jobs, client, caplog, monkeypatch):
    """One test, because each step goes on from the one before."""
    user = User.objects.create_superuser("today")
    client.force_login(user)
    # That release had no jobs that wait, and stored no arguments with a key.
    is_0_1_0 = "gathering" not in jobs
    unused = set(Job.State.values) - {job.state for job in jobs.values()}
    assert unused == ({"waiting"} if is_0_1_0 else set())
    results_open(jobs)
    pages_render(jobs, client)
    counters_go_on(jobs)
    # Its digest is the stored one, or this would be a second job.
    assert tasks.reindex.enqueue(1).id == str(jobs["unique"].pk)
    if not is_0_1_0:
        assert tasks.publish.enqueue(1, "today's").id == str(jobs["debounced"].pk)
        logs_and_progress_show(jobs, client)
    maintenance_goes_on(jobs, caplog)
    waiting_jobs_run(jobs)
    if not is_0_1_0:
        flows_go_on(jobs, user)
        held_jobs_go_on(jobs, user)
    messages_go_back(jobs, user, monkeypatch)
    dead_letters_replay(jobs, user)
    keys_still_count(jobs, note="another" if is_0_1_0 else "")
    effects_and_groups_go_on(jobs, user)
    if not is_0_1_0:
        named_schedules_go_on()


def result_of(job):
    return tasks.echo.get_backend().get_result(str(job.pk))


def state_of(job):
    job.refresh_from_db()
    return job.state


def command(*arguments):
    call_command("deadletter", *arguments, "--json", stdout=(out := io.StringIO()))
    return json.loads(out.getvalue())


def results_open(jobs):
    results = {part: result_of(job) for part, job in jobs.items()}
    assert list(results["succeeded"].return_value.items()) == list(tasks.AWKWARD.items())
    assert results["succeeded"].args == [tasks.AWKWARD]
    assert results["paid"].return_value["card"] == "card-of-order-1"
    assert results["duplicate"].return_value == results["paid"].return_value
    assert results["queued"].kwargs == {"order": 6, "card": "card-of-order-6"}
    assert results["edited"].errors[0].exception_class.__name__ == "InvalidInput"
    assert (results["erased"].args, results["skipped"].status) == ([], "FAILED")


def pages_render(jobs, client):
    lists = ["overview", "deadletter", "job", "pause", "replay", "worker", "schedule", "auditevent"]
    pages = [url(f"{name}_changelist") for name in lists]
    for model in DeadLetter, Replay, AuditEvent:
        pages += (url(f"{model._meta.model_name}_change", row.pk) for row in model.objects.all())
    pages += (url("job_change", job.pk) for job in jobs.values())
    for page in pages:
        answer = client.get(page)
        assert (page, answer.status_code, "card-of-order" in answer.text) == (page, 200, False)

    letter = jobs["edited"].dead_letter
    page = client.get(url("deadletter_change", letter.pk)).text
    assert all(text in page for text in ("mended", "Asked the customer", "order:2", "alice"))
    revealed = client.post(url("deadletter_reveal", letter.pk), {"reason": "a look", "post": "yes"})
    assert revealed.text.count("card-of-order-2") == 2
    assert [row["id"] for row in command("list", "--tag", "order:2")["dead_letters"]] == [letter.pk]


def logs_and_progress_show(jobs, client):
    assert "Said é" in client.get(url("deadletter_change", jobs["logged"].dead_letter.pk)).text
    page = client.get(url("job_change", jobs["requested"].pk)).text
    assert ("Said é" in page, "request-1" in page) == (True, True)
    progress = get_progress(jobs["awaiting"].pk)
    assert (progress.done, progress.total, progress.note) == (1, 3, "reserved")


def counters_go_on(jobs):
    assert scrape()["skipped_jobs_total", "declined", jobs["skipped"].task] == 1
    # Counts that were stored with no time must not look like today's work.
    activity = list(TaskActivity.objects.order_by("pk").values())
    counters.fold()
    assert list(TaskActivity.objects.order_by("pk").values()) == activity


def maintenance_goes_on(jobs, caplog):
    ticks = Job.objects.filter(task=tasks.tick.module_path)
    before, schedules = ticks.count(), set(Schedule.objects.values_list("pk", "task"))
    unsent = AlertDelivery.objects.filter(channel="log", body__contains='"new_group"').count()
    heard = set()

    def receiver(dead_letter, **kwargs):
        heard.add(dead_letter.job_id)

    job_dead.connect(receiver)  # Weakly, so until this function returns.
    assert command("reap")["reaped"] == 2
    assert jobs["celery"].pk in heard
    assert (ticks.count(), set(Schedule.objects.values_list("pk", "task"))) == (
        before + 1,
        schedules,
    )
    # What was stored is sent, and what was told is not news again.
    assert caplog.text.count("A new failure") == unsent > 0
    assert not AlertDelivery.objects.exists()


def named_schedules_go_on():
    assert Schedule.objects.filter(name="order:21").update(next_at=1, check_at=1)
    command("reap"), run_jobs()
    job = Job.objects.get(pk=Schedule.objects.get(name="order:21").job_id)
    assert (job.state, job.priority) == ("succeeded", 3)
    assert ("charge", 21, "card-of-order-21") in tasks.steps


def waiting_jobs_run(jobs):
    tasks.book.enqueue(7, 3)
    run_jobs()
    assert [state_of(jobs[part]) for part in ("paused", "stopping")] == ["blocked", "cancelled"]
    command("resume", "--queue", "mail", "--yes", "--as", "today", "--reason", "done")
    run_jobs()
    waited = ["queued", "scheduled", "retrying", "running", "blocked", "unique", "paused"]
    waited += ["behind_a_breaker", "replaying_0", "replaying_1", "replaying_2"]
    assert {part: state_of(jobs[part]) for part in waited} == dict.fromkeys(waited, "succeeded")
    assert [step[1] for step in tasks.steps if step[0] == "book"] == [1, 2, 3]
    assert {("charge", n, f"card-of-order-{n}") for n in (5, 6)} <= set(tasks.steps)
    assert jobs["replaying_2"].dead_letter.state == "resolved"


def flows_go_on(jobs, user):
    def reserved(order):
        return [order, f"card-of-order-{order}"]

    assert result_of(jobs["sleeping"]).return_value == [reserved(11), tasks.AWKWARD]
    assert {state_of(jobs[part]) for part in ("awaiting", "gathering")} == {"waiting"}
    # Their digests are the stored ones, or the first would be news and the others wake nobody.
    sent = [send_event(f"paid:{order}", "today") for order in (11, 12, 13)]
    assert sent == [False, True, True]
    new = tasks.ship.enqueue(14, "a card")
    letters = [jobs["expired"].dead_letter.pk, DeadLetter.objects.get(reason="no address").pk]
    preview = console.preview(letters, user=user)
    console.replay(preview, user=user, reason="after the upgrade", now=True, force=True)
    run_jobs()

    assert result_of(jobs["awaiting"]).return_value == [reserved(12), "today"]
    assert result_of(jobs["expired"]).return_value == [reserved(13), "today"]
    new.refresh()
    assert new.return_value[1] == {"password": "card-of-order-14"}
    assert result_of(jobs["gathering"]).return_value == [[1, [1]], [2, [2, 3]]]
    done = [step[:2] for step in tasks.steps if step[0].startswith(("reserve", "hold", "bill"))]
    assert sorted(done) == [("bill 3",), ("hold", 14), ("reserve", 14)]

    after_undo = tasks.ship.enqueue(15, "card-of-order-15", False)
    run_jobs()
    letter = DeadLetter.objects.get(job=after_undo.id)
    assert letter.reason == "the work under its key was undone"
    console.dismiss([letter.pk], user=user, reason="after the upgrade")


def held_jobs_go_on(jobs, user):
    def taken(*names):
        return sorted(step for step in tasks.steps if step[0] in names)

    assert taken("deliver", "publish") == [("publish", "today's")]
    by = "--yes", "--as", "today", "--reason", "after the upgrade"
    command("resume", "--service", "courier", *by)
    letter = jobs["renamed"].dead_letter.pk
    command("renamed", str(letter), "--effect", "label", "--same-as", "sticker", *by)
    console.replay(console.preview([letter], user=user), user=user, reason="renamed", now=True)
    run_jobs()
    assert taken("deliver") == [("deliver", shop) for shop in range(6)]
    # Neither the refused effect nor those that were done have run again.
    assert taken("text", "letter", "notified", "label", "packed") == [("notified",), ("packed",)]


def messages_go_back(jobs, user, monkeypatch):
    celery, q2 = (outbox._outgoing(jobs[part]) for part in ("celery", "q2"))
    assert bridged.back_to_celery(celery, monkeypatch) == ("celery-1", [bridged.DAY], "t1")
    assert bridged.back_to_q2(q2, monkeypatch) == ("q2-1", (bridged.DAY,), "g1")
    by = {"user": user, "reason": "after the upgrade"}
    console.dismiss([jobs[part].dead_letter.pk for part in ("celery", "q2")], **by)

    # Its origin is the stored one, or this would run.
    consume(tasks.read, b"", source="feed", partition=3, offset=17)
    preview = console.preview([jobs["parked"].dead_letter.pk], user=user)
    console.replay(preview, force=True, now=True, **by)
    run_jobs()
    assert {step[1] for step in tasks.steps if step[0] == "decode"} == {tasks.BYTES}
    assert state_of(jobs["parked"]) == "succeeded"


def dead_letters_replay(jobs, user):
    tasks.steps.clear()
    preview = console.preview(DeadLetter.objects.filter(state="open"), user=user)
    assert preview.blocked == {jobs["in_doubt"].dead_letter.pk: "effect_in_doubt"}
    assert preview.needs_choice == [jobs["edited"].dead_letter.pk]
    console.replay(preview, user=user, reason="after the upgrade", now=True, force=True)
    run_jobs()
    outbox.send()
    assert ("sent", "message-1", {"body": "as it came"}) in tasks.steps
    assert "charge" not in [step[0] for step in tasks.steps]
    assert result_of(jobs["settled"]).return_value["charge"] == "by hand"
    card = "card-of-order-2"
    assert result_of(jobs["edited"]).return_value == {
        "charge": [2, card],
        "card": card,
        "note": "mended",
        "checkpoint": card,
        "tenant": "acme",
    }


def keys_still_count(jobs, note):
    tasks.steps.clear()
    again = Job.objects.get(pk=tasks.pay.enqueue(1, "another card", note=note).id)
    run_jobs()
    assert (state_of(again), again.duplicate_of, tasks.steps) == ("skipped", jobs["paid"].pk, [])


def effects_and_groups_go_on(jobs, user):
    """The same failures join the stored groups, whether or not they pass through an effect."""
    groups = FailureGroup.objects.count()
    failures = {
        "in_doubt": ("charge", TimeoutError()),
        "edited": ("between", errors.InvalidInput()),
    }
    for order, (part, (step, error)) in enumerate(failures.items(), 100):
        tasks.errors[step] = error
        job_id = tasks.pay.enqueue(order, "a card").id
        run_jobs()
        assert DeadLetter.objects.get(job=job_id).fingerprint == jobs[part].dead_letter.fingerprint
    assert FailureGroup.objects.count() == groups

    tasks.steps.clear()
    letter, by = jobs["in_doubt"].dead_letter.pk, {"user": user, "reason": "after the upgrade"}
    console.settle([letter], "charge", happened=False, **by)
    console.replay(console.preview([letter], user=user), **by)
    run_jobs()
    assert tasks.steps[0] == ("charge", 3, "card-of-order-3")
    assert state_of(jobs["in_doubt"]) == "succeeded"
