import logging
import time
from datetime import timedelta

from django.core.validators import validate_email
from django.db.models import Sum

from django_deadletter import current_job, effect, errors, task

from . import gateway, pdf
from .models import Customer, Order

logger = logging.getLogger(__name__)


def can_be_welcomed(send_id: int, address: str) -> None:
    """A dry run asks this, so nobody replays an address that will be refused again."""
    Customer.objects.get(pk=send_id)
    validate_email(address)


@task(
    idempotency_key="welcome:{send_id}",
    side_effects=["sends an email"],
    precheck=can_be_welcomed,
    owner="marketing",
)
def send_welcome_email(send_id: int, address: str) -> None:
    effect("welcome", lambda key: gateway.send_mail(address, "Welcome to the shop"))
    Customer.objects.filter(pk=send_id).update(welcomed=True)


@task(
    idempotency_key="newsletter:{address}",
    side_effects=["sends an email"],
    owner="marketing",
)
def send_newsletter(address: str) -> None:
    effect("newsletter", lambda key: gateway.send_mail(address, "This week in the shop"))


@task(
    timeout=30,
    idempotency_key="order:{order_id}",
    tags=["order:{order_id}"],
    side_effects=["charges a card", "sends an email"],
    secret_args=["card_token"],
    owner="payments",
    replay_rate=5,
)
def pay_order(order_id: int, card_token: str) -> None:
    orders = Order.objects.filter(pk=order_id)
    order = orders.get()
    logger.info("Charging %d cents for order %d", order.cents, order_id)
    try:
        # The provider honours a key for a day, so until then it is safe to ask again.
        charge = effect(
            "charge",
            lambda key: gateway.charge(order, card_token, idempotency_key=key),
            repeat_within=timedelta(hours=23),
        )
    except gateway.CardDeclined:
        orders.update(status=Order.Status.DECLINED)
        raise errors.Skip("card_declined") from None
    orders.update(status=Order.Status.PAID, charge_id=charge["id"])
    logger.info("The charge is %s. Sending the receipt.", charge["id"])
    # Mail has no key. If its outcome is unknown, a person decides.
    subject = f"Your receipt for order {order_id}"
    effect("receipt", lambda key: gateway.send_mail(order.email, subject))


@task(
    idempotency_key="refund:{order_id}",
    tags=["order:{order_id}"],
    side_effects=["pays money back"],
    owner="payments",
    # Money leaves the shop, so a second person has to agree to a replay.
    needs_approval=True,
)
def refund_order(order_id: int, cents: int) -> None:
    order = Order.objects.get(pk=order_id)
    effect(
        "refund",
        lambda key: gateway.refund(order, cents, idempotency_key=key),
        repeat_within=timedelta(hours=23),
    )
    Order.objects.filter(pk=order_id).update(status=Order.Status.REFUNDED)


@task(timeout=2, tags=["order:{order_id}"], side_effects=[], owner="accounts")
def archive_invoice(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    logger.info("Fetching and stamping the invoice of order %d", order_id)
    order.invoice = pdf.stamp(gateway.fetch_invoice(order), f"archived by job {current_job().id}")
    order.save(update_fields=["invoice"])


@task(side_effects=[], owner="accounts")
def add_up_takings() -> int:
    """The settings give it a schedule. Its result is in cents."""
    paid = Order.objects.filter(status=Order.Status.PAID)
    return int(paid.aggregate(total=Sum("cents", default=0))["total"])


@task(side_effects=[], owner="accounts")
def export_orders() -> str:
    """Its result is CSV. The shop's page shows its progress."""
    orders, lines = Order.objects.order_by("pk"), ["order,cents,status"]
    for done, order in enumerate(orders, 1):
        lines.append(f"{order.pk},{order.cents},{order.status}")
        time.sleep(min(0.3, 5 / len(orders)))  # So that you can watch.
        current_job().set_progress(done, len(orders), note=f"Order {order.pk}")
    return "\n".join(lines)


@task(ordering_key="customer:{customer_id}", side_effects=[], owner="marketing")
def change_email(customer_id: int, address: str) -> None:
    """`manage.py read_customers` runs it on each message of a stream."""
    customer = Customer.objects.get(pk=customer_id)
    validate_email(address)
    customer.email = address
    customer.save(update_fields=["email"])
