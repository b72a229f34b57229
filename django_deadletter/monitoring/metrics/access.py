"""Decides who may read the metrics and the details of the health check."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.conf import settings
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest
from django.utils.crypto import constant_time_compare

from ...core.conf import config

View = TypeVar("View", bound=Callable[..., Any])

HOW_TO_OPEN = (
    'Set DEADLETTER["METRICS_TOKEN"] and send it as a bearer token. If only your own network can '
    'reach the metrics, you may set DEADLETTER["METRICS_PUBLIC"] = True instead.'
)


def is_public() -> bool:
    """Return whether anyone may read the metrics. A token that is set is always required."""
    return config().METRICS_PUBLIC and not config().METRICS_TOKEN


def is_closed() -> bool:
    """Return whether nobody can read the metrics, which is the default."""
    return not (config().METRICS_PUBLIC or config().METRICS_TOKEN)


def refusal(request: HttpRequest) -> str | None:
    """Say in one line why this request may not read the metrics, or return None if it may."""
    if is_closed():
        return f"The metrics of django-deadletter are closed. {HOW_TO_OPEN}"
    if is_public() or has_token(request):
        return None
    return "The metrics of django-deadletter need the header Authorization: Bearer METRICS_TOKEN."


def has_token(request: HttpRequest) -> bool:
    if not (token := config().METRICS_TOKEN):
        return False
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and constant_time_compare(given.strip(), token)


def outside_transactions(view: View) -> View:
    """Exempt a view from ATOMIC_REQUESTS, which fails if a database is down and may lock SQLite."""
    for alias in settings.DATABASES:
        view = non_atomic_requests(alias)(view)
    return view
