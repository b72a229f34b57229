"""Every wait at the gate ends by itself."""

import pytest

from django_deadletter import effect, enqueue_many
from django_deadletter.maintenance.admitter import Admitter
from django_deadletter.models import Job, Key
from django_deadletter.store import db as store
from django_deadletter.store import pauses
from django_deadletter.testing.clock import pass_time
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


def in_an_outage(**policy):
    def strand(settings):
        settings.DEADLETTER = {"POLICY": policy}
        tasks.script[:] = [lambda: effect("charge", fails)] * 5
        enqueue_many(tasks.flows, [{}] * 5)
        inline.run_once()
        result = tasks.flows.enqueue()
        inline.claim()
        return result

    def fails(key):
        raise TimeoutError

    return strand


def behind_a_service(settings):
    settings.DEADLETTER = {"SERVICES": {"crm": {"rate_limit": "1/m"}}, "POLICY": {"uses": ["crm"]}}
    _, result = tasks.flows.enqueue(), tasks.flows.enqueue()
    inline.claim(2)
    return result


def paused(kind, name):
    def strand(settings):
        settings.DEADLETTER = {"POLICY": {"uses": ["crm"]}}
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
    Key.Kind.SERVICE_PAUSE: [paused(Key.Kind.SERVICE_PAUSE, "crm")],
    Key.Kind.SERVICE_LIMIT: [behind_a_service],
    Key.Kind.OUTAGE: [in_an_outage()],
    Key.Kind.SERVICE_OUTAGE: [in_an_outage(uses=["crm"])],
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
    pass_time(3600)

    # Unlike `deadletter reap`, the service looks only at the keys that are due.
    Admitter().run()
    inline.run_once()

    assert job.get().state == "succeeded"
