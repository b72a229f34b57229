"""Tasks that write to a database which may refuse them. None has a second attempt."""

import os

from django.db import connection, transaction

from django_deadletter import current_job, effect, task
from tests.testapp.models import Entry
from tests.testapp.worker_tasks import hold, mark


def _write(alias="default"):
    Entry.objects.using(alias).create(label=current_job().id)


@task(max_attempts=1)
def writes(alias="default"):
    Entry.objects.using(alias).count()
    hold("connected")
    _write(alias)


@task(max_attempts=1, atomic=True)
def writes_atomically():
    hold("connected")
    _write()


@task(max_attempts=1)
def writes_much():
    hold("connected")
    Entry.objects.bulk_create(Entry(label=os.urandom(20).hex()) for _ in range(2000))


@task(max_attempts=1, timeout=2, idempotency_key="charge")
def charges():
    def charge(key):
        hold("charging")
        return os.urandom(20_000).hex()

    mark("charged", size=len(effect("charge", charge)))


@task(max_attempts=1)
def has_two_effects():
    effect("first", lambda key: mark("first"))
    hold("connected")
    current_job().save_checkpoint(1)
    effect("second", lambda key: mark("second"))


@task(max_attempts=1)
def consumes(first):
    if first == "effect":
        effect("send", lambda key: None)
    Entry.objects.create(label=first)
    if first == "write":
        effect("send", lambda key: None)


@task(max_attempts=2, backoff=0)
def is_at_fault(how):
    if how == "replica":
        _write("replica")
    elif how == "session":
        connection.cursor().execute("SET default_transaction_read_only = on")
    with transaction.atomic():
        if how == "transaction":
            connection.cursor().execute("SET TRANSACTION READ ONLY")
        _write()
