"""The shop's tasks, tested as a project would test its own."""

from datetime import timedelta

import pytest
from shop import flows, services, tasks
from shop.models import Customer, Order

from django_deadletter import console
from django_deadletter.execution.dry_run import dry_run
from django_deadletter.models import DeadLetter, Job
from django_deadletter.testing import assert_enqueued, assert_replay_safe, run_jobs
from tests.support.letters import person

ADDRESS = "customer@example.com"


@pytest.mark.parametrize("resource", ["charges", "mail"])
def test_paying_is_safe_to_replay(provider, resource):
    order = Order.objects.create(email=ADDRESS)
    assert_replay_safe(
        tasks.pay_order, order.pk, "tok_visa", observe=lambda: done(provider).get(resource, 0)
    )


def test_refunding_is_safe_to_replay(provider):
    order = Order.objects.create(email=ADDRESS)
    assert_replay_safe(
        tasks.refund_order, order.pk, 1900, observe=lambda: done(provider).get("refunds", 0)
    )


def test_welcoming_is_safe_to_replay(provider):
    customer = Customer.objects.create(email=ADDRESS)
    assert_replay_safe(
        tasks.send_welcome_email,
        customer.pk,
        ADDRESS,
        observe=lambda: done(provider).get("mail", 0),
    )


def test_a_declined_card_is_an_expected_ending(provider):
    services.place_order(ADDRESS, "tok_declined")
    (payment,) = assert_enqueued(tasks.pay_order, card_token="tok_declined")
    run_jobs()
    job = Job.objects.get(pk=payment.id)
    assert (job.state, job.reason, job.secrets) == ("skipped", "card_declined", "")
    assert (Order.objects.get().status, done(provider)) == ("declined", {"invoices": 1})


def test_a_dry_run_tells_an_outage_from_an_address_that_will_never_work(provider):
    provider.service.switch("outage", only=ADDRESS)
    services.sign_up(ADDRESS)
    services.sign_up("alex@@example.com")
    run_jobs()
    passes = {letter.reason: dry_run(letter.job) is None for letter in DeadLetter.objects.all()}
    assert passes == {"http_503": True, "invalid_recipient": False}


def test_a_parcel_is_shipped_once_its_webhook_has_come(provider):
    order = services.order_parcel(ADDRESS)
    run_jobs(advance=timedelta(seconds=50))
    assert (Order.objects.get().status, done(provider)) == ("settling", {"charges": 1})

    assert (services.settle(order), services.settle(order)) == (True, False)
    run_jobs()

    assert (Order.objects.get().status, done(provider)) == ("shipped", {"charges": 1, "parcels": 1})


def test_a_parcel_whose_webhook_never_comes_can_be_refunded(provider):
    services.order_parcel(ADDRESS)
    run_jobs(advance=timedelta(seconds=70))
    letter = DeadLetter.objects.get(category="wait_expired")

    console.undo([letter.pk], user=person(group="supervisors"), reason="It never settled")
    run_jobs()

    assert (Order.objects.get().status, done(provider)) == (
        "refunded",
        {"charges": 1, "refunds": 1},
    )


def test_the_replay_of_a_dead_bill_sends_the_one_summary(provider):
    for email in ADDRESS, "other@outage.example":
        Customer.objects.create(email=email, subscribed=True)
    provider.service.switch("outage", only="@outage.example")
    billing = flows.bill_everyone.enqueue()
    run_jobs()
    assert done(provider) == {"charges": 1}

    provider.service.switch("healthy")
    user = person(group="supervisors")
    preview = console.preview(DeadLetter.objects.all(), user=user)
    console.replay(preview, user=user, reason="The key is new", now=True)
    run_jobs()

    billing.refresh()
    assert billing.return_value == "2 subscribers were billed, and 0 could not be"
    assert (done(provider), Order.objects.count()) == ({"charges": 2, "mail": 1}, 2)


def done(provider):
    return provider.service.counts()["done"]
