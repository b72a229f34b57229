"""Errors of the real Stripe SDK, pointed at the stand-in provider."""

import pytest
import stripe
from provider import API_KEY, Provider

from tests.support.failures import raised, verdict
from tests.support.ports import free_port
from tests.support.stand_ins import WebServer


@pytest.fixture(autouse=True)
def provider(monkeypatch):
    with Provider() as running:
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(stripe, "api_base", running.url)
        monkeypatch.setattr(stripe, "enable_telemetry", False)
        yield running


def charge(url, **options):
    client = stripe.RequestsClient(timeout=10)
    stripe.StripeClient(
        API_KEY, base_addresses={"api": url}, max_network_retries=0, http_client=client
    ).v1.charges.create({"source": options.pop("source", "tok_visa")}, options)


@pytest.mark.parametrize(
    ("mode", "source", "expected"),
    [
        ("healthy", "tok_declined", ("invalid_input", "http_402", False)),
        ("healthy", "", ("invalid_input", "http_400", False)),
        ("outage", "tok_visa", ("transient", "http_503", None)),
        ("expired_key", "tok_visa", ("unauthorized", "http_401", False)),
        ("throttled", "tok_visa", ("throttled", "http_429", False)),
    ],
)
def test_stripes_errors_are_recognised(provider, mode, source, expected):
    provider.service.switch(mode)
    assert verdict(raised(charge, provider.url, source=source)) == expected


def test_stripes_refused_connection_is_transient():
    error = raised(charge, f"http://127.0.0.1:{free_port()}")
    assert verdict(error) == ("transient", "connection_refused", False)


def test_a_key_that_stripe_has_seen_with_other_parameters_leaves_doubt(provider):
    charge(provider.url, idempotency_key="one")
    error = raised(charge, provider.url, idempotency_key="one", source="tok_other")
    assert verdict(error) == ("invalid_input", "http_400", None)


def test_a_key_that_is_in_use_is_retried_and_leaves_doubt():
    with WebServer((409, {}, b'{"error": {"type": "idempotency_error"}}')) as server:
        assert verdict(raised(charge, server.url)) == ("transient", "http_409", None)


def test_a_missing_stripe_key_performed_nothing():
    assert verdict(raised(stripe.Charge.create)) == ("unauthorized", "no_api_key", False)
