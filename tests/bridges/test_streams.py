"""`consume`, in this process and then in real consumers."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError, call_command
from django.db import OperationalError, connection, transaction
from django.utils import translation
from shop.models import Customer

from django_deadletter import current_job, effect, errors
from django_deadletter.bridges.streams import aconsume, consume, positions
from django_deadletter.execution.dry_run import dry_run
from django_deadletter.maintenance import reaper
from django_deadletter.models import DeadLetter, Job, Key
from django_deadletter.monitoring.alerts.detectors.holds import stopped_ordering_keys
from django_deadletter.services import pausing, redacted
from django_deadletter.services.edit import editing
from django_deadletter.services.edit.drafts import BadEdit
from django_deadletter.store import db
from django_deadletter.store.brokered import deliveries
from django_deadletter.testing import run_jobs
from tests.bridges import lifetime, stream_tasks
from tests.bridges.stream_tasks import calls, handle
from tests.support import docs
from tests.support.letters import outage, person, replay, states, url
from tests.support.network import Relay
from tests.support.workers import wait_until
from tests.testapp.models import Entry


@pytest.fixture(autouse=True)
def consumer(script):
    """A consumer that has run for a while, so that it takes no new message for a redelivery."""
    positions.tracker_for.cache_clear()
    positions.tracker_for(handle.module_path, "feed/0").may_be_redelivery("0")
    yield
    calls.clear()


@pytest.fixture
def override(settings):
    def set_override(limit=2**20, **options):
        settings.DEADLETTER = {
            "MAX_PAYLOAD_BYTES": limit,
            "OVERRIDES": {handle.module_path: options},
        }

    return set_override


def send(offset, body=None, task=handle, **arguments):
    consume(task, json.dumps(arguments) if body is None else body, source="feed", offset=offset)


def replay_all():
    replay(person(f"p{Job.objects.count()}-{DeadLetter.objects.latest('pk').revision}"), force=True)
    run_jobs()


def test_a_message_that_succeeds_costs_two_reads_and_no_row(django_assert_num_queries):
    with django_assert_num_queries(2):
        send(1, n=7)
    send(2, {b"key": b"b"})
    assert (calls, states(Job)) == ([("a", 7), ("b", 0)], [])


def test_a_failure_is_parked_once_and_by_its_category(script):
    script[:] = [errors.Transient(), ValueError("a bug"), errors.Skip("declined")]
    for offset in 1, b"2", "3-0", "1", 2, b"3-0":
        send(offset)
    assert (states(Job), len(calls)) == (["scheduled", "dead", "skipped"], 3)
    job = Job.objects.earliest("pk")
    assert (job.source, job.queue, job.priority, job.attempts) == ("stream", "mail", 3, 1)
    replay_all()
    assert states(Job) == ["succeeded", "succeeded", "skipped"]


def test_other_sources_partitions_and_tasks_have_other_messages():
    for source, partition in ("a/0", "1"), ("a", "0/1"), ("a", "0"):
        for task in handle, stream_tasks.handle_later:
            consume(task, None, source=source, partition=partition, offset="\0" * 5000)
    assert states(Job) == ["dead"] * 6


@pytest.mark.parametrize("keyed", [False, True])
def test_two_consumers_with_one_message_park_one_job(transactional_db, script, override, keyed):
    override(ordering_key="{key}" if keyed else None)
    both = threading.Barrier(2, timeout=30)

    def fail():
        keyed or both.wait()
        raise ValueError("a bug")

    def race(_):
        both.wait()
        send(1)
        connection.close()

    script[:] = [fail, fail]
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(positions.RedeliveryTracker, "may_be_redelivery", lambda *_: False)
        list(pool.map(race, range(2)))
    assert (states(Job), Job.objects.get().attempts, len(calls)) == (["dead"], 1, 2 - keyed)


@pytest.mark.parametrize(
    "body",
    [b"", b"[1]", b"[" * 20_000, bytes(range(256)), "😀\udc80".encode(errors="surrogatepass")],
    ids=len,
)
def test_any_bytes_are_parked_and_reach_the_fixed_decoder_intact(override, body):
    send(1, body)
    letter = DeadLetter.objects.get()
    assert (letter.category, letter.reason, calls) == ("invalid_input", "cannot_decode", [])
    assert redacted.arguments_of(letter.job, 100)["(message)"] == "[redacted]"
    replay_all()
    assert (states(DeadLetter), dry_run(Job.objects.get()).reason) == (["open"], "cannot_decode")
    override(decode=lambda data: {"key": data.hex()})
    assert dry_run(Job.objects.get()) is None
    replay_all()
    assert (states(DeadLetter), calls) == (["resolved"], [(body.hex(), 0)])


def test_no_part_of_an_undecodable_message_is_shown(override, script, admin_client, caplog):
    def decode(data):
        return {"n": int(data.split(b";")[1].split(b"=")[1].decode())}

    override(decode=decode, secret_args=["card"])
    send(1, b"\xff;card=sesame1")
    replay_all()
    letter = DeadLetter.objects.get()
    page = admin_client.get(url("deadletter_change", letter.pk)).text
    assert "invalid literal" in page and f"feed/0/1 for {handle.module_path}" in page
    assert "Fix the task&#x27;s decoder" in page
    with pytest.raises(BadEdit, match="not been decoded"):
        editing.draft(letter)

    override(decode=lambda data: {"card": "sesame1"}, secret_args=["card"])
    script.append(ValueError("refused sesame1"))
    replay_all()
    stored = [Job.objects.values().get(), *letter.job.history.values()]
    assert len(stored) == 4 and "sesame" not in f"{stored}{page}{caplog.text}"


def test_parked_messages_can_be_exported_rekeyed_erased_and_pruned(
    override, script, deadletter, client, settings
):
    override(secret_args=["card"], ordering_key="{key}")
    script[:] = [ValueError(f"{lifetime.NAME} has {lifetime.SECRET}")]
    send(1, key=lifetime.NAME, card=lifetime.SECRET)
    send(2, f"card={lifetime.SECRET}")
    override(secret_args=["card"], decode=lambda data: {"card": data.decode()[5:]})
    lifetime.export_rekey_erase_and_prune(deadletter, client, settings, replay_all)


def test_a_message_that_is_decoded_at_last_passes_the_gate_with_its_keys(override):
    policy = {"idempotency_key": "{key}", "tags": "n:{n}"}
    override(**policy)
    send(1, "a")
    send(2, "b")
    send(3, key="a")
    override(**policy, decode=lambda data: {"key": data.decode()})
    replay_all()
    assert (states(Job), calls) == (["skipped", "succeeded", "succeeded"], [("a", 0), ("b", 0)])
    assert states(DeadLetter) == ["resolved"] * 2
    assert [job.tags.get().name for job in Job.objects.all()] == ["n:0"] * 3


def test_a_decoders_outage_is_retried_unless_that_would_break_the_order(override):
    answers = [ConnectionError(), ConnectionError(), {"n": 2}]

    def decode(data):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    override(decode=decode, ordering_key="{key}")
    with pytest.raises(ConnectionError):
        send(1)
    override(decode=decode)
    send(1)
    assert states(Job) == ["scheduled"]
    run_jobs()
    assert calls == [("a", 2)]


@pytest.mark.parametrize("first", [{}, {"n": "one"}, {"card": "x" * 300}], ids=str)
def test_later_messages_wait_behind_one_that_fails_misfits_or_is_too_large(override, script, first):
    override(limit=200, ordering_key="{key}")
    script[:] = [] if first else [outage()]
    for offset, arguments in enumerate([first, {"n": 2}, {"key": "b"}, {"n": 3}], 1):
        send(offset, **arguments)
    assert states(Job) == ["dead", "blocked", "succeeded", "blocked"]
    letter = DeadLetter.objects.get()
    assert stopped_ordering_keys() == 1
    if "n" in first:
        wanted = editing.Edit(letter.pk, letter.revision, {"n": 0})
        editing.edit(wanted, user=person("editor", "supervisors"), reason="a typo")
    override(ordering_key="{key}")
    replay_all()
    assert calls[-4:] == [("b", 0), ("a", 0), ("a", 2), ("a", 3)]


def test_what_cannot_be_stored_or_keyed_does_not_block_its_partition(override):
    override(limit=100, idempotency_key="{card[id]}")
    send(1, card="x" * 1000)
    send(2, card={})
    send(3, {b"card": {"id": UUID(int=1)}})
    letters = DeadLetter.objects.order_by("pk")
    assert [x.reason for x in letters] == ["message_not_kept", "cannot_decode", "cannot_decode"]
    assert (redacted.arguments_of(letters[0].job, 100), calls) == ({"(size)": 1012}, [])
    override()
    replay_all()
    assert states(DeadLetter) == ["open", "resolved", "resolved"]


def test_an_effect_is_repeated_by_no_redelivery_and_no_retry(script):
    charges = []

    def charge_and_fail():
        effect("charge", charges.append)
        raise errors.Transient()

    script[:] = [charge_and_fail, lambda: effect("charge", charges.append)]
    send(1)
    send(1)
    run_jobs()
    assert (len(charges), len(calls), states(Job)) == (1, 2, ["succeeded"])


def test_an_atomic_handler_writes_once_or_not_at_all(script, override):
    override(atomic=True)
    script[:] = [lambda: Entry.objects.create(label="undone").missing]
    script.append(lambda: Entry.objects.create(label="kept"))
    for offset in 1, 2, 2:
        send(offset)
    assert (states(Job), Entry.objects.get().label) == (["dead", "succeeded"], "kept")


class Tenant:
    def capture(self, task):
        return {"tenant": "acme"}

    @contextmanager
    def wrap(self, job):
        calls.append(job.metadata["tenant"])
        yield


def test_middleware_wraps_the_consumers_attempt_and_the_workers(script, settings):
    settings.DEADLETTER = {"MIDDLEWARE": [f"{__name__}.Tenant"]}
    script[:] = [errors.Transient(), lambda: translation.activate("de")]
    send(1)
    send(2)
    assert translation.get_language() != "de"
    run_jobs()
    assert calls == ["acme", ("a", 0)] * 3


class Watcher:
    @contextmanager
    def wrap(self, job):
        try:
            yield
        except Exception as error:
            calls.append(job.is_final(error))
            raise


@pytest.mark.parametrize(("repeat_within", "state"), [(None, "dead"), (60, "scheduled")])
def test_middleware_is_told_whether_a_doubt_ends_the_job(script, settings, repeat_within, state):
    def charge(key):
        raise TimeoutError

    settings.DEADLETTER = {"MIDDLEWARE": [f"{__name__}.Watcher"]}
    script.append(lambda: effect("charge", charge, repeat_within=repeat_within))
    send(1)
    assert (states(Job), calls[-1]) == ([state], state == "dead")


def test_an_async_consumer_runs_its_handler_on_its_own_loop(script):
    async def main():
        await aconsume(stream_tasks.handle_later, {"n": 1}, source="feed", offset=1)
        return asyncio.get_running_loop()

    script.append(errors.Transient())
    assert [async_to_sync(main)()] == calls
    assert states(Job) == ["scheduled"]


def test_arguments_arrive_as_their_hints_say_in_the_consumer_and_in_the_worker(script):
    script.append(errors.Transient())
    send(1, task=stream_tasks.bill, amount="19.99", days=["2030-01-02"])
    run_jobs()
    mapping = {"amount": Decimal("19.99"), "days": [date(2030, 1, 2)]}
    send(2, mapping, task=stream_tasks.bill)
    assert calls == [(Decimal("19.99"), [date(2030, 1, 2)])] * 3


def test_a_handler_can_take_a_context():
    for offset in 1, 2:
        send(offset, task=stream_tasks.handle_in_context)
    assert calls == [(1, str(job.pk)) for job in Job.objects.order_by("pk")]


def test_a_pause_parks_messages_unrun():
    pausing.pause(Key.Kind.QUEUE_PAUSE, "mail", user=person("boss", "supervisors"), reason="wait")
    send(1)
    assert (states(Job), calls) == (["blocked"], [])


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_a_stop_goes_through_and_costs_no_attempt(script, stop):
    script[:] = [stop(), stop()]
    for jobs in [], [("queued", 0)]:
        with pytest.raises(stop):
            send(1)
        assert list(Job.objects.values_list("state", "attempts")) == jobs


def test_a_call_that_could_not_park_is_refused_before_its_handler():
    with transaction.atomic(), pytest.raises(transaction.TransactionManagementError):
        send(1)
    for wrong in {"offset": None}, {"source": ""}, {"source": "redis://u:sesame@h/0"}:
        with pytest.raises((TypeError, ValueError), match=f"`{next(iter(wrong))}`"):
            consume(handle, "{}", **{"source": "feed", "offset": 1, **wrong})
    with pytest.raises(TypeError, match="@task"):
        send(1, task=handle.func)
    with pytest.raises(TypeError, match="A message is"):
        send(1, [])
    assert calls == []


def test_a_consumer_without_autocommit_is_refused(transactional_db, monkeypatch):
    connection.close()
    with monkeypatch.context() as patch, pytest.raises(transaction.TransactionManagementError):
        patch.setitem(connection.settings_dict, "AUTOCOMMIT", False)
        send(1)
    connection.close()


def test_a_transaction_that_a_handler_leaves_open_cannot_swallow_its_job(transactional_db, script):
    script.append(lambda: (transaction.set_autocommit(False), Entry.objects.create(label="lost")))
    send(1)
    connection.close()
    assert (states(Job), Entry.objects.count()) == (["dead"], 0)


@pytest.mark.postgres
def test_a_database_that_is_down_raises_so_that_nothing_is_committed(transactional_db, script):
    def fail_and_go_down():
        relay.cut_off()
        raise ValueError("a bug")

    script[:] = [fail_and_go_down, ValueError("a bug")]
    with Relay(connection.settings_dict["PORT"]) as relay, pytest.MonkeyPatch.context() as patch:
        patch.setitem(connection.settings_dict, "PORT", relay.port)
        connection.close()
        for _ in range(2):
            with pytest.raises(OperationalError):
                send(1)
        assert len(calls) == 1
        relay.refusing = False
        send(1)
        connection.close()
    assert (states(Job), Job.objects.get().attempts, len(calls)) == (["dead"], 1, 2)


@pytest.mark.postgres
def test_a_connection_that_has_died_is_replaced(transactional_db, script):
    def end_connection():
        db.query("SELECT pg_terminate_backend(pg_backend_pid())")

    with suppress(OperationalError):
        end_connection()
    script.append(end_connection)
    send(1)
    assert (states(Job), len(calls)) == (["scheduled"], 1)


def test_the_job_of_a_handler_that_hangs_goes_on_without_it(transactional_db, script, settings):
    settings.DEADLETTER = {"LEASE": 0.1, "POLICY": {"timeout": 0.1, "ordering_key": "{key}"}}
    script.append(lambda: wait_until(reaper.reap))
    send(1)
    assert (states(Job), Job.objects.get().history.get().category) == (["scheduled"], "worker_lost")


@pytest.mark.parametrize(
    "offsets", [range(5, 13), [f"{99 + n // 4}-{8 + n % 4}" for n in range(8)]]
)
def test_a_killer_far_behind_the_last_commit_gets_a_row_in_a_few_restarts(script, offsets):
    def dies():
        if calls[-1] == ("last", 0) and not current_job().id:
            raise SystemExit

    script[:] = [dies] * 1000
    restarts = 0
    while not deliveries.find("stream", f"feed/0/{offsets[-1]} for {handle.module_path}"):
        restarts += 1
        assert restarts <= 4
        positions.tracker_for.cache_clear()
        with suppress(SystemExit):
            for offset in offsets:
                send(offset, key="last" if offset == offsets[-1] else "a")
    assert restarts == 4


def test_the_change_feed_of_the_docs_parks_a_reference_and_ends_its_loop():
    page = docs.run("docs/how-to/streams.md")
    customer = Customer.objects.create(email="new@example.com", welcomed=True)
    row = {"id": customer.pk, "email": customer.email}
    send(1, task=page.welcome_again, before={**row, "email": "old@example.com"}, after=row)
    send(1000, task=page.welcome_again, before=row, after=row)
    assert redacted.arguments_of(Job.objects.get(), 100) == {"customer_id": customer.pk}
    assert not Customer.objects.get().welcomed


def test_the_shops_consumer_has_no_address_of_its_own(monkeypatch):
    monkeypatch.delenv("SHOP_REDIS_URL", raising=False)
    with pytest.raises(CommandError, match="SHOP_REDIS_URL"):
        call_command("read_customers")


KILLED_BEFORE_ITS_ACK = """
import os, redis
from django.core.management import call_command
redis.Redis.xack = lambda *args: os.kill(os.getpid(), 9)
call_command("read_customers")
"""
KILLED_BY_ITS_HANDLER = """
from django_deadletter.bridges.streams import consume
from tests.bridges.stream_tasks import kills
consume(kills, {}, source="poison", offset=1)
"""


def test_consumers_that_are_killed_lose_nothing_and_park_nothing_twice(
    workers, redis_server, monkeypatch
):
    monkeypatch.setenv("SHOP_REDIS_URL", redis_server.url)
    client, other = redis_server.client, Customer.objects.create(email="other@example.com")
    late = other.pk + 1
    for pk, name in (late, "first"), (late, "second"), (other.pk, "third"):
        data = json.dumps({"customer_id": pk, "address": f"{name}@example.com"})
        client.xadd("customers", {"data": data})
    client.xadd("customers", {"data": b"\xff\0"})

    codes = KILLED_BEFORE_ITS_ACK, KILLED_BY_ITS_HANDLER
    killed = [workers.launch("shell", "-c", code, lease=0.5) for code in codes]
    assert [each.wait() for each in killed] == [-signal.SIGKILL] * 2
    jobs = Job.objects.filter(origin__startswith="customers/").order_by("pk")
    assert (jobs.get().state, client.xpending("customers", "shop")["pending"]) == ("dead", 4)

    call_command("read_customers", "--burst", "--idle=0")
    consume(stream_tasks.kills, {}, source="poison", offset=1)
    assert client.xpending("customers", "shop")["pending"] == 0
    found = [("dead", 1), ("blocked", 0), ("succeeded", 1), ("dead", 1)]
    assert list(jobs.values_list("state", "attempts")) == found

    Customer.objects.create(pk=late, email="late@example.com")
    replay(person(), jobs[0].dead_letter, force=True)
    workers.start("--processes=1")
    wait_until(lambda: not Job.objects.filter(finished_at=None).exists() and jobs[1].finished_at)
    emails = Customer.objects.order_by("pk").values_list("email", flat=True)
    assert list(emails) == ["third@example.com", "second@example.com"]
    assert [job.attempts for job in jobs.all()] == [2, 1, 1, 1]
    poison = DeadLetter.objects.get(task=stream_tasks.kills.module_path)
    assert (poison.category, poison.job.attempts) == ("worker_lost", 2)
