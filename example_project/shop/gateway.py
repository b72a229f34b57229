"""
The shop's client for its provider.

Most errors are left alone: the queue knows what urllib's 401, 429 or refused connection means.
"""

import json
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from django.conf import settings

from django_deadletter import errors

from .models import Order

# The provider is on loopback, which a proxy from the environment could not reach.
_opener = build_opener(ProxyHandler({}))


class CardDeclined(errors.InvalidInput):
    pass


def charge(order: Order, card_token: str, idempotency_key: str) -> dict[str, Any]:
    data = {"source": card_token, "amount": order.cents, "receipt_email": order.email}
    try:
        return _post("charges", data, {"Idempotency-Key": idempotency_key})
    except HTTPError as error:
        if error.code == 402:
            raise CardDeclined(reason="card_declined", performed=False) from error
        raise


def refund(order: Order, cents: int, idempotency_key: str) -> dict[str, Any]:
    data = {"charge": order.charge_id, "amount": cents, "receipt_email": order.email}
    return _post("refunds", data, {"Idempotency-Key": idempotency_key})


def send_mail(address: str, subject: str) -> dict[str, Any]:
    try:
        return _post("mail", {"to": address, "subject": subject})
    except HTTPError as error:
        if error.code == 422:
            raise errors.InvalidInput(
                "The provider refused the address.", reason="invalid_recipient", performed=False
            ) from error
        if error.code == 503:
            # A 5xx leaves an effect in doubt. This provider promises that its 503 sent nothing.
            wait = float(error.headers.get("Retry-After", 0))
            raise errors.Transient(
                "The provider is unavailable.", reason="http_503", retry_after=wait, performed=False
            ) from error
        raise


def book_parcel(order: Order) -> dict[str, Any]:
    return _post("parcels", {"order": order.pk, "email": order.email})


def fetch_invoice(order: Order) -> str:
    return str(_post("invoices", {"order": order.pk, "email": order.email})["document"])


def mend_provider() -> None:
    """End all its faults, which only a stand-in provider allows."""
    _opener.open(f"{settings.PROVIDER_URL}/mode", b"mode=healthy", timeout=10).close()


def _post(
    resource: str, data: dict[str, Any], headers: dict[str, str] | None = None
) -> dict[str, Any]:
    url = f"{settings.PROVIDER_URL}/v1/{resource}"
    request = Request(url, json.dumps(data).encode(), headers or {})
    request.add_header("Authorization", f"Bearer {settings.PROVIDER_API_KEY}")
    request.add_header("Content-Type", "application/json")
    with _opener.open(request, timeout=10) as response:
        return dict(json.load(response))
