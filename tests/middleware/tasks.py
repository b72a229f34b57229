"""One task for each way in which a job can end, for a real worker."""

import logging
import os
import signal
import threading

from django_deadletter import current_job, errors, sleep, task

PHRASE = "open sesame 4711"
logger = logging.getLogger(__name__)


def ask_the_bank(phrase):
    undeclared = "only a " + "local variable"  # noqa: F841
    raise ValueError(f"bad phrase {phrase}")


@task(secret_args=["phrase"], max_attempts=2, owner="payments", queue_name="mail")
def refused(phrase):
    logger.info("Trying %s", phrase)
    try:
        ask_the_bank(phrase)
    except ValueError as error:
        raise errors.Transient(f"refused {phrase}") from error


@task
def recovers():
    if current_job().attempt == 1:
        raise errors.Transient("not yet")


@task
def skips():
    raise errors.Skip("nothing to do")


@task
def waits():
    sleep("a day", 86_400)


@task(max_attempts=1)
def crashes():
    os.kill(os.getpid(), signal.SIGKILL)


@task(max_attempts=1, timeout=0.2)
def hangs():
    threading.Event().wait()


@task
def passes_on():
    skips.enqueue()


@task(max_attempts=1)
def uses_a_thread():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(current_job().id))
    thread.start()
    thread.join()
    assert seen == [current_job().id]
