"""The channels that carry alerts. Each is a function that sends an alert or raises."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from email.utils import parseaddr
from html import escape
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import HTTPRedirectHandler, Request, build_opener

import msgspec
from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.mail import EmailMessage
from django.core.validators import validate_email
from django.dispatch import Signal

from ...core.conf import config
from ...signals import alert_raised
from .alert import Alert

logger = logging.getLogger("django_deadletter.alerts")

FOR_PEOPLE = ("webhook", "email")
_WEBHOOK_SECONDS = 10


class DeliveryFailed(Exception):
    """A channel did not take an alert. The message holds no secret, so it may be logged."""


def wanted_for(alert: Alert) -> list[str]:
    """Return the names of the channels that are set up to carry this alert."""
    wanted = {
        "log": True,
        "signal": alert_raised.receivers,
        "webhook": config().ALERT_WEBHOOK_SECRET_URL,
        "email": config().ALERT_EMAIL and (_email_address(alert.owner) or settings.ADMINS),
    }
    return [channel for channel, is_wanted in wanted.items() if is_wanted]


def send_signal(signal: Signal, sender: type, **arguments: Any) -> None:
    for _, answer in signal.send_robust(sender, **arguments):
        if isinstance(answer, Exception):
            raise DeliveryFailed(f"a receiver raised {type(answer).__name__}")


def _send_to_log(alert: Alert) -> None:
    # It is a warning, because a project's logging may mail an error to ADMINS a second time.
    details = "; ".join(alert.details())
    logger.warning(
        "Alert: %s. %s", alert.title.rstrip("."), details, extra={"alert": asdict(alert)}
    )


def _send_email(alert: Alert) -> None:
    # ADMINS holds pairs of name and address before Django 6.0, and addresses from then on.
    admins = (str(a[1] if isinstance(a, list | tuple) else a) for a in settings.ADMINS)
    recipients = [owner] if (owner := _email_address(alert.owner)) else list(admins)
    subject = f"{settings.EMAIL_SUBJECT_PREFIX}{alert.title}"
    body = "\n".join([alert.title, "", *alert.details()])
    EmailMessage(subject, body, settings.SERVER_EMAIL, recipients).send()


def _email_address(owner: str) -> str:
    address = parseaddr(owner)[1]
    try:
        validate_email(address)
    except ValidationError:
        return ""
    return address


class _NoRedirects(HTTPRedirectHandler):
    """Refuses a redirect, which would be followed with an empty GET and pass for a success."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _send_to_webhook(alert: Alert) -> None:
    if not (url := config().ALERT_WEBHOOK_SECRET_URL):
        return
    # Slack reads mentions and links between < and >, even with `mrkdwn` off.
    text = escape("\n".join([alert.title, *alert.details()]), quote=False)
    body = msgspec.json.encode({"text": text, "mrkdwn": False, "alert": alert})
    headers = {"Content-Type": "application/json", "User-Agent": "django-deadletter"}
    # Errors are replaced, because their messages may hold the secret URL.
    try:
        build_opener(_NoRedirects).open(Request(url, body, headers), None, _WEBHOOK_SECONDS).close()
    except HTTPError as error:
        error.close()
        raise DeliveryFailed(f"HTTP {error.code}") from None
    except Exception as error:
        cause = error.reason if isinstance(error, URLError) else error
        raise DeliveryFailed(type(cause).__name__) from None


CHANNELS: dict[str, Callable[[Alert], None]] = {
    "log": _send_to_log,
    "signal": lambda alert: send_signal(alert_raised, Alert, alert=alert),
    "webhook": _send_to_webhook,
    "email": _send_email,
}
