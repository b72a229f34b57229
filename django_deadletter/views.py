"""The metrics and health views, which a project adds to its own URLs."""

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from .monitoring.health import summary
from .monitoring.metrics.access import has_token, is_closed, outside_transactions, refusal

__all__ = ["health", "metrics"]

_TEXT = "text/plain; charset=utf-8"


@outside_transactions
@login_not_required
@never_cache
@require_safe
def metrics(request: HttpRequest) -> HttpResponse:
    """Serve the metrics to a request with the token, or to any if the project made them public."""
    if why := refusal(request):
        if is_closed():
            return HttpResponse(f"{why}\n", _TEXT, status=403)
        return HttpResponse(f"{why}\n", _TEXT, status=401, headers={"WWW-Authenticate": "Bearer"})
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
    """
    Answer 503 if a queue is stalled or the database is down, full or read-only, and 200 otherwise.

    Only a request with the metrics token is told why. Public metrics do not change that, because
    a project that blocks them at its proxy still lets an uptime monitor reach this view.
    """
    data = summary()
    is_ok = data["status"] == "ok"
    if not has_token(request):
        data = {"status": "ok" if is_ok else "failing"}
    return JsonResponse(data, status=200 if is_ok else 503)
