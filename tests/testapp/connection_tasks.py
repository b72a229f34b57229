"""Tasks that compete for database connections."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from django.db import connection, connections, transaction

from django_deadletter import aeffect, current_job, effect, task
from tests.support.database import sql
from tests.testapp.models import Entry
from tests.testapp.worker_tasks import folder, hold, mark, wait_for_release

lasting_pool = ThreadPoolExecutor(4)


def backend():
    return sql("SELECT pg_backend_pid()")[0][0]


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@task
async def gathers(uses_orm):
    """Stays in its effect until it is released, so that all such jobs run at once."""

    async def call(key):
        mark("gathered")
        while not (folder() / "gathered.released").exists():
            await asyncio.sleep(0.5)

    if uses_orm:
        await Entry.objects.acount()
    await aeffect("call", call)
    if uses_orm:
        await Entry.objects.acreate(label=current_job().id)


@task(idempotency_key="{n}")
def charges(n):
    with transaction.atomic():
        Entry.objects.create(label=f"before {n}")
        time.sleep(0.02)
    effect("charge", lambda key: Entry.objects.create(label=f"charge {n}").pk)
    effect("mail", lambda key: None)


@task
def occupies(how):
    """Uses its connection in some way, waits, and returns whether it still has the same one."""
    before = backend()
    if how == "transaction":
        with transaction.atomic():
            hold("occupies")
    elif how == "cursor":
        Entry.objects.bulk_create([Entry(label="a"), Entry(label="b")])
        rows = Entry.objects.iterator(chunk_size=1)
        next(rows)
        hold("occupies")
        assert next(rows)
    else:
        if how == "driver":
            connection.ensure_connection()
        else:
            sql(how)
        hold("occupies")
    return backend() == before


@task(timeout=1, max_attempts=1)
def impatient(where="handler"):
    mark("impatient")
    if where == "thread":
        in_thread(Entry.objects.count)
    elif where == "effect":
        effect("count", lambda key: Entry.objects.count())
    else:
        Entry.objects.count()


@task(timeout=1, max_attempts=1)
def hangs_after_waiting():
    Entry.objects.count()
    wait_for_release("never")


@task
def reads_session(leave=None):
    """Returns its connection's process id, and what earlier jobs have left on it."""
    found = sql("SELECT pg_backend_pid(), current_setting('app.tenant', true)")[0]
    if leave:
        sql(leave)
    return found


@task
def as_tenant(name, pauses):
    """Returns its search path twice. In a pause between the two, it may lose its connection."""
    if name:
        connection.set_schema(name)
    before = sql("SHOW search_path")[0][0]
    time.sleep(0.2 * pauses)
    return before, sql("SHOW search_path")[0][0]


@task(atomic=True)
def waits_for_its_thread():
    Entry.objects.create(label=current_job().id)
    return in_thread(Entry.objects.count)


@task
def uses_both(first, second):
    with transaction.atomic(first):
        hold("both")
        with transaction.atomic(second), connections[second].cursor() as cursor:
            cursor.execute("SELECT 1")


@task
def leaves_threads():
    """Neither the threads that end nor those that last close their connections."""
    for _ in range(4):
        thread = threading.Thread(target=sql, args=["SET application_name = left"])
        thread.start()
        thread.join()
    return sum(lasting_pool.map(lambda _: Entry.objects.count() + 1, range(8)))


@task(timeout=2, max_attempts=1)
def performs_later():
    hold("later")
    effect("call", lambda key: None)
