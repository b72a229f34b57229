"""Findings that need only the code and the settings."""

from collections.abc import Iterator
from itertools import accumulate

from django.apps import apps
from django.conf import settings

from ...core import values
from ...errors import Category
from ...payloads.redaction import Redactor
from ...policy.names import import_task_modules
from ...policy.options import ENDLESS_ATTEMPTS
from ..metrics.access import HOW_TO_OPEN, is_closed
from .context import Context, Finding, duration


def broken_modules(context: Context) -> Iterator[Finding]:
    for module, error in import_task_modules().items():
        if error:
            yield Finding(
                "error",
                "module_broken",
                module,
                f"It cannot be imported, so none of its tasks can run. {Redactor().brief(error)}",
                f'See the traceback with: manage.py shell -c "import {module}"',
            )


def short_windows(context: Context) -> Iterator[Finding]:
    for definition in context.definitions:
        policy = definition.policy
        attempts = max(policy.max_attempts.values())
        retries = range(1, attempts if attempts < ENDLESS_ATTEMPTS else 2)
        try:
            waits = list(accumulate(values.seconds(policy.backoff(n)) for n in retries))
        except Exception as error:
            yield Finding(
                "error",
                "backoff_broken",
                definition.name,
                f"Its backoff function fails, which ends a job at once. {Redactor().brief(error)}",
                "Make it return seconds or a timedelta for every attempt, counted from 1.",
            )
            continue
        if waits and not policy.window_fits_attempts and waits[-1] > policy.window:
            possible = 1 + sum(wait <= policy.window for wait in waits)
            yield Finding(
                "warning",
                "window_too_short",
                definition.name,
                f"Its retry_window of {duration(policy.window)} has room for at most "
                f"{possible} of its {attempts:,} attempts, because of the backoff between them.",
                f"Raise retry_window to {duration(waits[-1])} plus the time that the attempts and "
                f"their jitter take, shorten backoff, or set max_attempts={possible}.",
            )


def long_timeouts(context: Context) -> Iterator[Finding]:
    for definition in context.definitions:
        policy = definition.policy
        if policy.window_fits_attempts:
            continue
        if policy.timeout >= policy.window and policy.max_attempts[Category.TIMEOUT] > 1:
            yield Finding(
                "warning",
                "timeout_fills_window",
                definition.name,
                f"Its timeout of {duration(policy.timeout)} is not shorter than its retry_window "
                f"of {duration(policy.window)}, so a job that times out is never retried.",
                "Lower timeout or raise retry_window. If you mean it, set "
                'max_attempts={"timeout": 1}.',
            )


def closed_metrics(context: Context) -> Iterator[Finding]:
    """Tell a project with django-prometheus why our metrics are missing, unless it chose that."""
    has_chosen = "METRICS_PUBLIC" in getattr(settings, "DEADLETTER", {})
    if apps.is_installed("django_prometheus") and is_closed() and not has_chosen:
        yield Finding(
            "warning",
            "metrics_closed",
            "django_prometheus",
            "Its page and its exporters leave out our metrics, which are closed by default.",
            f"{HOW_TO_OPEN} To do without them, set METRICS_PUBLIC to False.",
        )
