import sys
from contextlib import closing
from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.db import connection, connections
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from django_deadletter import enqueue_many
from django_deadletter.models import DeadLetter, Job, Worker
from django_deadletter.monitoring import doctor
from django_deadletter.store import counters, db, leases
from tests.support import inline
from tests.support.letters import dead
from tests.support.workers import wait_until
from tests.testapp import tasks

ECHO = tasks.echo.module_path
pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def healthy(db, monkeypatch):
    """A live worker, and SQLite as the docs ask. A test's transaction cannot switch to WAL."""
    leases.renew("worker", (), [], False)
    if connection.vendor == "sqlite":
        real = doctor.database.db.query
        monkeypatch.setitem(connection.settings_dict["OPTIONS"], "transaction_mode", "IMMEDIATE")
        monkeypatch.setattr(
            doctor.database.db,
            "query",
            lambda sql, *a, **k: [("wal",)] if "journal_mode" in sql else real(sql, *a, **k),
        )


@pytest.fixture
def code(settings, tmp_path, monkeypatch):
    """Deploy this source as the module `clinic`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def deploy(source):
        sys.modules.pop("clinic", None)
        (tmp_path / "clinic.py").write_text(f"from django_deadletter import *\n{source}")
        settings.DEADLETTER = {"TASK_MODULES": ["clinic"]}

    yield deploy
    sys.modules.pop("clinic", None)


def findings(sample=doctor.SAMPLE):
    return doctor.examine(doctor.Context(sample))


def only(code, level="warning", **options):
    [finding] = findings(**options)
    assert (finding.code, finding.level) == (code, level)
    return f"{finding.subject}: {finding.problem} {finding.fix}"


def test_a_healthy_project_gets_no_finding_and_nothing_is_written(deadletter, script):
    script[:] = [None]
    enqueue_many(tasks.keyed, [{"order_id": 1}] * 3)
    inline.drain()
    dead()
    tasks.with_secret.enqueue(1, "4242")
    with CaptureQueriesContext(connection) as queries:
        status, report = deadletter("doctor", "--json")
    assert (status, report["findings"], report["jobs_checked"]) == (0, [], 2)
    assert {query["sql"].split()[0] for query in queries} <= {"SELECT", "SAVEPOINT", "RELEASE"}
    assert {"shop.tasks.pay_order", tasks.Holder.in_a_class.module_path} < set(
        doctor.Context().tasks
    )


def test_only_an_error_makes_the_command_fail(deadletter, code):
    code("@task(timeout=3600, retry_window=3600)\ndef work(): ...")
    status, text = deadletter("doctor")
    assert status == 0 and "WARNING timeout_fills_window: clinic.work" in text and "Fix: " in text
    code("raise SystemExit('no postgres://shop:hunter2@db/shop')")
    status, text = deadletter("doctor")
    assert status == 1 and "ERROR module_broken: clinic" in text and "hunter2" not in text
    assert deadletter("doctor", "--json")[1]["errors"] == 1
    assert deadletter("doctor", "--sample", 0)[0] == 2


@pytest.mark.parametrize(
    ("options", "expected", "part"),
    [
        ("side_effects=['sends a fax']", "side_effects_unguarded", "It sends a fax"),
        ("retry_window=400", "window_too_short", "at most 4 of its 5 attempts"),
        ("max_attempts=10**9, backoff=4000", "window_too_short", "at most 1 of"),
        ("timeout=3600, retry_window=3600", "timeout_fills_window", "never retried"),
    ],
)
def test_a_policy_that_cannot_do_what_it_says_is_found(code, options, expected, part):
    code(f"@task({options})\ndef work(): ...")
    assert part in only(expected)


@pytest.mark.parametrize(
    "source",
    [
        "@task\ndef work(password): ...",
        "@task(timeout=3600, max_attempts={'timeout': 1})\ndef work(): ...",
        "@task(max_attempts=1, retry_window=0)\ndef work(): ...",
        "@task(timeout=7200, max_attempts=50, backoff=[7200])\ndef work(): ...",
        "@task(max_attempts=10**9)\ndef work(): ...",
        "@task(side_effects=['x'], idempotency_key='k')\ndef work(): ...",
        "@task(side_effects=['x'], atomic=True)\ndef work(): ...",
    ],
)
def test_a_sound_task_is_left_alone(code, source):
    code(source)
    assert findings() == []


def test_an_effect_that_the_code_hides_is_seen_in_the_history(code):
    code("fax = [effect]\n@task(side_effects=['x'])\ndef work(): fax[0]('x', str)")
    only("side_effects_unguarded")
    import_module("clinic").work.enqueue()
    inline.drain()
    only("effects_without_key")


ROUTED = """
@task(atomic=True)
def whole(): pass

@task
def in_steps(): step("reserve", lambda: 1)
"""


def test_atomic_tasks_and_steps_are_named_if_a_router_keeps_the_jobs_elsewhere(code, monkeypatch):
    def named():
        found = doctor.examine(doctor.Context())
        return [(each.code, each.subject) for each in found if each.subject.startswith("clinic")]

    code(ROUTED)
    assert named() == []
    monkeypatch.setattr(doctor.database, "DEFAULT_DB_ALIAS", "another")
    assert named() == [
        ("steps_across_databases", "clinic.in_steps"),
        ("atomic_across_databases", "clinic.whole"),
    ]


def test_a_project_with_django_prometheus_is_told_of_closed_metrics_until_it_chooses(
    settings, monkeypatch
):
    monkeypatch.setattr(apps, "is_installed", "django_prometheus".__eq__)
    assert "METRICS_TOKEN" in only("metrics_closed")
    for choice in {"METRICS_TOKEN": "s3cret"}, {"METRICS_PUBLIC": True}, {"METRICS_PUBLIC": False}:
        settings.DEADLETTER = choice
        assert findings() == []


def test_a_backoff_function_that_fails_is_an_error(code):
    code("@task(backoff=lambda attempt: [1, 2][attempt])\ndef work(): ...")
    assert "IndexError" in only("backoff_broken", "error")


def test_a_timeout_close_to_the_run_time_is_found_but_not_for_one_outlier():
    ids = enqueue_many(tasks.echo, [{}] * 20)
    inline.drain()
    slow = {"attempted_at": F("finished_at") - timedelta(seconds=280)}
    Job.objects.filter(pk=ids[0]).update(**slow)
    assert findings() == []
    Job.objects.filter(pk=ids[1]).update(**slow)
    assert "take 280 s" in only("timeout_tight")


def test_a_rare_task_is_measured_by_the_counters():
    counts = counters.Counts()
    counts.observe(("run_seconds", ECHO), [250])
    counters.add(counts)
    assert "250 s on average" in only("timeout_tight")


def test_a_key_that_keeps_skipping_jobs_is_found(script):
    script[:] = [None]
    enqueue_many(tasks.keyed, [{"order_id": 7}] * 11)
    inline.drain()
    assert "'order:7' has skipped 10" in only("key_keeps_skipping")


def test_a_queue_with_jobs_and_no_live_worker_is_found():
    tasks.echo.using(queue_name="mail").enqueue()
    Worker.objects.update(queues=["mail"])
    assert findings() == []
    Worker.objects.update(queues=["default"])
    assert only("queue_without_worker").startswith("mail:")
    Worker.objects.update(queues=[], heartbeat_at=F("heartbeat_at") - timedelta(hours=1))
    only("queue_without_worker")


def test_dead_letters_without_an_owner_are_found(script):
    dead()
    DeadLetter.objects.update(owner="")
    assert only("letters_without_owner").startswith(tasks.scripted.module_path)


@pytest.mark.parametrize(
    ("source", "expected", "part"),
    [
        ("", "task_missing", "no attribute 'work'"),
        ("@task(version=2)\ndef work(card, size): ...", "payload_misfit", "'size'"),
        ("@task(version=2)\ndef work(card: int): ...", "payload_misfit", "Expected `int`"),
        ("@task\ndef work(card): ...", "payload_too_new", "version 2"),
        (
            "@task(version=3, upgrade=lambda old, _: int(old['card']))\ndef work(card): ...",
            "payload_misfit",
            "ValueError",
        ),
    ],
)
def test_a_stored_job_that_the_new_code_cannot_run_is_an_error(code, source, expected, part):
    code("@task(version=2, secret_args=['card'])\ndef work(card): ...")
    job_id = import_module("clinic").work.enqueue("hunter2hunter2").id
    code(source)
    text = only(expected, "error")
    assert part in text and f"#{job_id}" in text and "hunter2" not in text


def test_a_lost_encryption_key_is_an_error(settings):
    tasks.with_secret.enqueue(1, "4242")
    settings.SECRET_KEY = "another"
    assert "SECRET_KEY_FALLBACKS" in only("cannot_decrypt", "error")


def test_an_upgrade_and_an_alias_fit_with_no_write_kept_and_no_precheck_run(code):
    Job.objects.filter(pk=tasks.echo.enqueue(value=1).id).update(task="clinic.old")
    code(
        "from django_deadletter.models import Worker\n"
        "def up(old, version): Worker.objects.all().delete(); return {'number': old['value']}\n"
        "@task(version=2, upgrade=up, aliases=['clinic.old'], precheck=lambda number: 1 / 0)\n"
        "def new(number: int): ..."
    )
    assert findings() == [] and Worker.objects.exists()


def test_a_dead_job_that_cannot_be_replayed_is_a_warning(script):
    dead()
    Job.objects.update(task="clinic.gone")
    assert "cannot be replayed" in only("task_missing")


def test_a_small_sample_still_meets_every_task():
    ids = enqueue_many(tasks.echo, [{}] * 30)
    Job.objects.filter(pk=ids[15]).update(task="clinic.gone")
    context = doctor.Context(sample=3)
    assert [finding.subject for finding in doctor.examine(context)] == ["clinic.gone"]
    assert context.stored == 30 and context.checked <= 6


def test_without_its_tables_it_still_reads_the_code(code):
    code("@task(timeout=3600, retry_window=3600)\ndef work(): ...")
    db.query(f"ALTER TABLE {db.JOB} RENAME TO elsewhere")
    assert [f.code for f in findings()] == ["database_unreadable", "timeout_fills_window"]


@pytest.mark.sqlite
def test_sqlite_without_its_options_is_found(monkeypatch):
    monkeypatch.undo()
    other = connections.create_connection("default")
    other.settings_dict = {**other.settings_dict, "NAME": ":memory:", "OPTIONS": {}}
    monkeypatch.setattr(db, "connection", lambda: other)
    found = [finding.code for finding in doctor.database.sqlite_options(doctor.Context())]
    other.connection.close()
    assert found == ["sqlite_without_wal", "sqlite_without_immediate"]


@pytest.mark.postgres
def test_a_long_transaction_and_the_bloat_behind_it_are_found(monkeypatch):
    monkeypatch.setattr(doctor.database, "_LONG_TRANSACTION", 0)
    monkeypatch.setattr(doctor.database, "_MANY_DEAD_ROWS", 2000)
    table = "django_deadletter_tally"
    reader, writer = (connections.create_connection("default") for _ in range(2))

    def bloat():
        db.query("SELECT pg_stat_clear_snapshot()")
        return list(doctor.database.bloat(doctor.Context()))

    with closing(reader):
        reader.cursor().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 'hunter2'")
        pid = reader.connection.info.backend_pid
        # Statistics are sent when a connection ends.
        with closing(writer):
            rows = f"INSERT INTO {table} (counts) SELECT '' FROM generate_series(1, 2000)"
            writer.cursor().execute(f"{rows}; DELETE FROM {table} WHERE counts = ''")
        wait_until(lambda: table in [finding.subject for finding in bloat()])
        found = findings()
    subjects = {(finding.code, finding.subject) for finding in found}
    assert {("long_transaction", f"process {pid}"), ("table_bloated", table)} <= subjects
    assert "hunter2" not in str(found)
