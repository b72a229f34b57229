"""The job under each of our options, by kind."""

import logging
from datetime import timedelta

from django_deadletter import effect, enqueue_many, gather, step, task, wait_for

from ..peers import ORDERING_KEYS
from ..support import marks
from . import tasks, work

logger = logging.getLogger(__name__)


@task(idempotency_key="job:{number}")
def protected(kind: str, number: int) -> None:
    work.perform(kind, number)
    effect("charge", lambda key: work.step(number, 0))
    effect("receipt", lambda key: work.step(number, 1))


@task
def steps(kind: str, number: int) -> None:
    work.perform(kind, number)
    step("charge", lambda: work.step(number, 0))
    step("receipt", lambda: work.step(number, 1))


@task
def waits(kind: str, number: int) -> None:
    wait_for(f"event:{number}", timeout=timedelta(days=1))
    work.perform(kind, number)


@task
def gathers(members: int) -> None:
    calls = ({"kind": "noop", "number": number} for number in range(members))
    ended = gather("members", lambda: enqueue_many(tasks.perform, calls))
    marks.write(ended.succeeded, "STEPS")


@task(idempotency_key="job:{number}")
def keyed(kind: str, number: int) -> None:
    work.perform(kind, number)


@task(ordering_key=lambda kind, number: f"key:{number % ORDERING_KEYS[kind]}")
def ordered(kind: str, number: int) -> None:
    work.perform(kind, number)


@task(fair_key=lambda kind, number: f"tenant:{number % 1000}")
def fair(kind: str, number: int) -> None:
    work.perform(kind, number)


@task(atomic=True)
def atomic(kind: str, number: int) -> None:
    work.perform(kind, number)


@task
def logs(lines: int, fails: bool) -> None:
    for number in range(lines):
        logger.info("Parcel %d of order %d is booked with the courier", number, 8821)
    if fails:
        raise ValueError


TASKS = {"protected": protected, "keyed": keyed, "fair": fair, "atomic": atomic}
TASKS |= {"steps": steps, "waits": waits} | dict.fromkeys(ORDERING_KEYS, ordered)
