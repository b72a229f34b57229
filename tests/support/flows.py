"""Tasks whose handler a test supplies."""

from django_deadletter import task
from django_deadletter.models import Effect, Job

DAY = 24 * 3600
# The body of each task, by its name. The `flow` fixture sets and clears them.
BODIES = {}


@task
def parent(n=0):
    return BODIES["parent"](n)


@task
def member(n=0):
    return BODIES["member"](n) if "member" in BODIES else n


@task(idempotency_key="order:{order}")
def keyed(order, n=0):
    return BODIES["keyed"](n)


@task
async def in_async(n=0):
    return await BODIES["in_async"](n)


def state_of(result):
    return Job.objects.get(pk=result.id).state


def journal():
    return list(Effect.objects.order_by("pk").values_list("kind", "name", "state"))
