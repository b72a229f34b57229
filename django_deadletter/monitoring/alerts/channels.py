"""The ways out for an alert. Each either sends it or raises."""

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


class NotTaken(Exception):
    """Its message is fit for the log."""


def wanted_for(alert: Alert) -> list[str]:
    wanted = {
        "log": True,
        "signal": alert_raised.receivers,
        "webhook": config().ALERT_WEBHOOK_SECRET_URL,
        "email": config().ALERT_EMAIL and (_address(alert.owner) or settings.ADMINS),
    }
    return [channel for channel, is_wanted in wanted.items() if is_wanted]


def send_signal(signal: Signal, sender: type, **arguments: Any) -> None:
    for _, answer in signal.send_robust(sender, **arguments):
        if isinstance(answer, Exception):
            raise NotTaken(f"a receiver raised {type(answer).__name__}")


def _log(alert: Alert) -> None:
    # Not an error, which a project's logging may mail to ADMINS a second time.
    details = "; ".join(alert.details())
    logger.warning(
        "Alert: %s. %s", alert.title.rstrip("."), details, extra={"alert": asdict(alert)}
    )


def _email(alert: Alert) -> None:
    # ADMINS holds pairs of name and address before Django 6.0, and addresses from then on.
    admins = (str(a[1] if isinstance(a, list | tuple) else a) for a in settings.ADMINS)
    recipients = [owner] if (owner := _address(alert.owner)) else list(admins)
    subject = f"{settings.EMAIL_SUBJECT_PREFIX}{alert.title}"
    body = "\n".join([alert.title, "", *alert.details()])
    EmailMessage(subject, body, settings.SERVER_EMAIL, recipients).send()


def _address(owner: str) -> str:
    address = parseaddr(owner)[1]
    try:
        validate_email(address)
    except ValidationError:
        return ""
    return address


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would be followed with a GET and no body, and pass for a success."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _webhook(alert: Alert) -> None:
    if not (url := config().ALERT_WEBHOOK_SECRET_URL):
        return
    # Slack reads mentions and links between < and >, even with `mrkdwn` off.
    text = escape("\n".join([alert.title, *alert.details()]), quote=False)
    body = msgspec.json.encode({"text": text, "mrkdwn": False, "alert": alert})
    headers = {"Content-Type": "application/json", "User-Agent": "django-deadletter"}
    # An error's own message may hold the URL.
    try:
        build_opener(_NoRedirects).open(Request(url, body, headers), None, _WEBHOOK_SECONDS).close()
    except HTTPError as error:
        error.close()
        raise NotTaken(f"HTTP {error.code}") from None
    except Exception as error:
        cause = error.reason if isinstance(error, URLError) else error
        raise NotTaken(type(cause).__name__) from None


CHANNELS: dict[str, Callable[[Alert], None]] = {
    "log": _log,
    "signal": lambda alert: send_signal(alert_raised, Alert, alert=alert),
    "webhook": _webhook,
    "email": _email,
}
