"""Handlers of messages. OVERRIDES gives them their policies."""

import asyncio
import os
import signal
from datetime import date
from decimal import Decimal

from django_deadletter import task
from tests.testapp import tasks

calls = []


@task(queue_name="mail", priority=3)
def handle(key: str = "a", n: int = 0, card=None):
    calls.append((key, n))
    return tasks.play() if tasks.script else None


@task
async def handle_later(n):
    calls.append(asyncio.get_running_loop())
    return tasks.play() if tasks.script else None


@task
def bill(amount: Decimal, days: list[date]):
    calls.append((amount, days))
    return tasks.play() if tasks.script else None


@task(takes_context=True)
def handle_in_context(context):
    calls.append((context.attempt, context.task_result.id))


@task(max_attempts=2)
def kills():
    os.kill(os.getpid(), signal.SIGKILL)
