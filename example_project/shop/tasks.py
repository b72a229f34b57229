from django_deadletter import current_job, errors, task

from . import gateway, pdf
from .models import Customer, Order


@task(idempotency_key="welcome:{send_id}", side_effects=["sends an email"], owner="marketing")
def send_welcome_email(send_id: int, address: str) -> None:
    gateway.send_mail(address, "Welcome to the shop")
    Customer.objects.filter(pk=send_id).update(welcomed=True)


@task(
    timeout=30,
    idempotency_key="order:{order_id}",
    side_effects=["charges a card", "sends an email"],
    owner="payments",
    replay_rate=5,
)
def pay_order(order_id: int, card_token: str) -> None:
    orders = Order.objects.filter(pk=order_id)
    order = orders.get()
    try:
        # Retries and replays send the same key, so the provider charges the card once.
        charge = gateway.charge(order, card_token, idempotency_key=f"order-{order_id}")
    except gateway.CardDeclined:
        orders.update(status=Order.Status.DECLINED)
        raise errors.Skip("card_declined") from None
    orders.update(status=Order.Status.PAID, charge_id=charge["id"])
    gateway.send_mail(order.email, f"Your receipt for order {order_id}")


@task(timeout=2, side_effects=[], owner="accounts")
def archive_invoice(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    order.invoice = pdf.stamp(gateway.fetch_invoice(order), f"archived by job {current_job().id}")
    order.save(update_fields=["invoice"])
