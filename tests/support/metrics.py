"""Reading the page of metrics, and something to read on it."""

from django.conf import settings
from django.test import Client, override_settings
from prometheus_client.parser import text_string_to_metric_families

from django_deadletter import errors
from django_deadletter.core.records import SlotState
from django_deadletter.models import Key
from django_deadletter.services.replay import driver
from django_deadletter.store import leases
from tests.support import doubts, inline, letters
from tests.testapp import tasks

WITH_TOKEN = {"METRICS_TOKEN": "s3cret"}
TOKEN = {"Authorization": "Bearer s3cret"}


def parse(text):
    """Values by name, without its prefix, and then label values in the order of their labels."""
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    found = {
        (s.name.removeprefix("deadletter_"), *dict(sorted(s.labels.items())).values()): s.value
        for s in samples
    }
    assert len(found) == len(samples), "A series is on the page twice."
    return found


def page():
    """The view's text, for a request that has the token."""
    given = {"SERVICES": {"mail": {}}, **getattr(settings, "DEADLETTER", {}), **WITH_TOKEN}
    with override_settings(DEADLETTER=given):
        return Client().get("/metrics", headers=TOKEN).text


def scrape():
    return parse(page())


def a_bit_of_everything():
    letters.replay(letters.person("everyone"), letters.dead())
    driver.drive()
    tasks.script[:] = [errors.Transient(), errors.Skip("declined")]
    inline.drain()
    doubts.in_doubt()
    tasks.echo.enqueue()
    for kind in Key.Kind.TASK_PAUSE, Key.Kind.LIMIT:
        Key.objects.create(kind=kind, digest=kind, task=tasks.flows.module_path, paused_at=1)
    leases.renew("worker", [], [SlotState("0.0", 0.5)], after_outage=False)
