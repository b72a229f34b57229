"""Tasks whose effects a real worker runs."""

import os
import signal

from django.db import connection

from django_deadletter import current_job, effect, errors, task
from tests.testapp.worker_tasks import hold, mark


@task(idempotency_key="{number}")
def pays(number, result="paid"):
    hold("before the effects")
    mark("starting")
    effect("charge", lambda key: mark("charged", number=number) or result)
    effect("receipt", lambda key: mark("sent", number=number))


@task
def dies_after_its_effect():
    effect("charge", lambda key: mark("charged"))
    if current_job().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)


@task
def is_refused_once():
    def charge(key):
        if current_job().attempt == 1:
            raise errors.Transient(performed=False)

    effect("charge", charge)


@task(idempotency_key="{number}")
def works_without_the_orm(number, padding):
    current_job().save_checkpoint(current_job().attempt)
    effect("charge", lambda key: None)
    mark("ended", has_connection=connection.connection is not None)
    if current_job().attempt == 1:
        raise errors.Transient
