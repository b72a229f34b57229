"""Tasks whose steps and waits a real worker runs."""

from contextlib import contextmanager

from django_deadletter import (
    agather,
    asleep,
    astep,
    await_for,
    current_job,
    enqueue_many,
    gather,
    sleep,
    step,
    task,
    wait_for,
)
from tests.testapp.models import Entry
from tests.testapp.worker_tasks import hold, mark

DAY = 24 * 3600


def write(label):
    """Labels are unique, so a step that committed twice would fail its job."""
    return Entry.objects.create(label=f"{current_job().id}: {label}").pk


@task
def sleeps(seconds):
    step("before", lambda: write("before"))
    sleep("nap", seconds)
    step("after", lambda: write("after"))


@task
def waits(event):
    return wait_for(event, timeout=DAY)


@contextmanager
def held_on_the_way_out():
    try:
        yield
    except BaseException:
        hold("about to wait")
        raise


@task
def is_slow_to_wait(event):
    """It is held after it has found no event, and before its worker records that it waits."""
    with held_on_the_way_out():
        return wait_for(event, timeout=DAY)


@task
def is_held_in_a_step():
    def second():
        write(f"second, in attempt {current_job().attempt}")
        hold("in the step")

    step("first", lambda: write("first"))
    step("second", second)


@task
def squares(number):
    step("write", lambda: write(f"member {number}"))
    return number**2


@task
def adds_squares(count):
    ended = gather("squares", lambda: enqueue_many(squares, ({"number": n} for n in range(count))))
    mark("gathered")
    return [ended.succeeded, sum(result.return_value for result in ended.results())]


@task
async def does_it_all_in_async(event):
    await astep("write", lambda: write("async"))
    await asleep("nap", 0.05)
    number = await await_for(event, timeout=DAY)
    ended = await agather("square", lambda: squares.aenqueue(number))
    return [number, ended.succeeded]
