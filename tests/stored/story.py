"""Real work that leaves something in every table. A new kind of stored text gets a part here."""

import time
from datetime import UTC, datetime
from decimal import Decimal

from django.test import RequestFactory, override_settings

from django_deadletter import console, errors, schedules, send_event
from django_deadletter.bridges.delivery import Delivery, Message
from django_deadletter.bridges.streams import consume
from django_deadletter.client import enqueuer
from django_deadletter.core.records import SlotState
from django_deadletter.maintenance.ticker import Ticker
from django_deadletter.models import AuditEvent, DeadLetter, Effect, Job, Key, Tag, Worker
from django_deadletter.monitoring.alerts.detectors import DETECTORS
from django_deadletter.policy import keys, sources
from django_deadletter.policy.definitions import define_bridged
from django_deadletter.services import casework, erasure, job_controls, pausing
from django_deadletter.services.bulk import decisions
from django_deadletter.services.edit import editing
from django_deadletter.services.replay import driver
from django_deadletter.services.settle import effects_in_doubt
from django_deadletter.store import backlog, counters, db, leases, retention
from tests.support import inline
from tests.support.letters import person

from . import bridged, tasks

LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)


def tell():
    """Returns the id of each job that the test looks at, by its part in the story."""
    jobs, by = {}, {"user": person("alice", "supervisors"), "reason": "for the dump"}

    def add(name, task, *args, **kwargs):
        jobs[name] = int(task.enqueue(*args, **kwargs).id)
        return Job.objects.get(pk=jobs[name])

    def run(name, task, *args, **failing):
        tasks.errors.update(failing)
        job = add(name, task, *args)
        inline.run_once()
        return DeadLetter.objects.filter(job=job).first()

    parts = _pruned, _finished, _logged, _dead, _flows, _half_done, _scheduled, _ticking
    for part in *parts, _outage, _waiting:
        part(add, run, by)
    jobs["brokered"] = _brokered()
    for name, delivery in ("celery", bridged.from_celery()), ("q2", bridged.from_q2()):
        delivery.fail(outage_for_good())
        jobs[name] = delivery.claim.id
    tasks.errors["decode"] = ValueError("not yet")
    consume(tasks.read, tasks.BYTES, source="feed", partition=3, offset=17)
    jobs["parked"] = Job.objects.get(source="stream").pk
    for detector in DETECTORS:
        detector.detect()
    counters.fold()
    backlog.sample()
    return jobs


def _pruned(add, run, by):
    job = Job.objects.filter(pk=tasks.pay.enqueue(9, "card-of-order-9").id)
    Tag.objects.create(job=job.get(), name="invoice:9")
    inline.run_once()
    job.update(finished_at=LONG_AGO)
    with override_settings(DEADLETTER=tasks.SETTINGS["DEADLETTER"] | {"RETENTION": {}}):
        retention.prune_batch(retention.RULES[0])


def _finished(add, run, by):
    run("succeeded", tasks.echo, tasks.AWKWARD)
    run("paid", tasks.pay, 1, "card-of-order-1")
    run("duplicate", tasks.pay, 1, "card-of-order-1")
    run("skipped", tasks.echo, 0, echo=errors.Skip("declined"))
    job_controls.cancel(add("cancelled", tasks.echo, 0), **by)
    erasure.erase(run("erased", tasks.echo, "personal", echo=KeyError("personal")).job_id, **by)


def _logged(add, run, by):
    letter = run("logged", tasks.chatty, chatty=ValueError())
    console.dismiss([letter.pk], **by)
    request = RequestFactory().get("/health", headers={"X-Request-ID": "request-1"})
    enqueuer._begin_request(request.environ)
    add("requested", tasks.chatty)
    enqueuer._end_request()
    # The second time runs its child.
    inline.run_once()
    inline.run_once()


def _dead(add, run, by):
    refused = errors.InvalidInput("card-of-order-2 was refused", reason="refused")
    refused.__cause__ = ValueError("the provider said no")
    letter = run("edited", tasks.pay, 2, "card-of-order-2", between=refused)
    edit = editing.Edit(letter.pk, letter.revision, {"note": "mended"}, overrides={"timeout": 9})
    editing.edit(edit, **by)
    casework.assign(letter, "billing", user=by["user"])
    casework.note(letter, "Asked the customer", user=by["user"])

    run("in_doubt", tasks.pay, 3, "card-of-order-3", charge=TimeoutError())
    letter = run("settled", tasks.pay, 4, "card-of-order-4", charge=TimeoutError())
    (doubt,) = effects_in_doubt.preview(DeadLetter.objects.filter(pk=letter.pk))
    effects_in_doubt.settle(doubt.plan.selection, "charge", happened=True, result='"by hand"', **by)

    console.dismiss([run("dismissed", tasks.echo, 0, echo=ValueError()).pk], **by)
    run("to_dismiss", tasks.echo, 0, echo=errors.InvalidInput(reason="obsolete"))
    letter = run("resolved", tasks.refund, refund=outage_for_good())
    replay = console.replay(console.preview([letter.pk], user=by["user"]), **by)
    console.approve(replay, user=person("bob", "supervisors"), reason="checked")
    driver.drive()
    inline.run_once()
    for number in range(3):
        run(f"replaying_{number}", tasks.echo, number, echo=outage_for_good())


def _flows(add, run, by):
    run("sleeping", tasks.ship, 11, "card-of-order-11")
    send_event("paid:11", tasks.AWKWARD)
    inline.run_once()
    run("awaiting", tasks.ship, 12, "card-of-order-12")
    run("expired", tasks.ship, 13, "card-of-order-13", False)
    console.undo([run("undone", tasks.ship, 15, "card-of-order-15", False).pk], **by)
    inline.run_once()
    # No job waits for this one yet. Its value is stored encrypted.
    send_event("paid:14", {"password": "card-of-order-14"})

    tasks.errors["bill 3"] = errors.InvalidInput(reason="no address")
    add("gathering", tasks.bill_everyone)
    while inline.run_once():
        pass


def _half_done(add, run, by):
    later = errors.Transient(retry_after=86400)
    run("fell_back", tasks.notify, text=errors.Throttled(performed=False), notified=later)

    # Its effect is made to look as if earlier code had called it "sticker".
    run("renamed", tasks.pack, packed=later)
    label = Effect.objects.get(name="label")
    label.name, label.name_digest = "sticker", keys.digest("sticker")
    label.named_by = label.named_by.replace("label", "sticker")
    label.save()
    Job.objects.filter(pk=label.job_id).update(run_at=LONG_AGO)
    inline.run_once()


def _scheduled(add, run, by):
    # Its first tick is in 2069, so it stays out of the story until the test makes it due.
    call = {"order": 21, "card": "card-of-order-21", "note": tasks.AWKWARD["z"]}
    schedules.set("order:21", tasks.pay.using(priority=3), every=100 * 365 * 86400, kwargs=call)


def _ticking(add, run, by):
    ticker = Ticker()
    while not Job.objects.filter(task=tasks.tick.module_path).exists():
        time.sleep(min(ticker.run()[1], 0.1))
    inline.run_once()


def _outage(add, run, by):
    for shop in range(5):
        run(f"in_an_outage_{shop}", tasks.deliver, shop, deliver=errors.Transient(retry_after=600))
    # Two retries are due. One of them may be a probe, and the outage holds the other.
    deliveries = Job.objects.filter(task=tasks.deliver.module_path)
    deliveries.filter(fair_key__in=["0", "1"]).update(run_at=LONG_AGO)
    tasks.errors["deliver"] = errors.Transient()
    inline.run_once()
    tasks.errors.clear()
    pausing.pause(Key.Kind.SERVICE_PAUSE, "courier", **by)
    run("service_paused", tasks.deliver, 5)


def _waiting(add, run, by):
    run("retrying", tasks.pay, 5, "card-of-order-5", charge=ConnectionRefusedError())
    run("behind_a_breaker", tasks.sync, "acme", sync=errors.Transient(reason="down"))
    pausing.pause(Key.Kind.QUEUE_PAUSE, "mail", **by)
    add("paused", tasks.echo.using(queue_name="mail"), 0)

    leases.renew("reaped", [], [], False)
    Worker.objects.filter(name="reaped").update(lease=-1)
    with db.transaction():
        leases.end_if_expired("reaped", [])

    running, stopping = add("running", tasks.book, 7, 1), add("stopping", tasks.echo, 0)
    add("blocked", tasks.book, 7, 2)
    inline.claim(10, worker="lost")
    leases.renew("lost", ["default"], [SlotState("0.0", 0, running.pk, running.task, 300)], False)
    Worker.objects.update(lease=0.1)
    job_controls.cancel(stopping, **by)

    letters = DeadLetter.objects.filter(state="open", category="transient")
    console.replay(console.preview(letters, user=by["user"]), now=True, **by)
    driver.drive()
    obsolete = dict(DeadLetter.objects.filter(reason="obsolete").values_list("pk", "revision"))
    decisions.store(AuditEvent.Action.DISMISS, obsolete, **by)
    add("scheduled", tasks.echo.using(run_after=datetime(2100, 1, 1, tzinfo=UTC)), 0)
    add("queued", tasks.pay.using(priority=5), order=6, card="card-of-order-6")
    for _ in range(2):
        add("unique", tasks.reindex, 1)
        add("debounced", tasks.publish, 1, "a draft")


def _brokered():
    sources.register(tasks.Broker())
    whose = "stored", sources.Ticket("message-1"), define_bridged("theirs", tasks.theirs), "theirs"
    message = Message(*whose, [Decimal(5)], {}, lambda: {"body": "as it came"})
    Delivery(message).fail(outage_for_good())
    return Job.objects.get(origin="message-1").pk


def outage_for_good():
    """Its wait is longer than even these tasks' retry window."""
    return errors.Transient("the provider is down", retry_after=10**10)
