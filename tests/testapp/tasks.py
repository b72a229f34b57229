"""Tasks for the tests that need no worker process. OVERRIDES gives them their policies."""

import asyncio

from django_deadletter import current_job, task
from django_deadletter.core.compat import task as django_task

# What `scripted` does on each call, in order: an exception to raise, a function, or a result.
script = []


@task
def echo(value=None):
    return value


@django_task
def plain(a, b):
    return a + b


@task
async def asynchronous(value):
    await asyncio.sleep(0)
    return [value, current_job().id]


@task(takes_context=True)
def with_context(context, value):
    return [context.attempt, context.task_result.id, context.task_result.status, value]


def play():
    step = script.pop(0)
    if isinstance(step, BaseException):
        raise step
    return step() if callable(step) else step


@task(owner="payments")
def scripted(*args, **kwargs):
    return play()


@task(idempotency_key="order:{order_id}")
def keyed(order_id, note=""):
    return play()


@task(idempotency_key="order:{order_id}")
def keyed_too(order_id):
    return play()


@task(secret_args=["card"], idempotency_key="order:{order_id}")
def with_secret(order_id, card, note=""):
    return script.pop(0)(card)


@task(idempotency_key="order:{order_id}", aliases=["tests.gone.old_name"])
def renamed(order_id):
    return play()


def undecorated(value):
    return value


wrapped_later = task(undecorated)


class Holder:
    @task
    def in_a_class(value):
        return value


@task
def flows(key="k", n=0):
    """OVERRIDES gives it keys and limits."""
    return play()
