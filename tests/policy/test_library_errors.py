"""Errors of the standard library and Django, and odd ones."""

import errno
import http.client
import smtplib
import urllib.error
import urllib.request
from types import SimpleNamespace

import pytest
import requests
import stripe
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.core.validators import validate_email

from django_deadletter import errors
from django_deadletter.policy.recognise import recognise
from tests.support.failures import raised, verdict
from tests.support.ports import free_port
from tests.support.stand_ins import MailServer


def mail(refusals, recipients=("a@example.com",)):
    """Send through a server that answers these lines with these codes, or hangs up for None."""

    with MailServer(refusals) as server, smtplib.SMTP("127.0.0.1", server.port, "shop") as client:
        client.login("shop", "password")
        client.sendmail("shop@example.com", list(recipients), "body")


@pytest.mark.parametrize(
    ("refusals", "expected"),
    [
        ({"auth": 535}, ("unauthorized", "smtp_535", False)),
        ({"auth": 454}, ("transient", "smtp_454", False)),
        ({"mail": 530}, ("unauthorized", "smtp_530", False)),
        ({"mail": 421}, ("transient", "smtp_421", False)),
        ({"rcpt": 550}, ("invalid_input", "smtp_550", False)),
        ({"rcpt": 450}, ("transient", "smtp_450", False)),
        ({".": 554}, ("invalid_input", "smtp_554", False)),
        ({".": 451}, ("transient", "smtp_451", False)),
        ({".": None}, ("transient", "connection_error", None)),
    ],
    ids=str,
)
def test_a_mail_servers_answer_decides_the_category(refusals, expected):
    assert verdict(raised(mail, refusals)) == expected


def test_mail_is_retried_while_one_refused_recipient_may_still_get_it():
    refusals = {"rcpt to:<a@": 550, "rcpt to:<b@": 450}
    error = raised(mail, refusals, ["a@example.com", "b@example.com"])
    assert verdict(error) == ("transient", "smtp_450", False)


def test_a_mail_server_that_is_down_sent_nothing():
    error = raised(smtplib.SMTP, "127.0.0.1", free_port())
    assert verdict(error) == ("transient", "connection_refused", False)


def test_other_mail_errors_are_not_transient_although_they_are_os_errors():
    assert recognise(smtplib.SMTPNotSupportedError()) is None


@pytest.mark.django_db
def test_djangos_errors_are_recognised():
    assert verdict(raised(User.objects.get, pk=0)) == ("not_found", "does_not_exist", None)
    assert verdict(raised(validate_email, "@")) == ("invalid_input", "validation_error", None)
    assert verdict(PermissionDenied()) == ("unauthorized", "permission_denied", None)


def test_another_sdks_error_is_recognised_by_its_response():
    error = Exception()
    error.response = SimpleNamespace(status_code=429, headers=object())
    assert verdict(error) == ("throttled", "http_429", False)


def test_a_status_without_a_response_or_headers_is_not_recognised():
    error = Exception()
    error.status_code = 503
    assert recognise(error) is None


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (TimeoutError(), ("transient", "timed_out", None)),
        (ConnectionRefusedError(), ("transient", "connection_refused", False)),
        (BrokenPipeError(), ("transient", "connection_error", None)),
        (OSError(errno.EHOSTUNREACH, "no route"), ("transient", "unreachable", None)),
        (FileNotFoundError(), None),
        (PermissionError(), None),
        (OSError(errno.ENOSPC, "full"), None),
        (http.client.InvalidURL(), None),
        (ValueError(ConnectionRefusedError()), None),
        (errors.Transient(), None),
        (KeyboardInterrupt(), None),
    ],
    ids=repr,
)
def test_of_the_standard_librarys_errors_only_those_of_the_network_are_transient(error, expected):
    assert verdict(error) == expected


@pytest.mark.parametrize("base", [Exception, requests.HTTPError, stripe.StripeError])
def test_an_error_whose_attributes_raise_is_not_recognised(base):
    class Odd(base):
        def __getattribute__(self, name):
            raise RuntimeError(name)

    assert recognise(Odd.__new__(Odd)) is None


def test_an_error_that_wraps_itself_is_not_recognised():
    error = urllib.error.URLError("")
    error.reason = error
    assert recognise(error) is None


@pytest.mark.parametrize("status", ["503", 503.0, None, True, 99999, [503]])
def test_a_status_of_the_wrong_kind_is_not_recognised(status):
    assert recognise(requests.HTTPError(response=SimpleNamespace(status_code=status))) is None
