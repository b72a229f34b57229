"""The stand-in provider, whose counts other tests trust."""

import httpx
import pytest
from provider import API_KEY, Provider


@pytest.fixture
def api():
    headers = {"Authorization": f"Bearer {API_KEY}", "Idempotency-Key": "one"}
    with (
        Provider() as provider,
        httpx.Client(base_url=provider.url, headers=headers, trust_env=False) as client,
    ):
        yield client


def test_a_repeated_key_charges_once_but_mails_twice(api):
    for _ in range(2):
        assert api.post("/v1/charges", json={"source": "tok_visa"}).json()["id"] == "charges_1"
        api.post("/v1/mail", json={"to": "a@example.com"})
    assert api.get("/counts").json() == {
        "requests": {"charges": 2, "mail": 2},
        "done": {"charges": 1, "mail": 2},
        "charged": {"": 1},
        "recipients": {"a@example.com": 2},
    }


def test_a_fault_can_hit_some_requests_only_and_ends_with_recovery(api):
    def statuses():
        return [api.post("/v1/mail", data={"to": f"a@{x}.example"}).status_code for x in "xy"]

    api.post("/mode", data={"mode": "outage", "only": "@x.example"})
    assert statuses() == [503, 200]
    api.post("/mode", data={"mode": "healthy"})
    assert statuses() == [200, 200]


def test_an_unknown_mode_is_refused_with_the_known_ones(api):
    response = api.post("/mode", data={"mode": "broken"})
    assert response.status_code == 400
    assert "outage" in response.text
