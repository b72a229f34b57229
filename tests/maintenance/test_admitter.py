"""Every wait at the gate ends by itself."""

import pytest

from django_deadletter.maintenance.admitter import Admitter
from django_deadletter.models import Job, Key
from django_deadletter.store import db as store
from django_deadletter.store import pauses
from tests.support import inline, letters
from tests.testapp import tasks


def behind_one(**policy):
    """The job ahead goes without a word, as when someone deletes its row."""

    def strand(settings):
        settings.DEADLETTER = {"OVERRIDES": {tasks.flows.module_path: policy}}
        ahead, result = tasks.flows.enqueue(), tasks.flows.enqueue()
        inline.claim(2)
        Job.objects.filter(pk=ahead.id).delete()
        return result

    return strand


def behind_a_breaker(settings):
    settings.DEADLETTER = {"POLICY": {"breaker": 1, "max_attempts": 1}}
    letters.dead()
    result = tasks.scripted.enqueue()
    inline.claim()
    return result


def paused(kind, name):
    def strand(settings):
        with store.transaction():
            pauses.pause(kind, [name], store.now() + 600, "")
        result = tasks.flows.enqueue()
        inline.claim()
        return result

    return strand


# For each kind of key, the ways to be left waiting for it. A wait that only a person can end, an
# endless pause or a stopped ordering key, raises an alert instead: see test_controls.py.
AT_THE_GATE = {
    Key.Kind.IDEMPOTENCY: [behind_one(idempotency_key="k")],
    Key.Kind.ORDERING: [behind_one(ordering_key="k")],
    Key.Kind.LIMIT: [
        behind_one(concurrency_limit=1),
        behind_one(rate_limit="1/m"),
        behind_a_breaker,
    ],
    Key.Kind.TASK_PAUSE: [paused(Key.Kind.TASK_PAUSE, tasks.flows.module_path)],
    Key.Kind.QUEUE_PAUSE: [paused(Key.Kind.QUEUE_PAUSE, "default")],
}


def test_every_kind_of_key_is_among_those_with_a_way_out():
    assert {kind for kind, ways in AT_THE_GATE.items() if ways} == set(Key.Kind)


@pytest.mark.parametrize(
    ("kind", "strand"), [(kind, way) for kind, ways in AT_THE_GATE.items() for way in ways]
)
def test_every_wait_at_the_gate_has_a_way_out(settings, script, kind, strand):
    job = Job.objects.filter(pk=strand(settings).id)
    assert Key.objects.get(pk=job.get().blocked_on).kind == kind
    script[:] = ["done"]
    for key in Key.objects.all():  # An hour passes.
        key.starts = [[until - 3600, count] for until, count in key.starts]
        key.paused_until = key.paused_until and key.paused_until - 3600
        key.check_at = key.check_at and key.check_at - 3600
        key.save()

    # Unlike `deadletter reap`, the service looks only at the keys that are due.
    Admitter().run()
    inline.run_once()

    assert job.get().state == "succeeded"
