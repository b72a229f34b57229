"""Orders that died half done, and the tasks that undo their effects."""

from django_deadletter import effect, errors, task, wait_for
from django_deadletter.models import DeadLetter
from tests.support import doubts, flows, inline

# What the undo tasks were called with, and the names of those that die.
UNDONE = []
BROKEN = set()


def _undo(name, result):
    if name in BROKEN:
        raise errors.InvalidInput
    UNDONE.append((name, result))


@task
def refund(charge: dict):
    _undo("refund", charge)


@task(unique_key="always the same")
def release(booking: str):
    _undo("release", booking)


def order(n=0):
    effect("charge", lambda key: {"id": "ch_1"}, undo=refund)
    effect("mail", lambda key: "sent")
    effect("seat", lambda key: "12A", undo=release)
    effect("meal", lambda key: "fish", undo=release)
    raise errors.InvalidInput("no courier goes there")


def half_done():
    return doubts.run(order)


def expired(event="paid"):
    return doubts.run(lambda: wait_for(event, timeout=0))


def with_key(body=order):
    flows.BODIES["keyed"] = body
    job_id = flows.keyed.enqueue(7).id
    inline.run_once()
    return DeadLetter.objects.get(job=job_id)
