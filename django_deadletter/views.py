"""Views for machines. A project adds the ones that it wants to its URLs."""

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from .monitoring.health import summary
from .monitoring.metrics.access import has_token, outside_transactions

__all__ = ["health", "metrics"]

_TEXT = "text/plain; charset=utf-8"


@outside_transactions
@login_not_required
@never_cache
@require_safe
def metrics(request: HttpRequest) -> HttpResponse:
    if not has_token(request):
        headers = {"WWW-Authenticate": "Bearer"}
        return HttpResponse("Send the metrics token.\n", _TEXT, status=401, headers=headers)
    try:
        from .monitoring.metrics.prometheus import CONTENT_TYPE, page
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("prometheus_client"):
            raise
        advice = 'The metrics need prometheus-client: pip install "django-deadletter[prometheus]"\n'
        return HttpResponse(advice, _TEXT, status=501)
    return HttpResponse(page(), CONTENT_TYPE)


@outside_transactions
@login_not_required
@never_cache
@require_safe
def health(request: HttpRequest) -> HttpResponse:
    """503 if a queue is stalled or the database is down."""
    data = summary()
    return JsonResponse(data, status=200 if data["status"] == "ok" else 503)
