"""Tasks that the tests give schedules through OVERRIDES."""

from decimal import Decimal

from django_deadletter import current_job, schedules, task
from tests.testapp import tasks

ticks = []


@task
def report():
    ticks.append(current_job().scheduled_at.timestamp())
    if tasks.script:
        raise tasks.script.pop(0)


@task(aliases=["tests.testapp.periodic.report"])
def renamed(): ...


@task
def needs(tenant): ...


bills = []


@task(secret_args=["pin"], tags=["shop:{shop}"])
def bill(shop: int, amount: Decimal = Decimal(1), pin: str = "", note: str = ""):
    bills.append((shop, amount, pin, note))


@task(secret_args=["pin"])
def sign_up(pin: str):
    schedules.set("shop", bill, cron="@hourly", kwargs={"shop": 1, "note": pin})
