"""The job under each of our options, by kind."""

from django_deadletter import effect, task

from ..peers import ORDERING_KEYS
from . import work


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


@task(atomic=True)
def atomic(kind: str, number: int) -> None:
    work.perform(kind, number)


TASKS = {"protected": protected, "keyed": keyed, "atomic": atomic}
TASKS |= dict.fromkeys(ORDERING_KEYS, ordered)
