"""What a visitor can do. A row and its jobs are committed together, or not at all."""

from django.db import transaction

from . import tasks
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
