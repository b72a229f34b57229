"""The project that the dumps come from. Stored jobs name these tasks, so none may go or move."""

import logging
from datetime import UTC, datetime, timedelta

import django_deadletter
from django_deadletter import current_job, effect, enqueue_many, gather, sleep, task, wait_for
from django_deadletter.policy import sources

SETTINGS = {
    "SECRET_KEY": "the key of the stored dumps",
    "DEADLETTER": {
        # A dump gets older, and its jobs must neither run out of time nor be pruned.
        "POLICY": {"retry_window": timedelta(days=30000), "owner": "shop@example.com"},
        "RETENTION": dict.fromkeys(["jobs", "dead_letters", "keys", "audit_entries"]),
        "MIDDLEWARE": [f"{__name__}.Tenant"],
        "TASK_MODULES": [__name__],
        "CODE_VERSION": "the dump's",
        "LEASE": 3,
        "REPLAY_CANARY": 1,
        "SERVICES": {"courier": {"concurrency_limit": 5, "rate_limit": "100/s"}},
    },
}
AWKWARD = {"z": "é\0\ud800'\"\\\n🙂", "a": [2**70, 0.1, None, True]}
BYTES = b"\xff\x00card-of-order-7"
FAR_OFF = datetime(2100, 1, 1, tzinfo=UTC)

# The error that each step raises next, and the steps that were reached.
errors = {}
steps = []


def step(name, *details):
    if name in errors:
        raise errors.pop(name)
    steps.append((name, *details))
    return list(details)


class Tenant:
    def capture(self, task):
        return {"tenant": "acme"}


class Broker(sources.Source):
    """Another queue, whose own workers run `theirs`."""

    name = "stored"

    def find(self, task):
        return theirs if task == "theirs" else None

    def send(self, job):
        step("sent", job.ticket.origin, job.message)


def theirs(amount): ...


def decode(body):
    step("decode", body)
    return {"size": len(body)}


@task(decode=decode)
def read(size): ...


@task
def echo(value):
    step("echo")
    return value


@task(
    idempotency_key="order:{order}",
    secret_args=["card"],
    tags=["order:{order}"],
    aliases=["shop.tasks.old_pay"],
    version=2,
)
def pay(order: int, card: str, note: str = ""):
    # Each of these repeats the secret, and so is stored encrypted.
    charge = effect("charge", lambda key: step("charge", order, card))
    job = current_job()
    found = {"checkpoint": job.checkpoint, "tenant": job.metadata["tenant"]}
    job.save_checkpoint(card)
    step("between")
    effect("receipt", lambda key: step("receipt", order))
    return {"charge": charge, "card": card, "note": note, **found}


@task
def release(hold):
    step("release", hold)


@task(idempotency_key="parcel:{order}", secret_args=["card"])
def ship(order: int, card: str, is_patient: bool = True):
    # It repeats the secret, and so is stored encrypted.
    reserved = django_deadletter.step("reserve", lambda: step("reserve", order, card))
    effect("hold", lambda key: step("hold", order), undo=release)
    current_job().set_progress(1, 3, "reserved")
    paid = wait_for(f"paid:{order}", timeout=FAR_OFF if is_patient else 0)
    sleep("cool off", FAR_OFF)
    return [reserved, paid]


@task(retention=None)
def bill(customer: int):
    step(f"bill {customer}")
    return customer


@task
def bill_everyone():
    def bills(*customers):
        return lambda: enqueue_many(bill, [{"customer": each} for each in customers])

    ended = gather("first", bills(1)), gather("rest", bills(2, 3), timeout=FAR_OFF)
    return [[each.succeeded, [result.return_value for result in each.results()]] for each in ended]


@task(keep_log=True)
def chatty():
    logging.getLogger(__name__).info("Said %s", AWKWARD["z"])
    step("chatty")
    echo.enqueue("its child")


@task(needs_approval=True)
def refund():
    step("refund")


@task(ordering_key="account:{account}")
def book(account: int, entry: int):
    step("book", entry)


@task(concurrency_key="{tenant}", concurrency_limit=2, rate_limit="100/m", breaker=1)
def sync(tenant: str):
    step("sync")


@task(unique_key="{product}")
def reindex(product: int): ...


@task(unique_key="{product}", debounce=timedelta(days=1))
def publish(product: int, title: str):
    step("publish", title)


@task(uses=["courier"], fair_key="{shop}")
def deliver(shop: int):
    step("deliver", shop)


@task
def notify():
    try:
        effect("text", lambda key: step("text"))
    except django_deadletter.errors.Throttled:
        effect("letter", lambda key: step("letter"), repeat_within=60)
    step("notified")


@task
def pack():
    effect("label", lambda key: step("label"))
    step("packed")


@task(schedule=0.1)
def tick(): ...


@task(schedule={"cron": "0 0 29 2 *", "timezone": "Europe/Paris"}, aliases=["shop.tasks.old_leap"])
def leap(): ...
