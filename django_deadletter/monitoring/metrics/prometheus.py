"""Serves the metrics in Prometheus's format, on our own page and on django-prometheus's."""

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
        """Return nothing, or registering would query the database before Django is ready."""
        return []

    def collect(self) -> Iterable[Metric]:
        """Return the metrics. Raising would cost the page everyone else's metrics too."""
        try:
            return [families.database_up(True), *families.of(snapshot.take())]
        except Error as error:
            # Only the class is logged, because the text may quote the connection's settings.
            logger.warning("The metrics could not be read: %s", type(error).__name__)
            # An exporter's thread serves no request, so Django never closes its connection.
            if not db.connection().in_atomic_block:
                db.connection().close()
        except Exception:
            logger.exception("The metrics could not be read.")
        return [families.database_up(False)]


class _PublicCollector(_Collector):
    """The collector for the global registry, whose readers are not asked for the token."""

    def collect(self) -> Iterable[Metric]:
        return super().collect() if is_public() else []


_PUBLIC = _PublicCollector()


def page() -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector())
    return generate_latest(registry)


def join_django_prometheus() -> None:
    """
    Add our metrics to django-prometheus's page.

    Call it before the project's URLs are loaded. A second call does nothing.
    """
    from django_prometheus import exports  # type: ignore[import-untyped]

    original = exports.ExportToDjangoView
    if getattr(original, "has_deadletter_metrics", False):
        return

    # In multiprocess mode that view ignores the global registry, and it offers no hook.
    # A site-wide cache would hand the answer to a request with the token to everyone else.
    @outside_transactions
    @never_cache
    @wraps(original)
    def view(request: HttpRequest) -> HttpResponse:
        response: HttpResponse = original(request)
        multiprocess = {"PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"} & set(os.environ)
        if why := refusal(request):
            response.write(f"# {why}\n")
        elif multiprocess or not is_public():
            response.write(page())
        return response

    view.has_deadletter_metrics = True  # type: ignore[attr-defined]
    exports.ExportToDjangoView = view
    REGISTRY.register(_PUBLIC)
