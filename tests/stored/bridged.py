"""Messages as Celery and django-q2 hand them over, and as a replay hands them back."""

from datetime import date
from types import SimpleNamespace

from celery import Celery
from django.test import override_settings

from django_deadletter.bridges.celery import source
from django_deadletter.bridges.celery.received import Received
from django_deadletter.bridges.delivery import Delivery
from django_deadletter.policy.definitions import define_bridged
from django_deadletter.policy.sources import Ticket

from . import tasks

# django-q2 reads its settings once, so these are the ones that its bridge's tests have.
with override_settings(Q_CLUSTER={"orm": "default", "timeout": 30}):
    from django_deadletter.bridges.q2 import packages

DAY, QUEUE = date(2030, 1, 2), "stored"
FUNCTION = f"{tasks.__name__}.theirs"

# With its Django fix-up it would become the app of every new thread.
app = Celery("stored", broker="memory://", set_as_current=False, fixups=[])


def from_celery():
    app.send_task("theirs", [DAY], task_id="celery-1", queue=QUEUE, headers={"trace": "t1"})
    received = Received(_next_of_celery(), "celery-1", "theirs")
    return received.deliver_as(define_bridged("theirs", tasks.theirs), [DAY], {})


def back_to_celery(outgoing, monkeypatch):
    monkeypatch.setattr(source, "current_app", app)
    source.CelerySource().send(outgoing)
    message = _next_of_celery()
    return message.headers["id"], message.payload[0], message.headers["trace"]


def _next_of_celery():
    with app.connection_for_read() as connection:
        return connection.default_channel.basic_get(QUEUE, no_ack=True)


def from_q2():
    package = {"id": "q2-1", "name": "one", "func": FUNCTION, "args": (DAY,), "kwargs": {}}
    return Delivery(packages.message_of(package | {"group": "g1"}, FUNCTION, Ticket("q2-1"), QUEUE))


def back_to_q2(outgoing, monkeypatch):
    sent = []
    monkeypatch.setattr(packages, "get_broker", {QUEUE: SimpleNamespace(enqueue=sent.append)}.get)
    packages.Q2Source().send(outgoing)
    package = packages.open_sent(packages.SignedPackage.loads(sent[0]) | {"ack_id": None})
    return package["id"], package["args"], package["group"]
