"""What the demo starts with: its logins, and a bad day at the provider."""

from django.contrib.auth.models import Group, User
from provider import Provider

from django_deadletter import console, enqueue_many
from django_deadletter.models import DeadLetter, Job

from . import flows, services, tasks
from .models import Customer, Order

FLAKY = "customer@flaky.example"
READERS = "@readers.example"
PASSWORD = "demo"
LOGINS = {
    "admin": None,
    "viewer": "Dead letter viewers",
    "operator": "Dead letter operators",
    "supervisor": "Dead letter supervisors",
}


def create_logins() -> None:
    for username, group in LOGINS.items():
        user, _ = User.objects.get_or_create(username=username)
        user.is_staff, user.is_superuser = True, group is None
        if not user.password:  # A new hash would log out the last run's sessions.
            user.set_password(PASSWORD)
        user.save()
        if group:
            user.groups.add(Group.objects.get(name=group))


def start_incidents(provider: Provider) -> None:
    """Each fault hits one mail domain only, so they can all happen at once."""
    for mode in ["outage", "flaky", "throttled", "expired_key", "slow", "corrupt"]:
        provider.service.switch(mode, only=f"@{mode.replace('_', '-')}.example", retry_after="3")

    # One invoice times out, and the other crashes its process.
    for email in ["customer@slow.example", "customer@corrupt.example"]:
        tasks.archive_invoice.enqueue(order_id=Order.objects.create(email=email).pk)
    # The mail goes out, but the answer comes too late: an effect in doubt.
    services.sign_up("customer@slow.example")
    services.place_order("customer@expired-key.example", "tok_visa")
    # Nobody knows whether it was charged, but the provider honours its key: it is ready to replay.
    tasks.pay_order.enqueue(Order.objects.create(email="buyer@outage.example").pk, "tok_visa")
    services.sign_up("customer@throttled.example")
    services.sign_up("alex@@example.com")
    # Three times the canary, so a replay during the outage halts with most of them untouched.
    for number in range(1, 31):
        services.sign_up(f"customer{number}@outage.example")
    returned = Order.objects.create(
        email="returns@outage.example", status=Order.Status.PAID, charge_id="last_week"
    )
    tasks.refund_order.enqueue(order_id=returned.pk, cents=returned.cents)

    # These make no dead letter.
    services.sign_up("customer@example.com")
    services.place_order("customer@example.com", "tok_visa")
    # The card is charged and the answer is a 503, twice. The order is paid, with one charge.
    services.place_order(FLAKY, "tok_visa")
    services.place_order("customer@example.com", "tok_declined")


def start_flows() -> None:
    """Order two parcels, of which one gets its webhook, and bill the subscribers."""
    # This webhook comes before its wait begins, which is no harm.
    services.settle(services.order_parcel("parcel@example.com"))
    services.order_parcel("no-webhook@example.com", patience=2)
    for email in (
        *(f"subscriber{n}@example.com" for n in range(3)),
        "subscriber@outage.example",
    ):
        Customer.objects.get_or_create(email=email, subscribed=True)
    flows.bill_everyone.enqueue()


def flows_are_at_rest() -> bool:
    """Whether all that is left of them waits for a person."""
    unfinished = Job.objects.filter(finished_at=None, task__startswith=f"{flows.__name__}.")
    return not unfinished.exclude(task=flows.bill_everyone.module_path, state="waiting").exists()


def story_of_the_flows() -> str:
    shipped = Order.objects.filter(email="parcel@example.com").latest("pk")
    forgotten = Order.objects.filter(email="no-webhook@example.com").latest("pk")
    billing = Job.objects.filter(task=flows.bill_everyone.module_path).latest("pk")
    dead = DeadLetter.objects.filter(job__parent=billing.pk, state="open").count()
    return (
        f"{shipped} got its webhook, and is {shipped.status}. {forgotten} got none, and is still "
        f"{forgotten.status}.\nThe billing is {billing.state}, with {dead} of its bills dead."
    )


def start_outage(provider: Provider) -> list[str]:
    """Send a newsletter while its provider is down. Return the ids of the jobs."""
    provider.service.switch("outage", only=READERS)
    # Each run of the demo has its own readers, as none gets the newsletter twice.
    run = Order.objects.count()
    readers = ({"address": f"reader{number}.{run}{READERS}"} for number in range(40))
    return enqueue_many(tasks.send_newsletter, readers)


def end_outage(provider: Provider) -> None:
    provider.service.switch("healthy", only=READERS)


def story_of_the_outage(provider: Provider, job_ids: list[str]) -> str:
    recipients = provider.service.counts()["recipients"]
    mails = [count for address, count in recipients.items() if address.endswith(READERS)]
    dead = DeadLetter.objects.filter(job__in=job_ids).count()
    return (
        f"The newsletter's outage has healed by itself: {len(mails)} readers got {sum(mails)} "
        f"mails, and {dead} of its jobs died."
    )


def ask_for_approval() -> None:
    """Replay the refund as the operator, which leaves it waiting for the supervisor."""
    operator = User.objects.get(username="operator")
    refunds = DeadLetter.objects.filter(task=tasks.refund_order.module_path, state="open")
    if (preview := console.preview(refunds, user=operator)).ready:
        console.replay(preview, user=operator, reason="The customer asks for the money", now=True)


def story_of_the_flaky_order(provider: Provider) -> str:
    order = Order.objects.filter(email=FLAKY).latest("pk")
    charges = provider.service.counts()["charged"].get(FLAKY, 0)
    times = "once" if charges == 1 else f"{charges} times"
    return f"Order {order.pk} met two 503s. It is {order.status}, and was charged {times}."
