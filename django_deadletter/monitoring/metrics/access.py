"""What both pages of metrics ask of a request."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.conf import settings
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest
from django.utils.crypto import constant_time_compare

from ...conf import config

View = TypeVar("View", bound=Callable[..., Any])


def has_token(request: HttpRequest) -> bool:
    """True also where none is asked for."""
    if not (token := config().METRICS_TOKEN):
        return True
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and constant_time_compare(given.strip(), token)


def outside_transactions(view: View) -> View:
    """ATOMIC_REQUESTS would fail before the view if a database is down, and may lock SQLite."""
    for alias in settings.DATABASES:
        view = non_atomic_requests(alias)(view)
    return view
