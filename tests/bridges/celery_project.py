"""A Celery app with a task of each kind. The tests and their workers both load it."""

import logging
import os
import signal
import sys
import time

from celery import Celery, Task
from celery.exceptions import Ignore, Reject

from django_deadletter import effect, errors

app = Celery(
    "project",
    broker=os.environ.get("TEST_BROKER", "memory://"),
    backend=os.environ.get("TEST_RESULTS"),
)
app.conf.accept_content = ["json", "pickle"]
app.conf.worker_lost_wait = 0.1
app.conf.CELERY_DB_REUSE_MAX = 10_000


def mark(name, **more):
    # Imported late, because Celery loads this module before it sets Django up.
    from tests.testapp import worker_tasks

    worker_tasks.mark(name, **more)


def is_fixed():
    return os.path.exists(os.path.join(os.environ["TEST_FOLDER"], "fixed.released"))


def work(name, **more):
    mark(name, **more)
    if not is_fixed():
        raise ConnectionRefusedError("the provider is down")
    return name


@app.task(name="plain")
def plain(name="plain", *rest):
    return work(name, rest=rest)


@app.task(name="late", acks_late=True)
def late(name="late"):
    return work(name)


@app.task(name="note")
def note(value=None, name="note"):
    mark(name, value=value)


@app.task(name="inspecting", bind=True)
def inspecting(self, items, when=None):
    seen, request = [list(items), repr(when)], self.request
    items.clear()
    route = [request.delivery_info[name] for name in ("routing_key", "priority")]
    work("inspecting", seen=seen, options=[request.id, *route, request.headers, request.timelimit])


@app.task(name="retrying", bind=True, max_retries=2, default_retry_delay=0)
def retrying(self, value, throw=True):
    try:
        work("retrying", value=value)
    except ConnectionError as error:
        self.retry(exc=error, throw=throw)


@app.task(name="automatic", autoretry_for=[ConnectionError], max_retries=2, default_retry_delay=0)
def automatic(value):
    work("retrying", value=value)


@app.task(name="healing", bind=True, default_retry_delay=0)
def healing(self):
    mark("healing")
    if not self.request.retries:
        raise self.retry()


@app.task(name="whole", bind=True)
def whole(self, value=None):
    mark("whole")
    if not self.request.retries:
        # What only another serializer can carry, so that the job cannot keep it in advance.
        self.retry([range(3)], countdown=0, throw=False, serializer="pickle")


@app.task(name="batch", bind=True)
def batch(self, items):
    mark("batch", items=items)
    if items[1:]:
        raise self.retry(args=[items[1:]], queue="nobody reads this")


def misbehave(how):
    logging.getLogger(__name__).info("About to %s", how)
    mark(how, limits=app.current_task.request.timelimit)
    if is_fixed():
        return
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "exit":
        sys.exit(3)
    elif how == "sleep":
        time.sleep(600)
    raise {"ignore": Ignore(), "reject": Reject("no"), "skip": errors.Skip("declined")}[how]


misbehaving = app.task(name="misbehaving")(misbehave)
requeued = app.task(name="requeued", acks_late=True, reject_on_worker_lost=True)(misbehave)


class Tenanted(Task):
    def before_start(self, task_id, args, kwargs):
        if kwargs["tenant"] == "unknown":
            work("before_start")

    def __call__(self, *args, tenant, **kwargs):
        return super().__call__(f"{tenant}'s", *args, **kwargs)


@app.task(base=Tenanted, bind=True, typing=False)
def tenanted(self, owner):
    work("tenanted", owner=owner, id=self.request.id)


@app.task(name="pay")
def pay(order, card):
    effect("charge", lambda key: mark("charge", order=order, card=card))
    if not is_fixed():
        raise errors.Transient(f"no receipt for {card}")


@app.task(name="keyed")
def keyed(order):
    mark("keyed", order=order)


@app.task(name="ordered")
def ordered(number):
    mark("ordered", number=number)


@app.task(name="guarded")
def guarded(card):
    raise ValueError(f"refused {card}")


@app.task(name="waiting")
def waiting():
    from tests.testapp import worker_tasks

    worker_tasks.hold("waiting")
    work("waited")
