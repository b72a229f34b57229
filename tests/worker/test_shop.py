"""The example shop takes one payment, wherever its worker is killed."""

import os
import signal

import pytest
from provider import API_KEY
from shop import tasks
from shop.models import Order

from django_deadletter.models import Effect
from tests.support.workers import SHORT_LEASE, wait_for

# Where it is killed: how the job ends, the requests for a charge, and the receipts sent.
POINTS = {
    "before charge": ("succeeded", 1, 1),
    "charge not yet sent": ("succeeded", 1, 1),
    "charge not yet recorded": ("succeeded", 2, 1),
    "after charge": ("succeeded", 1, 1),
    "before receipt": ("succeeded", 1, 1),
    # Mail has no key, and from here the two look the same.
    "receipt not yet sent": ("dead", 1, 0),
    "receipt not yet recorded": ("dead", 1, 1),
    "after receipt": ("succeeded", 1, 1),
}
KILLS = [
    *(("child", point) for point in POINTS),
    ("worker", "charge not yet recorded"),
    ("worker", "receipt not yet recorded"),
    ("worker", "after receipt"),
]


@pytest.mark.parametrize(("victim", "point"), KILLS)
def test_a_killed_payment_happens_once_or_says_that_it_is_in_doubt(
    workers, provider, victim, point
):
    state, charge_requests, receipts = POINTS[point]
    order = Order.objects.create(email="customer@example.com")
    result = tasks.pay_order.enqueue(order.pk, "tok_visa")
    shop = {
        "PROVIDER_URL": provider.url,
        "PROVIDER_API_KEY": API_KEY,
        "deadletter": {"MIDDLEWARE": ["tests.worker.shop_stops.Stops"]},
        "env": {"TEST_STOP_AT": point},
        "lease": SHORT_LEASE if victim == "worker" else 30,
    }
    worker = workers.start("--processes", 1, **shop)
    (stopped,) = workers.wait_for_marks("stopped")

    if victim == "child":
        os.kill(stopped["pid"], signal.SIGKILL)
    else:
        worker.signal_tree(signal.SIGKILL)
        workers.start("--processes", 1, **shop)

    job = wait_for(result, state)
    counts = provider.service.counts()
    assert (counts["done"]["charges"], counts["requests"]["charges"]) == (1, charge_requests)
    assert counts["requests"].get("mail", 0) == counts["done"].get("mail", 0) == receipts
    order.refresh_from_db()
    assert (order.status, order.charge_id) == ("paid", "charges_1")
    effects = dict(Effect.objects.values_list("name", "state"))
    if state == "succeeded":
        assert (job.attempts, effects) == (2, {"charge": "done", "receipt": "done"})
    else:
        assert (job.attempts, effects) == (1, {"charge": "done", "receipt": "started"})
        assert job.dead_letter.category == "effect_in_doubt"
        assert job.dead_letter.reason.startswith("effect 'receipt' in doubt")
