"""Jobs that wait: for a webhook, and for other jobs."""

from datetime import timedelta
from typing import Any

from django_deadletter import effect, enqueue_many, gather, step, task, wait_for

from . import gateway
from .models import Customer, Order

# The provider honours a key for a day, so until then it is safe to ask again.
KEY_LASTS = timedelta(hours=23)
FINANCE = "finance@example.com"


def settled(order_id: int) -> str:
    """The name of the event that the provider's webhook sends."""
    return f"settled:{order_id}"


@task(
    idempotency_key=lambda charge: charge["id"], side_effects=["pays money back"], owner="payments"
)
def refund_charge(charge: dict[str, Any]) -> None:
    """It undoes the charge of `fulfil_order`, when a person chooses "Undo and close"."""
    order = Order.objects.get(pk=charge["order"])
    order.charge_id = charge["id"]
    effect("refund", lambda key: gateway.refund(order, order.cents, key), repeat_within=KEY_LASTS)
    Order.objects.filter(pk=order.pk).update(status=Order.Status.REFUNDED)


@task(
    idempotency_key="order:{order_id}",
    tags=["order:{order_id}"],
    side_effects=["charges a card", "ships a parcel"],
    secret_args=["card_token"],
    owner="payments",
)
def fulfil_order(order_id: int, card_token: str, patience: float = 60) -> None:
    """Charge, wait for the webhook, then ship. A real shop would wait for days, not seconds."""
    orders = Order.objects.filter(pk=order_id)
    order = orders.get()
    charge = effect(
        "charge",
        lambda key: gateway.charge(order, card_token, key) | {"order": order_id},
        repeat_within=KEY_LASTS,
        undo=refund_charge,
    )
    step("note", lambda: orders.update(status=Order.Status.SETTLING, charge_id=charge["id"]))
    wait_for(settled(order_id), timeout=patience)
    effect("parcel", lambda key: gateway.book_parcel(order))
    orders.update(status=Order.Status.SHIPPED)


@task(side_effects=["charges a card"], owner="payments")
def bill_subscriber(customer_id: int) -> None:
    email = Customer.objects.get(pk=customer_id).email
    orders = Order.objects.filter(pk=step("order", lambda: Order.objects.create(email=email).pk))
    order = orders.get()
    charge = effect(
        "charge", lambda key: gateway.charge(order, "tok_on_file", key), repeat_within=KEY_LASTS
    )
    orders.update(status=Order.Status.PAID, charge_id=charge["id"])


@task(side_effects=["charges cards", "sends an email"], owner="accounts")
def bill_everyone() -> str:
    """Bill everyone, then send one summary. A bill that dies holds it back until its replay."""
    due = Customer.objects.filter(subscribed=True).values_list("pk", flat=True)
    bills = gather(
        "bills", lambda: enqueue_many(bill_subscriber, ({"customer_id": pk} for pk in due))
    )
    summary = f"{bills.succeeded} subscribers were billed, and {bills.failed} could not be"
    effect("summary", lambda key: gateway.send_mail(FINANCE, summary))
    return summary
