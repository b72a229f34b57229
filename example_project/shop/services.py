"""What a visitor can do. A row and its jobs are committed together, or not at all."""

from django.db import transaction

from django_deadletter import send_event

from . import flows, tasks
from .models import Customer, Order


@transaction.atomic
def sign_up(email: str) -> None:
    customer = Customer.objects.create(email=email)
    tasks.send_welcome_email.enqueue(send_id=customer.pk, address=email)


@transaction.atomic
def place_order(email: str, card_token: str) -> None:
    order = Order.objects.create(email=email)
    tasks.pay_order.enqueue(order_id=order.pk, card_token=card_token)
    tasks.archive_invoice.enqueue(order_id=order.pk)


@transaction.atomic
def order_parcel(email: str, patience: float = 60) -> Order:
    order = Order.objects.create(email=email)
    flows.fulfil_order.enqueue(order_id=order.pk, card_token="tok_visa", patience=patience)
    return order


def settle(order: Order) -> bool:
    """Take the provider's word that a payment has settled. Return False if that is no news."""
    return send_event(flows.settled(order.pk), {"by": "card"})
