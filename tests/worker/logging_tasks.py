"""Tasks that log as projects do."""

import asyncio
import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from asgiref.sync import sync_to_async

from django_deadletter import effect, enqueue_many, errors, task
from tests.testapp import worker_tasks

logger = logging.getLogger(__name__)
PHRASE, RETURNED = "zq Walrus Tuba 81", "zqGecko-Organ-48"
together = threading.Barrier(4)


class NeverFormatted:
    def __str__(self):
        time.sleep(600)


@task(secret_args=["phrase"], max_attempts=1, timeout=1)
def ends(how, phrase):
    def ask(key):
        logger.info("It answered %s", RETURNED)
        return {"client_secret": RETURNED}

    logger.warning("Sending %s with password=hunter2", phrase)
    effect("ask", ask)
    if not (copy := os.fork()):
        logger.info("From a forked copy")
        os._exit(0)
    os.waitpid(copy, 0)
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    logger.info("%s", NeverFormatted())


@task(max_attempts=1)
def in_company(name):
    together.wait()
    logger.info("%s in its slot", name)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(logger.info, "%s in a pool", name)
    together.wait()
    raise ValueError(name)


@task(max_attempts=1)
async def async_in_company(name):
    await sync_to_async(together.wait, thread_sensitive=False)()
    logger.info("%s in its slot", name)
    await asyncio.to_thread(logger.info, "%s in a pool", name)
    await sync_to_async(together.wait, thread_sensitive=False)()
    raise ValueError(name)


@task
def shares_a_crash(name):
    logger.info("%s has begun", name)
    if not (worker_tasks.folder() / "crash.released").exists():
        worker_tasks.hold("crash")
        time.sleep(600)


@task(keep_log=True, ordering_key="one at a time")
def in_turn(number):
    logger.info("Turn %d", number)


@task(keep_log=True)
def check_out(order):
    logger.info("Order %d has 12 parcels", order)
    enqueue_many(ship, [{"parcel": number} for number in range(12)])


@task
def ship(parcel):
    logger.info("Booking <b>parcel %d</b>", parcel)
    if parcel == 11:
        raise errors.InvalidInput("too heavy")
