"""What all bridges share, on a broker that is a list and a worker that is this process."""

import io
import json
import logging
import pickle
import subprocess
import sys
import threading
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from django.contrib.auth.models import User
from django.core import checks
from django.core.management import call_command
from django.db import transaction
from django.db.models import F

from django_deadletter import cancel_jobs, current_job, effect, errors
from django_deadletter.bridges import spool
from django_deadletter.bridges.delivery import Delivery, Message, Start
from django_deadletter.bridges.job_claim import JobClaim
from django_deadletter.execution.dry_run import dry_run
from django_deadletter.maintenance import alerter, outbox, services
from django_deadletter.models import DeadLetter, Effect, Job, Key, Watch, Worker
from django_deadletter.monitoring import health
from django_deadletter.policy import sources
from django_deadletter.policy.definitions import define_bridged
from django_deadletter.policy.sources import Ticket
from django_deadletter.services import job_controls, pausing, redacted
from django_deadletter.services.edit import editing
from django_deadletter.services.edit.drafts import BadEdit
from django_deadletter.store import db
from django_deadletter.store.brokered import deliveries
from django_deadletter.store.dead_letters import erasing
from tests.support import inline
from tests.support.letters import outage, person, preview, replay, states, url
from tests.support.workers import ROOT, wait_until

calls, steps = [], []


def work(order=1, when=None, pin=None):
    calls.append((order, when))
    step = steps.pop(0) if steps else None
    if isinstance(step, Exception):
        raise step
    return step and step()


class ListBroker(sources.Source):
    name = "list"

    def __init__(self):
        self.messages = []

    def find(self, task):
        return work if task == "their-task" else None

    def send(self, job):
        self.messages.append(job)

    def run_all(self):
        messages, self.messages = self.messages, []
        return [deliver(delivery_of(job)) for job in messages]


def delivery(*args, ticket="m1", deliveries=1, **kwargs):
    body = b64encode(pickle.dumps((args, kwargs))).decode()
    ticket = Ticket(ticket) if isinstance(ticket, str) else ticket
    definition = define_bridged("their-task", work)
    message = Message(
        "list", ticket, definition, "theirs", args, kwargs, lambda: {"body": body}, deliveries
    )
    return Delivery(message)


def delivery_of(job):
    args, kwargs = pickle.loads(b64decode(job.message["body"]))
    return delivery(*args, ticket=job.ticket, **kwargs)


def deliver(delivered, retry_in=None, function=work, **how):
    if (start := delivered.begin(**how)) is Start.RUN:
        try:
            delivered.run(function)
        except Exception as error:
            delivered.fail(error, retry_in)
        else:
            delivered.succeed()
    return start


def dead(*args, **kwargs):
    steps.append(outage())
    deliver(delivery(*args, **kwargs))
    return DeadLetter.objects.latest("pk")


def age(seconds, *columns):
    Job.objects.update(**{name: F(name) - timedelta(seconds=seconds) for name in columns})


def end_leases():
    db.query(f"UPDATE {db.WORKER} SET lease = 0, heartbeat_at = {db.dialect().after('-3600')}")


@pytest.fixture
def broker(db, monkeypatch):
    monkeypatch.setattr(sources, "registered", {})
    monkeypatch.setattr(outbox, "_senders", {})
    monkeypatch.setattr(services.reaper, "wait_for_heartbeats", lambda: None)
    sources.register(made := ListBroker())
    yield made
    calls.clear()
    steps.clear()


@pytest.fixture
def override(settings):
    def set_override(**options):
        settings.DEADLETTER = {"OVERRIDES": {"their-task": options}}

    return set_override


def replayed(broker, *letters, **options):
    replay(person(f"p{len(calls)}", "supervisors"), *letters, **options)
    services.run_once()
    return broker.messages and broker.messages[-1]


def test_a_delivery_that_succeeds_costs_no_query(broker, django_assert_num_queries):
    with django_assert_num_queries(0):
        deliver(delivery(7))
    assert calls == [(7, None)]


def test_a_failure_is_replayed_once_by_its_own_queue_and_never_by_ours(broker):
    letter = dead(7)
    assert (letter.source, letter.queue, letter.category) == ("list", "theirs", "transient")
    sent = replayed(broker)
    assert inline.claim() == []
    broker.messages.append(sent)
    assert broker.run_all() == [Start.RUN, Start.DROP]
    assert (states(DeadLetter), len(calls), Job.objects.get().envelope) == (["resolved"], 2, None)
    assert not db.query(f"SELECT 1 FROM {db.WORKER}")


def test_the_sources_retries_are_the_attempts_of_one_job(broker):
    steps[:] = [outage(), outage(), ValueError("the last")]
    deliver(first := delivery([1, 2]), retry_in=5)
    deliver(second := delivery([2], ticket=first.next_ticket()), retry_in=5)
    assert deliver(delivery([2], ticket=first.next_ticket())) is Start.DROP
    deliver(delivery([2], ticket=second.next_ticket()))
    job = DeadLetter.objects.get().job
    assert [a.outcome for a in job.history.all()] == ["retried", "retried", "dead"]
    replayed(broker, force=True)
    broker.run_all()
    assert calls[-1] == ([2], None)


def test_a_retry_that_never_comes_is_sent_by_the_outbox(broker):
    steps.append(outage())
    deliver(delivery(), retry_in=5)
    assert services.run_once()["sent"] == 0
    age(66, "run_at")
    assert (services.run_once()["sent"], broker.messages[0].spent) == (1, 1)
    broker.run_all()
    assert states(Job) == ["succeeded"]


def test_a_retry_from_before_a_replay_does_not_undo_its_edit(broker):
    def charge(key):
        raise TimeoutError

    steps.append(lambda: effect("charge", charge))
    deliver(first := delivery(7), retry_in=600)
    letter, user = DeadLetter.objects.get(), person("editor", "supervisors")
    Effect.objects.all().delete()
    editing.edit(editing.Edit(letter.pk, letter.revision, {"order": 8}), user=user, reason="typo")
    replayed(broker, force=True)
    assert deliver(delivery(7, ticket=first.next_ticket())) is Start.DROP
    assert (broker.run_all(), calls[-1]) == ([Start.RUN], (8, None))


def test_a_replay_that_hangs_is_a_stall(broker, override):
    dead()
    (running := delivery_of(replayed(broker))).begin()
    (long := delivery(ticket="long, and nobody waits for it")).begin(make=True)
    age(590, "state_changed_at")
    assert not health.stalled_queues()
    age(20, "state_changed_at")
    assert [(stall.cause, stall.jobs) for stall in health.stalled_queues()] == [("overrun", 1)]
    override(timeout=3600)
    assert not health.stalled_queues()
    running.succeed()
    long.succeed()


def test_one_reap_goes_on_past_the_canary_and_the_rate(broker, settings, monkeypatch):
    settings.DEADLETTER = {"REPLAY_CANARY": 1, "POLICY": {"replay_rate": 4}}
    for number in range(5):
        dead(ticket=f"m{number}")
    replay(person())
    monkeypatch.setattr(broker, "send", lambda job: deliver(delivery_of(job)))
    call_command("deadletter", "reap", "--json", stdout=(out := io.StringIO()))
    assert (json.loads(out.getvalue())["sent"], states(DeadLetter)) == (5, ["resolved"] * 5)


def test_a_renamed_task_is_replayed_under_its_new_name(broker, override):
    dead()
    Job.objects.update(task="old.name")
    DeadLetter.objects.update(task="old.name")
    assert preview().verdicts[0].cause == "task_gone"
    override(aliases=["old.name"])
    assert replayed(broker).task == "their-task"
    assert (broker.run_all(), states(DeadLetter)) == ([Start.RUN], ["resolved"])


def test_a_stale_send_is_repeated_less_and_less_often(broker):
    dead()
    replayed(broker)
    sent = []
    for seconds in 50, 11, 0, 62, 62, 62:
        age(seconds, "sent_at", "state_changed_at")
        sent.append(outbox.send())
    assert sent == [0, 1, 0, 1, 0, 1]


def test_an_edit_reaches_the_task_beside_arguments_that_are_not_json(broker):
    when = {"day": date(2030, 1, 2), "sum": Decimal("1.50")}
    letter, user = dead(7, when), person("editor", "supervisors")
    shown = redacted.arguments_of(letter.job, 1000)
    assert shown == {"order": 7, "when": {"day": "2030-01-02", "sum": "1.50"}}
    for refused, words in [
        ({"arguments": {"when": None}}, "not plain JSON"),
        ({"queue": "mail"}, "no such queue"),
        ({"overrides": {"max_attempts": 2}}, "own queue decides"),
    ]:
        with pytest.raises(BadEdit, match=words):
            editing.preview(editing.Edit(letter.pk, letter.revision, **refused), user=user)
    wanted = editing.Edit(letter.pk, letter.revision, {"order": 8}, overrides={"timeout": 9})
    editing.edit(wanted, user=user, reason="a typo")
    assert replayed(broker).timeout == 9
    broker.run_all()
    assert calls[-1] == (8, when)


def test_arguments_that_hold_themselves_or_are_too_large_still_make_a_dead_letter(broker, settings):
    loop = []
    loop += [loop, loop]
    assert redacted.arguments_of(dead(loop).job, 1000) == {"order": ["...", "..."]}
    settings.DEADLETTER = {"MAX_PAYLOAD_BYTES": 100}
    letter = dead("x" * 200, ticket="m\0" * 2000)
    assert redacted.arguments_of(letter.job, 1000) == {"order": "(too large)"}
    replayed(broker, letter)
    broker.run_all()
    assert calls[-1] == ("x" * 200, None)


def test_a_secret_is_stored_only_encrypted_and_erasure_takes_the_message(broker, override):
    override(secret_args=["when"])
    steps.append(errors.Transient("refused sesame-1234"))
    deliver(delivery(1, "sesame-1234"))
    job = Job.objects.get()
    stored = [Job.objects.values().get(), job.history.values().get(), replayed(broker).shown]
    assert "sesame" not in json.dumps(stored, default=str)
    erasing.erase(job)
    assert Job.objects.get().envelope is None


def test_an_effect_makes_the_row_and_is_not_repeated_by_a_replay(broker):
    charges = []

    def charge():
        effect("charge", charges.append)
        assert current_job().id == str(Job.objects.get().pk)
        if len(calls) == 1:
            raise outage()

    steps[:] = [charge, charge]
    deliver(delivery())
    replayed(broker)
    broker.run_all()
    assert (len(charges), len(calls), states(DeadLetter)) == (1, 2, ["resolved"])


def test_keys_in_overrides_skip_a_duplicate_and_hold_later_messages_in_order(broker, override):
    override(idempotency_key="{order}:{when}", ordering_key="{order}")
    assert not [m for m in checks.run_checks() if m.id == "django_deadletter.W001"]
    dead(1, "a")
    assert deliver(delivery(1, "b", ticket="m2")) is Start.DROP
    replayed(broker)
    broker.run_all()
    broker.run_all()
    assert deliver(delivery(1, "b", ticket="m3")) is Start.DROP
    assert states(Job) == ["succeeded", "succeeded", "skipped"]
    assert calls == [(1, "a"), (1, "a"), (1, "b")]


def test_a_replay_that_never_answers_reopens_and_needs_a_choice(broker):
    letter = dead()
    running = delivery_of(sent := replayed(broker))
    assert (running.begin(), delivery_of(sent).begin()) == (Start.RUN, Start.BUSY)
    assert not Worker.objects.exists()
    end_leases()
    services.run_once()
    letter.refresh_from_db()
    assert (letter.state, letter.reason) == ("open", "outcome unknown")
    assert [verdict.kind for verdict in preview().verdicts] == ["needs_choice"]
    running.succeed()
    assert states(Job) == ["dead"]


def test_a_first_delivery_with_a_key_is_not_lost_with_its_worker(broker, override):
    override(idempotency_key="{order}")
    (running := delivery()).begin()
    running.let_go()
    end_leases()
    services.run_once()
    assert (DeadLetter.objects.get().category, preview().verdicts[0].kind) == (
        "worker_lost",
        "ready",
    )


def test_an_atomic_task_keeps_only_the_writes_of_its_success(transactional_db, broker, override):
    override(atomic=True)

    def write():
        person(f"written {len(calls)}", group=None)
        if len(calls) == 1:
            raise outage()

    steps[:] = [write, write]
    deliver(delivery())
    replayed(broker)
    broker.run_all()
    written = User.objects.filter(username__startswith="written")
    assert ([user.username for user in written], states(Job)) == (["written 2"], ["succeeded"])


def test_a_bug_in_the_bridge_is_logged_and_the_task_still_runs(broker, monkeypatch, caplog):
    monkeypatch.setattr(Message, "as_job", lambda *args: 1 / 0)
    steps.append(outage())
    assert deliver(delivery(), make=True) is Start.RUN
    assert "could not be claimed" in caplog.text and "could not be recorded" in caplog.text
    assert (len(calls), Job.objects.count()) == (1, 0)


def test_a_message_whose_key_fails_dies_unrun_and_its_replay_has_the_key(broker, override):
    override(idempotency_key=lambda **named: named["typo"])
    deliver(delivery(7))
    deliver(delivery(7, ticket="m2"))
    assert ([x.reason for x in DeadLetter.objects.all()], calls) == (["cannot_make_key"] * 2, [])
    replayed(broker, force=True)
    broker.run_all()
    assert (states(DeadLetter), calls) == (["open"] * 2, [])
    override(idempotency_key="{order}")
    replay(person("fixer", "supervisors"), force=True)
    services.run_once()
    broker.run_all()
    assert (states(Job), calls) == (["succeeded", "skipped"], [(7, None)])


def test_a_key_may_read_an_object_and_outlasts_a_tag_that_fails(broker, override):
    override(idempotency_key="{order.pk}", tags="{typo}")
    user = person()
    for ticket in "m1", "m2":
        deliver(delivery(user, ticket=ticket))
    assert (states(Job), len(calls)) == (["succeeded", "skipped"], 1)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (Decimal("1.50"), "1.50"),
        (date(2030, 1, 2), "2030-01-02"),
        (Job.State.DEAD, "dead"),
        # These keep the text that their stored digests were made from.
        (datetime(2030, 1, 2, 3, 4, 5, 678_900, UTC), "2030-01-02T03:04:05.678Z"),
        (timedelta(hours=1), "P0DT01H00M00S"),
        (Start.RUN, "<Start.RUN: 1>"),
    ],
    ids=str,
)
def test_a_key_is_the_same_for_a_value_and_its_text(broker, override, value, text):
    override(idempotency_key="order:{order}")
    deliver(delivery(value))
    deliver(delivery(text, ticket="m2"))
    assert (states(Job), calls) == (["succeeded", "skipped"], [(value, None)])


class ListSpool(list):
    put, size = list.append, list.__len__

    def __bool__(self):
        return True

    def first(self):
        return self[0], lambda: self.pop(0)


class SpoolingBroker(ListBroker, spool.SpoolingSource):
    def open_spool(self):
        return nullcontext(self.entries)


def test_an_entry_that_is_read_twice_or_cannot_be_read_harms_no_other(broker, monkeypatch, caplog):
    sources.register(spooling := SpoolingBroker())
    spooling.entries = entries = ListSpool(["!of a retired key"])
    steps.append(outage())
    with monkeypatch.context() as patch:
        patch.setattr(JobClaim, "record", lambda *args: 1 / 0)
        deliver(delivery(), retry_in=5)
    entries.append(entries[-1])
    outbox.send()
    assert (states(Job), Job.objects.get().attempts) == (["scheduled"], 1)
    assert entries == ["!of a retired key"] and "cannot be decrypted" in caplog.text


def test_a_keyed_message_that_can_wait_nowhere_fails_unrun(broker, override, monkeypatch):
    override(idempotency_key="{order}")
    monkeypatch.setattr(deliveries, "find", lambda *args, **kwargs: 1 / 0)
    (waiting := delivery()).begin()
    with pytest.raises(errors.Transient, match="could not be checked"):
        waiting.run(work)
    assert calls == []


def test_deliveries_that_go_unanswered_are_counted_up_to_their_bound(broker):
    lost = [delivery(deliveries=2) for _ in range(3)]
    starts = []
    for each in lost:
        starts.append(each.begin(make=True))
        end_leases()
    assert starts == [Start.RUN, Start.RUN, Start.DROP]
    assert (DeadLetter.objects.get().category, Job.objects.get().attempts) == ("worker_lost", 2)
    for each in lost[:2]:
        each.succeed()


@pytest.mark.parametrize("by_code", [False, True])
def test_a_pause_holds_a_replay_and_a_cancel_reopens_it(broker, by_code):
    letter, user = dead(), person("boss", "supervisors")
    pausing.pause(Key.Kind.TASK_PAUSE, "their-task", user=user, reason="not now")
    replayed(broker)
    assert (broker.run_all(), states(Job)) == ([Start.DROP], ["blocked"])
    if by_code:
        assert cancel_jobs(task="their-task", reason="never mind") == 1
    else:
        job_controls.cancel(Job.objects.get(pk=letter.job_id), user=user, reason="never mind")
    assert (states(DeadLetter), len(calls)) == (["open"], 1)


def test_a_broker_that_refuses_or_delivers_nothing_is_a_stall(broker, monkeypatch, caplog):
    for number in range(5):
        dead(ticket=f"m{number}")
    with monkeypatch.context() as patch:
        patch.setattr(broker, "send", lambda job: 1 / 0)
        replayed(broker)
    assert caplog.text.count("could not be sent") == 1
    age(301, "state_changed_at")
    assert [(stall.cause, stall.jobs) for stall in health.stalled_queues()] == [("not_sent", 5)]
    alerter.run_once()
    assert "The queue theirs is stalled (5 stuck). Its broker cannot be reached" in caplog.text
    assert outbox.send() == 5
    assert [stall.cause for stall in health.stalled_queues()] == ["not_delivered"]


def test_a_job_that_cannot_be_sent_holds_up_no_other(broker):
    for number in range(5):
        dead(ticket=f"m{number}")
    Job.objects.filter(origin__in=["m0", "m1", "m2"]).update(envelope="!of a retired key")
    replayed(broker)
    outbox.send()
    assert [job.ticket.origin for job in broker.messages] == ["m3", "m4"]


def test_the_dry_run_and_the_doctor_find_a_message_of_a_retired_key(broker, settings):
    letter = dead()
    assert dry_run(letter.job) is None
    settings.SECRET_KEY = "another"
    assert dry_run(letter.job).reason == "cannot_decrypt"
    call_command("deadletter", "doctor", "--json", stdout=(out := io.StringIO()))
    assert "cannot_decrypt" in out.getvalue()


def test_before_migrate_a_task_runs_and_the_log_says_what_is_missing(broker, caplog):
    db.query(f"ALTER TABLE {db.JOB} RENAME TO not_yet")
    with transaction.atomic():
        assert delivery().begin(look=True) is Start.RUN
        transaction.set_rollback(True)
    assert "could not be claimed. Has `migrate` been run?" in caplog.text


def test_a_broker_that_hangs_does_not_hold_up_maintenance(transactional_db, broker, monkeypatch):
    dead()
    replay(person())
    answer = threading.Event()
    monkeypatch.setattr(broker, "send", lambda job: answer.wait())
    counts = [{s.name: s.run()[0] for s in services.job_services("a worker")} for _ in range(2)]
    assert [each["sent"] for each in counts] == [0, 0]
    answer.set()
    assert outbox.send() == 1


def test_the_console_says_when_nothing_runs_maintenance(broker, client):
    letter = dead()
    client.force_login(user := person())
    made = replay(user).replay
    pages = [url("deadletter_overview"), url("deadletter_change", letter.pk)]
    pages.append(url("replay_change", made.pk))
    assert all("Nothing runs maintenance" in client.get(page).text for page in pages)
    services.run_once()
    assert all("each time that" in client.get(page).text for page in pages)
    Watch.objects.update(quiet_until=F("moved_at") - timedelta(seconds=1))
    assert "Nothing runs maintenance" in client.get(pages[0]).text


def test_a_lease_is_renewed_while_its_task_runs(transactional_db, broker, settings):
    settings.DEADLETTER, beats = {"LEASE": 0.1}, set()

    def wait_for_beats():
        wait_until(
            lambda: (
                beats.update(db.query(f"SELECT heartbeat_at FROM {db.WORKER}")) or len(beats) > 2
            )
        )

    steps.append(wait_for_beats)
    deliver(delivery(), make=True)
    assert states(Job) == ["succeeded"]


def test_without_its_app_nothing_imports_a_bridges_library(workers):
    script = """
import django, importlib, pkgutil, sys, django_deadletter
django.setup()
for module in pkgutil.walk_packages(django_deadletter.__path__, "django_deadletter."):
    if module.name.split(".")[1:3] not in (["bridges", "celery"], ["bridges", "q2"]):
        importlib.import_module(module.name)
print(sorted({"celery", "kombu", "django_q", "redis"} & sys.modules.keys()))
"""
    found = subprocess.check_output(
        [sys.executable, "-c", script], env=workers.environment(), cwd=ROOT, text=True
    )
    assert found == "[]\n"


def test_a_key_is_tied_to_its_arguments(broker, settings):
    policy = {"idempotency_key": "{order}", "idempotency_ignores": ["pin"]}
    settings.DEADLETTER = {"OVERRIDES": {"their-task": policy}}
    deliver(delivery(1, when="today", pin=1, ticket="first"))
    deliver(duplicate := delivery(1, when="today", pin=2, ticket="same"))
    deliver(delivery(1, when="tomorrow", ticket="other"))
    assert (calls, duplicate.is_duplicate) == ([(1, "today")], True)
    assert states(Job) == ["succeeded", "skipped", "dead"]
    assert DeadLetter.objects.get().category == "key_conflict"
    assert not Worker.objects.exists()


def test_a_misuse_that_a_thread_drops_fails_the_message(broker):
    def careless():
        with ThreadPoolExecutor() as pool:
            pool.submit(effect, "", str)

    steps.append(careless)
    deliver(delivery())
    assert "one line" in DeadLetter.objects.get().last_error.message


def test_a_bridged_task_keeps_its_log_as_any_job_does(broker, override):
    def chatty(order, pin):
        logging.getLogger("theirs").info("Order %d has the pin %s", order, pin)
        return work()

    override(secret_args=["pin"])
    steps.append(outage())
    deliver(delivery(1, pin="zq-81"), function=chatty)
    deliver(delivery(2, pin="zq-82", ticket="m2"), function=chatty)
    override(secret_args=["pin"], keep_log=True)
    deliver(delivery(3, pin="zq-83", ticket="m3"), function=chatty)

    failed, kept = Job.objects.order_by("pk")
    lines = [*failed.history.get().log_lines, *kept.log_lines]
    assert [x.message for x in lines] == [f"Order {n} has the pin [redacted]" for n in (1, 3)]
