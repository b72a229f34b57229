"""Real Celery workers on a real Redis. Most tests share one, which has no result backend."""

import json
import signal
import subprocess
import sys
from base64 import b64decode
from collections import Counter
from datetime import datetime, timedelta
from types import SimpleNamespace

import celery
import pytest
from celery import chain, signals
from celery.exceptions import InvalidTaskError
from celery.worker.request import Request
from django.conf import settings as django_settings
from django.core import checks
from django.db import connection
from django.db.models import F
from kombu import Message
from kombu.transport.native_delayed_delivery import calculate_routing_key

from django_deadletter.bridges.celery import internals, signal_handlers
from django_deadletter.bridges.celery.received import Received
from django_deadletter.maintenance import outbox, services
from django_deadletter.models import Attempt, DeadLetter, Job
from django_deadletter.policy import sources
from django_deadletter.services import redacted
from django_deadletter.services.edit import editing
from tests.bridges import celery_project as project
from tests.bridges import lifetime
from tests.support.letters import hidden_in, person, preview, replay, states, url
from tests.support.network import Relay
from tests.support.redis import RedisServer
from tests.support.workers import Fleet, Worker, wait_until

pytestmark = pytest.mark.usefixtures("bridge")
postgres = pytest.mark.postgres

APPS = [*django_settings.INSTALLED_APPS, "django_deadletter.bridges.celery"]
SPOOL = "celery-deadletter-spool"
CARD = "a card of no known shape"
SETTINGS = {
    "OVERRIDES": {
        "pay": {"idempotency_key": "order:{order}", "secret_args": ["card"]},
        "whole": {"atomic": True},
        "keyed": {"idempotency_key": "{order}"},
        "ordered": {"ordering_key": "all"},
        "guarded": {"secret_args": ["card"]},
    },
    "POLICY": {"replay_rate": 1000},
    "REPLAY_CANARY": 100,
}


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server, pytest.MonkeyPatch.context() as patch:
        patch.setitem(project.app.conf, "broker_url", server.url)
        yield server
        project.app.pool.force_close_all(close_pool=False)
        project.app.close()
        project.app.amqp._producer_pool = None


@pytest.fixture
def bridge(transactional_db, redis, settings, monkeypatch):
    monkeypatch.setattr(sources, "registered", {})
    settings.INSTALLED_APPS, settings.DEADLETTER = APPS, SETTINGS


def start(fleet, redis, queues, *flags, results=False, lease=30, **more):
    more = {"deadletter": SETTINGS, **more}
    environment = fleet.environment(lease=lease, INSTALLED_APPS=APPS, **more)
    environment |= {"TEST_BROKER": redis.url, "C_FORCE_ROOT": "1"}
    environment |= {"TEST_RESULTS": redis.url} if results else {}
    line = f"-m celery -A {project.__name__} worker -c 2 -l info -Q {queues} -n {queues}"
    log_path = fleet.folder / f"celery-{len(fleet.started)}.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *line.split(), "--without-mingle", "--without-gossip", *flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    fleet.started.append(Worker(process, log_path))
    return fleet.started[-1]


def command(send, *args):
    """A broadcast is lost on a worker that is still booting, so it is sent until it is answered."""
    wait_until(lambda: send(*args, reply=True, limit=1, timeout=1))


@pytest.fixture(scope="module")
def shared(django_db_setup, redis, tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("celery"))
    start(fleet, redis, "celery,special")
    yield fleet
    fleet.close()


@pytest.fixture
def fleet(shared):
    for path in [*shared.folder.glob("*.marks"), *shared.folder.glob("*.released")]:
        path.unlink()
    before = len(shared.started[0].log)
    yield shared
    log = shared.started[0].log[before:]
    print(log[-5000:])
    assert shared.started[0].process.poll() is None
    assert "could not be recorded:" not in log


def letters(count=1):
    found = DeadLetter.objects.filter(state="open").order_by("pk")
    wait_until(lambda: found.count() >= count)
    return list(found) if count > 1 else found.get()


def replay_all(fleet=None):
    if fleet:
        fleet.release("fixed")
    replay(person(f"person {Attempt.objects.count()}", "supervisors"), force=True)
    wait_until(lambda: services.run_once() and "replaying" not in states(DeadLetter))


def stored_result(redis, result):
    return json.loads(redis.client.get(f"celery-task-meta-{result.id}") or '{"status": null}')


def test_a_failure_is_replayed_in_the_admin_and_succeeds_once(workers, redis, client):
    start(workers, redis, "story", results=True)
    result = project.late.apply_async(queue="story")
    letter = letters()
    assert (letter.source, letter.task, letter.queue) == ("celery", "late", "story")
    assert (letter.category, letter.error_type) == ("transient", "builtins.ConnectionRefusedError")
    wait_until(lambda: stored_result(redis, result)["status"] == "FAILURE")

    workers.release("fixed")
    client.force_login(person())
    assert "the provider is down" in client.get(url("deadletter_change", letter.pk)).text
    page = url("deadletter_replay", letter.pk)
    client.post(page, {**hidden_in(client.get(page)), "reason": "it is back", "confirm": "1"})
    assert states(Job) == ["queued"]
    environment = {"INSTALLED_APPS": APPS, "env": {"TEST_BROKER": redis.url}}
    workers.burst("--processes", 1, deadletter={"TASK_MODULES": [project.__name__]}, **environment)
    wait_until(lambda: stored_result(redis, result)["status"] == "SUCCESS")
    assert (states(DeadLetter), len(workers.marks("late"))) == (["resolved"], 2)


@postgres
def test_a_task_that_succeeds_or_is_ignored_leaves_no_row(fleet):
    project.misbehaving.delay("ignore")
    project.note.delay()
    wait_until(lambda: fleet.marks("note") and "ignored" in fleet.started[0].log)
    assert not Job.objects.exists()


@postgres
def test_a_replay_has_the_original_arguments_options_and_routing(fleet):
    when = datetime(2030, 1, 2)
    options = {"queue": "special", "priority": 3, "headers": {"trace": "t1"}, "time_limit": 50}
    project.inspecting.apply_async(
        [[1, 2], when], serializer="pickle", compression="gzip", expires=600, **options
    )
    shown = redacted.arguments_of(letters().job, 1000)
    assert shown == {"items": [1, 2], "when": "2030-01-02T00:00:00"}
    replay_all(fleet)
    first, again = fleet.marks("inspecting")
    assert first["seen"] == again["seen"] == [[1, 2], repr(when)]
    assert first["options"] == again["options"]
    assert first["options"][1:] == ["special", 3, {"trace": "t1"}, [50, None]]


@postgres
@pytest.mark.parametrize(
    "call",
    [project.retrying.s(1), project.retrying.s(1, throw=False), project.automatic.s(1)],
    ids=["retry", "not thrown", "autoretry"],
)
def test_retries_are_attempts_of_one_letter_and_keep_an_edit(fleet, call):
    call.delay()
    letter = letters()
    history = letter.job.history.values_list("outcome", "message")
    assert list(history) == [
        (end, "the provider is down") for end in ("retried", "retried", "dead")
    ]
    wanted = editing.Edit(letter.pk, letter.revision, {"value": 2})
    editing.edit(wanted, user=person("editor", "supervisors"), reason="a typo")
    replay_all()
    assert [mark["value"] for mark in fleet.marks("retrying")] == [1, 1, 1, 2, 2, 2]
    assert (states(DeadLetter), Job.objects.get().attempts) == (["open"], 6)


@postgres
def test_a_retry_that_succeeds_ends_its_job_with_no_letter(fleet):
    for _ in range(5):
        project.healing.delay()
    wait_until(lambda: states(Job) == ["succeeded"] * 5)
    assert (len(fleet.marks("healing")), DeadLetter.objects.count()) == (10, 0)


@postgres
def test_an_atomic_task_that_asks_for_a_retry_and_returns_is_retried(fleet):
    project.whole.delay()
    wait_until(lambda: states(Job) == ["succeeded"])
    assert len(fleet.marks("whole")) == 2


@postgres
def test_a_lost_retry_is_sent_with_its_own_arguments(fleet):
    project.batch.delay(["paid", "left"])
    wait_until(lambda: states(Job) == ["scheduled"])
    Job.objects.update(run_at=F("enqueued_at"))
    wait_until(lambda: services.run_once() and len(fleet.marks("batch")) > 1)
    assert [mark["items"] for mark in fleet.marks("batch")] == [["paid", "left"], ["left"]]
    wait_until(lambda: states(Job) == ["succeeded"])


@postgres
def test_an_id_that_a_producer_without_the_bridge_reuses_is_another_job(fleet, monkeypatch):
    monkeypatch.setattr(signals.before_task_publish, "receivers", [])
    for order in 1, 2:
        project.pay.apply_async([order, CARD], task_id="the same")
    letters(2)
    assert sorted(mark["order"] for mark in fleet.marks("charge")) == [1, 2]


@postgres
def test_a_worker_without_the_bridge_does_not_run_a_replay(fleet, redis):
    project.plain.delay()
    letters()
    Job.objects.update(task="renamed")
    job = outbox._outgoing(Job.objects.get())
    job.message["routing_key"] = "unbridged"
    sources.registered["celery"].send(job)
    with project.app.connection_for_read() as connected:
        message = connected.default_channel.basic_get("unbridged", no_ack=True)
    with pytest.raises(InvalidTaskError, match="this worker needs django_deadletter"):
        Request(message, app=project.app, task=project.plain)
    assert message.headers["task"] == "renamed"


@postgres
def test_time_limits_and_dying_children_make_dead_letters(fleet):
    project.misbehaving.apply_async(["sleep"], soft_time_limit=1)
    project.misbehaving.apply_async(["sleep"], time_limit=1)
    for how in "kill", "exit", "reject", "skip":
        project.misbehaving.delay(how)
    assert sorted((letter.category, letter.reason) for letter in letters(5)) == [
        ("timeout", "hard_time_limit"),
        ("timeout", "soft_time_limit"),
        ("unexpected", "rejected: no"),
        ("worker_lost", "process_died"),
        ("worker_lost", "process_died"),
    ]
    stopped = DeadLetter.objects.get(reason="soft_time_limit").last_error
    assert [line.message for line in stopped.log_lines] == ["About to sleep"]
    wait_until(lambda: Job.objects.filter(state="skipped", reason="declined").exists())
    user = person("editor", "supervisors")
    for letter in DeadLetter.objects.filter(category="timeout"):
        wanted = editing.Edit(letter.pk, letter.revision, overrides={"timeout": 60})
        editing.edit(wanted, user=user, reason="it needs longer")
    replay_all(fleet)
    assert states(DeadLetter) == ["resolved"] * 5
    assert [mark["limits"] for mark in fleet.marks("sleep")][2:] == [[65, 60]] * 2


@postgres
def test_a_task_that_ends_each_child_is_not_requeued_for_ever(fleet, redis):
    project.requeued.delay("exit")
    job = letters().job
    wait_until(lambda: not redis.client.exists("unacked", "celery"))
    assert (job.attempts, len(fleet.marks("exit"))) == (3, 3)


@postgres
def test_a_chain_goes_on_after_a_replay_and_its_errback_has_run(fleet):
    failing = project.plain.s("first").set(link_error=project.note.si(name="errback"))
    chain(failing, project.note.s()).delay()
    letters()
    fleet.wait_for_marks("errback")
    replay_all(fleet)
    assert [mark["value"] for mark in fleet.wait_for_marks("note")] == ["first"]


@postgres
def test_a_base_class_keeps_its_hooks_and_a_reused_id_is_another_job(fleet):
    for count, tenant in enumerate(["acme", "unknown"], 1):
        project.tenanted.apply_async(kwargs={"tenant": tenant}, task_id="the same")
        letters(count)
    replay_all(fleet)
    seen = Counter((mark["owner"], mark["id"]) for mark in fleet.marks("tenanted"))
    assert seen == {("acme's", "the same"): 2, ("unknown's", "the same"): 1}
    assert len(fleet.marks("before_start")) == 2


@postgres
def test_effects_keys_and_secrets_come_from_overrides(fleet):
    assert not [m for m in checks.run_checks() if "deadletter" in m.id and not m.is_silenced()]
    project.pay.delay(7, CARD)
    letter = letters()
    assert letter.last_error.message == "no receipt for [redacted]"
    assert CARD not in str(Job.objects.values().get())
    replay_all(fleet)
    project.pay.delay(7, CARD)
    wait_until(lambda: states(Job) == ["succeeded", "skipped"])
    assert [mark["card"] for mark in fleet.marks("charge")] == [CARD]


@postgres
def test_a_dead_letter_can_be_exported_rekeyed_erased_and_pruned(
    workers, redis, deadletter, client, settings
):
    def fix_and_replay():
        start(
            workers, redis, "keys", "-Psolo", deadletter=settings.DEADLETTER, SECRET_KEY="another"
        )
        replay_all(workers)

    worker = start(workers, redis, "keys", "-Psolo")
    for count, order in enumerate([lifetime.NAME, 2], 1):
        project.pay.apply_async([order, lifetime.SECRET], queue="keys")
        letters(count)
    worker.signal_tree(signal.SIGKILL)
    lifetime.export_rekey_erase_and_prune(deadletter, client, settings, fix_and_replay)


@postgres
def test_celerys_own_events_show_no_secret_argument(fleet, redis):
    fleet.release("fixed")
    command(project.app.control.enable_events)
    with redis.client.pubsub() as events:
        events.psubscribe("*celeryev/task*")
        assert events.get_message(timeout=60)["type"] == "psubscribe"
        project.pay.delay(8, CARD)
        body = b64decode(json.loads(events.get_message(timeout=60)["data"])["body"]).decode()
    assert "{'order': 8, 'card': '[redacted]'}" in body and CARD not in body
    wait_until(lambda: states(Job) == ["succeeded"])


@postgres
def test_revoking_makes_no_letter_but_reopens_a_replay(fleet):
    project.plain.apply_async(expires=-1)
    result = project.plain.delay()
    letters()
    command(project.app.control.revoke, result.id)
    replay_all(fleet)
    job = Job.objects.get()
    assert (job.reason, states(DeadLetter)) == ("cancelled: revoked in Celery", ["open"])
    assert len(fleet.marks("plain")) == 1


@postgres
def test_a_task_that_the_worker_lacks_is_kept_until_it_is_deployed(fleet):
    project.app.send_task("next.release", [1], {"more": 2})
    letter = letters()
    assert (letter.category, preview().verdicts[0].cause) == ("unknown_task", "task_gone")
    assert redacted.arguments_of(letter.job, 100) == {"args": [1], "more": 2}
    Job.objects.update(task="note")
    DeadLetter.objects.update(task="note")
    replay_all()
    assert (states(DeadLetter), Job.objects.get().attempts) == (["open"], 2)


@postgres
def test_a_flush_with_a_hundred_replays_queued_loses_none_and_runs_none_twice(
    fleet, redis, workers
):
    for number in range(100):
        project.plain.delay("flushed", number)
    letters(100)
    project.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=60)
    try:
        # Its last read may still be waiting in Redis.
        wait_until(lambda: project.note.delay() and redis.client.llen("celery"))
        redis.client.delete("celery")
        replay(person("boss", "supervisors"))
        wait_until(lambda: services.run_once() and redis.client.llen("celery") == 100)
        redis.client.flushall()
        assert services.run_once()["sent"] == 0

        times = ("sent_at", "state_changed_at")
        Job.objects.update(**{name: F(name) - timedelta(seconds=61) for name in times})
        assert [services.run_once()["sent"] for _ in range(2)] == [100, 0]

        # They are not lost this time, so the worker that boots sends each a second time.
        Job.objects.update(sent_at=None)
        workers.release("fixed")
        worker = start(workers, redis, "celery")
        wait_until(lambda: worker.log.count("ignored") + worker.log.count("succeeded") == 200)
    finally:
        project.app.control.add_consumer("celery")
    assert states(DeadLetter) == ["resolved"] * 100
    assert sorted(mark["rest"][0] for mark in workers.marks("flushed")) == list(range(100))


@postgres
def test_a_replay_whose_whole_worker_dies_reopens_as_outcome_unknown(workers, redis):
    worker = start(workers, redis, "doomed", lease=1)
    workers.release("waiting")
    project.waiting.apply_async(queue="doomed")
    letters()
    (workers.folder / "waiting.released").unlink()
    replay(person())
    outbox.send()
    workers.wait_for_marks("waiting", 2)
    worker.signal_tree(signal.SIGKILL)
    wait_until(lambda: services.run_once()["reaped"])
    assert (letters().category, preview().verdicts[0].kind) == ("outcome_unknown", "needs_choice")


@postgres
def test_with_our_database_down_tasks_run_and_replays_wait(fleet, cluster, redis):
    project.plain.delay("replayed")
    letters()
    replay(person())
    sent, source = [], sources.registered["celery"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "send", sent.append)
        outbox.send()
    connection.close()
    log, before = fleet.started[0], len(fleet.started[0].log)
    cluster.stop()
    try:
        source.send(sent[0])
        project.note.delay()
        project.plain.delay("meanwhile")
        fleet.wait_for_marks("note")
        wait_until(lambda: "ignored" in log.log[before:] and redis.client.llen(SPOOL))
    finally:
        cluster.start()
    assert redacted.arguments_of(letters().job, 100) == {"name": "meanwhile"}
    assert len(fleet.marks("replayed")) == 1
    Job.objects.update(sent_at=None)
    replay_all(fleet)
    assert states(DeadLetter) == ["resolved"] * 2


@postgres
def test_a_worker_boots_and_loses_a_child_while_our_database_is_down(workers, redis):
    with Relay(connection.settings_dict["PORT"]) as relay:
        relay.cut_off()
        worker = start(workers, redis, "outage", database={"PORT": relay.port})
        project.misbehaving.apply_async(["sleep"], queue="outage", time_limit=0.5)
        wait_until(lambda: "waits on the broker" in worker.log)
        project.app.send_task("next.release", queue="outage")
        project.note.apply_async(queue="outage")
        workers.wait_for_marks("note")
        assert "Replays could not be sent" in worker.log and not Job.objects.exists()
        relay.refusing = False
        assert [letter.category for letter in letters(2)] == ["timeout", "unknown_task"]
        assert worker.process.poll() is None


@postgres
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["warm", "killed"])
def test_what_an_outage_holds_up_outlives_its_worker(workers, redis, stop):
    def send(task, *args):
        task.apply_async(args, queue="spooled")

    with Relay(connection.settings_dict["PORT"]) as relay:
        worker = start(workers, redis, "spooled", "-c1", database={"PORT": relay.port})
        send(project.keyed, "paid")
        # The row is not enough: a worker that misses the commit's answer spools that report too.
        wait_until(lambda: "succeeded in" in worker.log)
        relay.cut_off()
        for order in "paid", "new", "new":
            send(project.keyed, order)
        send(project.guarded, CARD)
        send(project.retrying, 1)
        wait_until(lambda: worker.log.count("waits on the broker") == 7)
        worker.process.terminate() if stop == signal.SIGTERM else worker.signal_tree(stop)
        worker.wait()
    assert len(workers.marks("keyed")) == 1
    entries = [b64decode(json.loads(each)["body"]) for each in redis.client.lrange(SPOOL, 0, -1)]
    assert len(entries) == 7 and not any(CARD.encode() in entry for entry in entries)

    if stop == signal.SIGTERM:  # Maintenance needs no worker to write them.
        services.run_once()
        assert states(DeadLetter) == ["open"] * 2
    start(workers, redis, "spooled")
    ended = ["dead"] * 2 + ["skipped"] * 2 + ["succeeded"] * 2
    wait_until(lambda: sorted(states(Job)) == ended)
    assert [mark["order"] for mark in workers.marks("keyed")] == ["paid", "new"]
    assert [(x.last_error.message, x.job.attempts) for x in letters(2)] == [
        ("refused [redacted]", 1),
        ("the provider is down", 3),
    ]
    assert CARD not in lifetime.stored() and not redis.client.exists(SPOOL)


@postgres
def test_ordered_messages_keep_their_order_across_an_outage(workers, redis):
    with Relay(connection.settings_dict["PORT"]) as relay:
        relay.cut_off()
        worker = start(workers, redis, "ordered", "-c1", database={"PORT": relay.port})
        for number in range(8):
            project.ordered.apply_async([number], queue="ordered")
            if number == 3:
                wait_until(lambda: worker.log.count("waits on the broker") == 4)
                assert not workers.marks("ordered")
                relay.refusing = False
        marks = workers.wait_for_marks("ordered", 8)
        wait_until(lambda: states(Job) == ["succeeded"] * 8)
    assert [mark["number"] for mark in marks] == list(range(8))


@postgres
def test_a_task_whose_policy_is_wrong_dies_unrun_and_a_wrong_setting_stops_the_worker(
    workers, redis
):
    wrong = {"OVERRIDES": {"pay": {"idempotency_kye": "{order}", "secret_args": ["card"]}}}
    worker = start(workers, redis, "wrong", deadletter=wrong)
    stopped = start(workers, redis, "nothing", deadletter={"OVERIDES": {}})
    project.pay.apply_async([7, CARD], queue="wrong")
    letter = letters()
    assert (letter.reason, workers.marks("charge")) == ("cannot_read_policy", [])
    assert "idempotency_kye" in letter.last_error.message
    assert CARD not in lifetime.stored() + worker.log
    assert stopped.wait() == 1 and "cannot start" in stopped.log


A_CHORD_WITH_A_DUPLICATE = """
from celery import chord
from tests.bridges.celery_project import keyed, note
chord([keyed.s(1).set(queue="cold", task_id="duplicate")])(note.s().set(task_id="body"))
"""


@postgres
def test_a_duplicate_ends_its_chord_and_a_cold_shutdown_is_a_dead_letter(workers, redis):
    worker = start(workers, redis, "cold", results=True)
    project.keyed.apply_async([1], queue="cold")
    wait_until(lambda: states(Job) == ["succeeded"])
    env = {"TEST_BROKER": redis.url, "TEST_RESULTS": redis.url}
    assert workers.launch("shell", "-c", A_CHORD_WITH_A_DUPLICATE, env=env).wait() == 0
    wait_until(lambda: stored_result(redis, SimpleNamespace(id="body"))["status"] == "FAILURE")
    assert stored_result(redis, SimpleNamespace(id="duplicate"))["status"] == "REVOKED"

    sent = project.waiting.apply_async(queue="cold")
    workers.wait_for_marks("waiting")
    # Celery stops only the tasks whose start its main process has seen, and so acknowledged.
    wait_until(lambda: sent.id.encode() not in b"".join(redis.client.hvals("unacked")))
    worker.process.send_signal(signal.SIGQUIT)
    assert (letters().task, letters().reason) == ("waiting", "cold_shutdown")


@postgres
def test_a_task_that_exits_in_a_pool_with_no_children_is_a_dead_letter(workers, redis):
    start(workers, redis, "threads", "--pool=threads")
    project.misbehaving.apply_async(["exit"], queue="threads")
    assert letters().error_type == "builtins.SystemExit"
    replay_all(workers)
    assert states(DeadLetter) == ["resolved"]


def test_the_delay_in_a_routing_key_of_rabbitmq_is_no_part_of_the_queues_name():
    key = calculate_routing_key(90, "0.orders")
    message = Message(b"", delivery_info={"exchange": "delayed", "routing_key": key})
    received = Received(message, "an id", "plain")
    received.deliver(project.plain, (), {}).fail(ValueError())
    job = outbox._outgoing(Job.objects.get())
    assert (job.queue, job.message["routing_key"]) == ("0.orders", key)


def test_an_eager_task_behaves_as_it_did(monkeypatch, tmp_path):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    monkeypatch.setitem(project.app.conf, "task_always_eager", True)
    assert isinstance(project.pay.delay(1, CARD).result, Exception)
    assert (tmp_path / "charge.marks").exists()
    assert not Job.objects.exists()


def test_a_project_that_does_not_load_its_app_is_told_so(workers):
    command = workers.launch("check", INSTALLED_APPS=APPS)
    command.wait()
    assert "W004" in command.log


def messages_about_celery():
    found = checks.run_checks(databases=[])
    return [(m.id[-4:], m.msg) for m in found if m.id[-4:] in ("E005", "W008")]


def test_a_check_says_when_the_version_of_celery_is_untested(monkeypatch):
    monkeypatch.setattr(celery, "VERSION", (*internals.NEWEST, 9))
    assert messages_about_celery() == []
    monkeypatch.setattr(celery, "VERSION", (internals.NEWEST[0], internals.NEWEST[1] + 1, 0))
    ((id_, text),) = messages_about_celery()
    assert id_ == "W008" and "untested" in text


def test_a_private_name_that_celery_has_dropped_fails_the_check_and_stops_its_worker(monkeypatch):
    monkeypatch.delattr(Request, "_already_revoked")
    monkeypatch.setattr(Request, "on_failure", Request.on_success)
    ((id_, text),) = messages_about_celery()
    assert id_ == "E005" and "_already_revoked" in text and "return_ok" in text
    with pytest.raises(SystemExit, match=r"cannot start.*_already_revoked"):
        signal_handlers.bridge_tasks(SimpleNamespace(app=project.app))
