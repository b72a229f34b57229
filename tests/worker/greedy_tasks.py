"""Tasks that need more memory than their child may take."""

import logging

from django_deadletter import task
from tests.testapp.worker_tasks import hold, mark


@task(secret_args=["pin"], max_attempts=2, backoff=0)
def parses(rows, pin):
    mark("parsed")


@task(secret_args=["pin"], max_attempts=2, backoff=0)
def allocates(pin, mib):
    hold("allocating")
    logging.getLogger(__name__).warning("Trying %s", pin)
    try:
        bytearray(mib << 20)
    except MemoryError as error:
        raise RuntimeError(f"No room for {pin}") from error
