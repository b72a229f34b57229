"""Tasks that the tests give schedules through OVERRIDES."""

from django_deadletter import current_job, task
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
