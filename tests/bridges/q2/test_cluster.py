"""Real `qcluster` processes."""

import os
import signal
from datetime import date

import pytest
from django.apps import apps
from django.db import connection

from django_deadletter.maintenance import services
from django_deadletter.models import DeadLetter, Job
from tests.admin.test_decisions import confirm
from tests.bridges.q2 import tasks
from tests.bridges.test_core import age, end_leases
from tests.support.letters import person, replay, states, url
from tests.support.network import Relay
from tests.support.workers import wait_until


def theirs(name):
    return apps.get_model("django_q", name).objects


def wait_for_letters(count, state="open"):
    wait_until(lambda: states(DeadLetter) == [state] * count)
    return {
        letter.task.rpartition(".")[2]: (letter.category, letter.error_type, letter.job.attempts)
        for letter in DeadLetter.objects.all()
    }


def replay_in_the_admin(client, letter):
    client.force_login(person())
    confirm(client, client.get(url("deadletter_replay", letter.pk)))
    resolved = DeadLetter.objects.filter(pk=letter.pk, state="resolved")
    wait_until(lambda: services.run_once() and resolved.exists())


def test_on_the_orm_broker_a_failure_is_replayed_in_the_admin_and_succeeds_once(q2, client):
    q2.configure(retry=0.5, max_attempts=2)
    hook = "tests.bridges.q2.tasks.hook"
    options = {"hook": hook, "group": "shop", "task_name": "order-7", "cluster": "long"}
    task_id = q2.enqueue(tasks.pay, 7, when=date(2030, 1, 2), **options)
    cluster = q2.start(env={"Q_CLUSTER_NAME": "long"}, ALT_CLUSTERS={"long": {"workers": 1}})
    assert wait_for_letters(1) == {"pay": ("transient", "builtins.ConnectionResetError", 2)}
    letter = DeadLetter.objects.get()
    assert (letter.source, letter.queue) == ("django-q2", "long")
    assert "in pay\n" in letter.last_error.traceback

    q2.workers.release("fix")
    replay_in_the_admin(client, letter)
    cluster.stop()
    assert [(m["order"], m["when"]) for m in q2.workers.marks("paid")] == [
        (7, "datetime.date(2030, 1, 2)")
    ]
    hooks = [(m["success"], m["group"], m["name_given"]) for m in q2.workers.marks("hook")]
    assert hooks == [(False, "shop", "order-7")] * 2 + [(True, "shop", "order-7")]
    row = theirs("Success").get()
    assert (row.id, row.func, row.result) == (task_id, "tests.bridges.q2.tasks.pay", 7)
    assert not theirs("OrmQ").exists()


@pytest.mark.postgres
def test_what_the_orm_broker_would_redeliver_for_ever_is_bounded(q2, settings):
    settings.DEADLETTER = {"Q2_MAX_DELIVERIES": 2}
    q2.configure(retry=1)
    for function in tasks.is_killed, tasks.exits, tasks.returns_a_lock:
        q2.enqueue(function)
    q2.enqueue(tasks.pay, 1, cached=True)
    q2.enqueue(tasks.note, tasks.Parcel())
    cluster = q2.start()
    assert wait_for_letters(5) == {
        "is_killed": ("worker_lost", "django_deadletter.errors.WorkerLost", 2),
        "exits": ("unexpected", "builtins.SystemExit", 2),
        "returns_a_lock": ("unexpected", "django_deadletter.errors.JobError", 1),
        "pay": ("transient", "builtins.ConnectionResetError", 2),
        "send_again": ("unknown_task", "django_deadletter.errors.UnknownTask", 1),
    }
    wait_until(lambda: not theirs("OrmQ").exists())
    assert (len(q2.workers.marks("killed")), len(q2.workers.marks("lock"))) == (2, 1)
    assert DeadLetter.objects.get(category="worker_lost").reason == "killed by SIGKILL"
    assert "reincarnated pusher" not in cluster.log


@pytest.mark.postgres
def test_on_redis_each_way_to_fail_is_a_dead_letter_at_once(q2_on_redis, client):
    q2 = q2_on_redis
    for function in tasks.ignores_its_timeout, tasks.is_slow:
        q2.enqueue(function, timeout=1)
    for function in tasks.is_killed, tasks.exits:
        q2.enqueue(function)
    q2.enqueue("tests.bridges.q2.tasks.pay", 7)
    q2.start()
    assert wait_for_letters(5) == {
        "ignores_its_timeout": ("timeout", "django_deadletter.errors.Timeout", 1),
        "is_slow": ("timeout", "django_q.exceptions.TimeoutException", 1),
        "is_killed": ("worker_lost", "django_deadletter.errors.WorkerLost", 1),
        "exits": ("unexpected", "builtins.SystemExit", 1),
        "pay": ("transient", "builtins.ConnectionResetError", 1),
    }
    logs = {
        letter.task.rpartition(".")[2]: [line.message for line in letter.last_error.log_lines]
        for letter in DeadLetter.objects.all()
    }
    assert logs == {
        "ignores_its_timeout": ["Waiting"] * 2,
        "is_slow": ["Waiting"],
        "is_killed": ["About to be killed"],
        "exits": [],
        "pay": [],
    }

    # A replay has its original time-out, and one that is killed may have done anything.
    again = DeadLetter.objects.filter(task__regex="is_slow|is_killed")
    replay(person("another"), *again)
    services.run_once()
    letters = wait_for_letters(5)
    assert (letters["is_slow"][::2], letters["is_killed"][::2]) == (
        ("timeout", 2),
        ("outcome_unknown", 2),
    )

    q2.workers.release("fix")
    replay_in_the_admin(client, DeadLetter.objects.get(category="transient"))
    assert len(q2.workers.marks("paid")) == 1


@pytest.mark.postgres
def test_flushing_redis_loses_none_of_100_replays_and_runs_none_twice(
    q2_on_redis, redis_server, settings
):
    q2, redis, key = q2_on_redis, redis_server.client, "django_q:default:q"
    settings.DEADLETTER = {"REPLAY_CANARY": 100, "POLICY": {"replay_rate": 10_000}}
    for order in range(100):
        q2.enqueue(tasks.pay, order)
    # Otherwise django-q2 connects anew for each task, which is most of the test's time.
    cluster = q2.start(database={"CONN_MAX_AGE": 60})
    wait_for_letters(100)
    cluster.stop()
    q2.workers.release("fix")
    replay(person(group="supervisors"))
    wait_until(lambda: services.run_once() and redis.llen(key) == 100)

    redis.flushall()
    assert services.run_once()["sent"] == 0
    age(61, "sent_at", "state_changed_at")
    assert [services.run_once()["sent"] for _ in range(2)] == [100, 0]

    # Once more, and now only a booting cluster is there to send them. Then every one comes twice.
    copies = redis.lrange(key, 0, -1)
    redis.flushall()
    age(200, "sent_at", "state_changed_at")
    cluster = q2.start(database={"CONN_MAX_AGE": 60})
    wait_for_letters(100, "resolved")
    redis.rpush(key, *copies)
    wait_until(lambda: not redis.llen(key))
    cluster.stop()
    assert sorted(m["order"] for m in q2.workers.marks("paid")) == list(range(100))


@pytest.mark.postgres
def test_an_outage_of_our_database_stops_no_process_of_a_cluster(q2_on_redis):
    q2 = q2_on_redis
    with Relay(connection.settings_dict["PORT"]) as relay:
        q2.enqueue(tasks.waits)
        cluster = q2.start(database={"PORT": relay.port, "CONN_MAX_AGE": 60}, workers=1)
        [running] = q2.workers.wait_for_marks("waits")
        relay.cut_off()
        # Its successor boots in the outage, with a loss that it cannot record.
        os.kill(running["pid"], signal.SIGKILL)
        q2.enqueue(tasks.pay, 1)
        q2.enqueue(tasks.note, tasks.Parcel())
        q2.enqueue(tasks.note, "meanwhile")
        q2.workers.wait_for_marks("meanwhile")
        assert states(Job) == ["running"]

        relay.refusing = False
        wait_until(lambda: sorted(states(Job)) == ["dead", "dead", "running", "succeeded"])
        end_leases()
        services.run_once()
        assert {name: found[0] for name, found in wait_for_letters(3).items()} == {
            "waits": "worker_lost",
            "pay": "transient",
            "send_again": "unknown_task",
        }
        q2.workers.release("fix")
        replay(person(), DeadLetter.objects.get(category="transient"))
        wait_until(lambda: services.run_once() and "resolved" in states(DeadLetter))
        cluster.stop()
    assert (cluster.log.count("reincarnated"), len(q2.workers.marks("paid"))) == (1, 1)


@pytest.mark.postgres
def test_what_an_outage_holds_up_outlives_a_cluster_on_redis(q2_on_redis, redis_server, settings):
    q2, spool = q2_on_redis, "django_q:default:deadletter-spool"
    settings.DEADLETTER = {"OVERRIDES": {"tests.bridges.q2.tasks.pay": {"secret_args": ["pin"]}}}
    with Relay(connection.settings_dict["PORT"]) as relay:
        q2.enqueue(tasks.greet, "alex")
        q2.enqueue(tasks.is_slow, timeout=2)
        cluster = q2.start(database={"PORT": relay.port}, recycle=1)
        wait_until(lambda: sorted(states(Job)) == ["running", "succeeded"])
        relay.cut_off()
        for name in "alex", "sam":
            q2.enqueue(tasks.greet, name)
        q2.enqueue(tasks.pay, 1, pin="sesame-1234")
        q2.enqueue(tasks.is_killed)
        wait_until(lambda: redis_server.client.llen(spool) == 5)
        cluster.signal_tree(signal.SIGKILL)
        cluster.wait()
    assert len(q2.workers.marks("greeted")) == 1
    assert b"sesame" not in b"".join(redis_server.client.lrange(spool, 0, -1))

    q2.start()
    assert wait_for_letters(3) == {
        "is_slow": ("timeout", "django_q.exceptions.TimeoutException", 1),
        "pay": ("transient", "builtins.ConnectionResetError", 1),
        "is_killed": ("worker_lost", "django_deadletter.errors.WorkerLost", 1),
    }
    wait_until(lambda: sorted(states(Job))[3:] == ["skipped", "succeeded", "succeeded"])
    assert (len(q2.workers.marks("greeted")), redis_server.client.llen(spool)) == (2, 0)


@pytest.mark.postgres
def test_on_the_orm_broker_a_failure_waits_in_its_worker_for_the_database(q2):
    with Relay(connection.settings_dict["PORT"]) as relay:
        q2.enqueue(tasks.is_slow, timeout=1, ack_failure=True)
        cluster = q2.start(database={"PORT": relay.port}, workers=1)
        wait_until(lambda: states(Job) == ["running"])
        relay.cut_off()
        wait_until(lambda: "waits in its worker" in cluster.log)
        relay.refusing = False
        assert wait_for_letters(1)["is_slow"][::2] == ("timeout", 1)
        wait_until(lambda: not theirs("OrmQ").exists())


FAULTY_SENTINEL = """
from unittest.mock import Mock
from django.core.management import call_command
from django_deadletter.bridges.q2 import cluster

cluster._loss_of = Mock(side_effect=ZeroDivisionError("a fault of ours"))
call_command("qcluster")
"""


@pytest.mark.postgres
def test_a_fault_in_the_sentinels_hooks_leaves_the_cluster_running(q2_on_redis):
    q2 = q2_on_redis
    q2.enqueue(tasks.is_killed)
    cluster = q2.start(("shell", "-c", FAULTY_SENTINEL), workers=1)
    q2.workers.wait_for_marks("killed")
    q2.enqueue(tasks.note, "afterwards")
    q2.workers.wait_for_marks("afterwards")
    cluster.stop()
    assert "could not be examined" in cluster.log
    end_leases()
    services.run_once()
    assert DeadLetter.objects.get().category == "worker_lost"
