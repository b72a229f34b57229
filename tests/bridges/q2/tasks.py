"""Plain functions for django-q2. They fail until the test calls `workers.release("fix")`."""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress

from django_deadletter import effect, errors, task
from tests.testapp.worker_tasks import folder, mark

logger = logging.getLogger(__name__)


def is_fixed():
    return (folder() / "fix.released").exists()


def pay(order, when=None, pin=None):
    if not is_fixed():
        raise ConnectionResetError(f"the bank hung up on {order}, with {pin}")
    mark("paid", order=order, when=repr(when))
    return order


def pay_anyhow(*args):
    return pay(*args)


def charge_then_pay(order):
    effect("charge", lambda key: mark("charged"))
    return pay(order)


def empty_then_pay(items):
    items.clear() if not is_fixed() else None
    return pay(items)


def note(name):
    mark(name)


def greet(name):
    mark("greeted")


greet_later = task(idempotency_key="{name}")(greet)


def hook(task):
    mark("hook", success=task.success, group=task.group, name_given=task.name)


def is_killed():
    if not is_fixed():
        mark("killed")
        logger.info("About to be killed")
        os.kill(os.getpid(), signal.SIGKILL)


def waits():
    mark("waits", pid=os.getpid())
    is_slow()


def exits():
    if not is_fixed():
        sys.exit(3)


def is_slow():
    logger.info("Waiting")
    while not is_fixed():
        time.sleep(0.05)


def ignores_its_timeout():
    with suppress(SystemExit):
        is_slow()
    is_slow()


def returns_a_lock():
    mark("lock")
    return None if is_fixed() else threading.Lock()


def refuses():
    raise errors.InvalidInput(reason="no such account")


def skips():
    raise errors.Skip("card declined")


class Till:
    def __call__(self, order):
        return pay(order)

    def pay(self, order, pin):
        return pay(order, pin=pin)


class Parcel:
    """Unpickling one leaves a mark, and fails until the fix."""

    def __reduce__(self):
        return unwrap, ()

    def __repr__(self):
        return "parcel"


def unwrap():
    mark("unpickled")
    if not is_fixed():
        raise ImportError("its class is gone")
    return Parcel()
