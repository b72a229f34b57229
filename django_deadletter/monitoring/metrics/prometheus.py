"""The metrics as a page, and their place on django-prometheus's own."""

import logging
import os
from collections.abc import Iterable
from functools import wraps

from django.db import Error
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ...store import db
from . import families, snapshot
from .access import is_public, outside_transactions, refusal

logger = logging.getLogger("django_deadletter")

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Collector(Collector):
    def describe(self) -> Iterable[Metric]:
        """Without it, registering would query the database, before Django is ready."""
        return []

    def collect(self) -> Iterable[Metric]:
        """It never raises, which would cost the page everyone else's metrics too."""
        try:
            return [families.database_up(True), *families.of(snapshot.take())]
        except Error as error:
            # Its text may quote the connection's settings.
            logger.warning("The metrics could not be read: %s", type(error).__name__)
            # An exporter's own thread has no end of a request to do this for it.
            if not db.connection().in_atomic_block:
                db.connection().close()
        except Exception:
            logger.exception("The metrics could not be read.")
        return [families.database_up(False)]


class _Public(_Collector):
    """For the global registry, whose readers are not asked for the token."""

    def collect(self) -> Iterable[Metric]:
        return super().collect() if is_public() else []


_PUBLIC = _Public()


def page() -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector())
    return generate_latest(registry)


def join_django_prometheus() -> None:
    """Before the project's URLs are loaded. It may be called twice, as `ready()` may."""
    from django_prometheus import exports  # type: ignore[import-untyped]

    stock = exports.ExportToDjangoView
    if getattr(stock, "has_deadletter_metrics", False):
        return

    # In multiprocess mode that view ignores the global registry, and it offers no hook.
    # A site-wide cache would hand the answer to a request with the token to everyone else.
    @outside_transactions
    @never_cache
    @wraps(stock)
    def view(request: HttpRequest) -> HttpResponse:
        response: HttpResponse = stock(request)
        multiprocess = {"PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"} & set(os.environ)
        if why := refusal(request):
            response.write(f"# {why}\n")
        elif multiprocess or not is_public():
            response.write(page())
        return response

    view.has_deadletter_metrics = True  # type: ignore[attr-defined]
    exports.ExportToDjangoView = view
    REGISTRY.register(_PUBLIC)
