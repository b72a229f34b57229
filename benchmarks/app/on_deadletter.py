"""The job under each of our options, by kind."""

import logging

from django_deadletter import effect, task

from ..peers import ORDERING_KEYS
from . import work

logger = logging.getLogger(__name__)


@task(idempotency_key="job:{number}")
def protected(kind: str, number: int) -> None:
    work.perform(kind, number)
    effect("charge", lambda key: work.step(number, 0))
    effect("receipt", lambda key: work.step(number, 1))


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
TASKS |= dict.fromkeys(ORDERING_KEYS, ordered)
