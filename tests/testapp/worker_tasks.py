"""Tasks for real workers. They leave marks in files, which outlive any crash or rollback."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from django.db import connection, transaction
from django.urls import reverse
from django.utils import timezone, translation

from django_deadletter import current_job, effect, errors, task
from tests.testapp.models import Entry

leaked = []
pools = []


def folder():
    return Path(os.environ["TEST_FOLDER"])


def mark(name, **more):
    line = {"job": current_job().id, "pid": os.getpid(), **more}
    with (folder() / f"{name}.marks").open("a") as marks:
        marks.write(json.dumps(line) + "\n")


def hold(name):
    mark(name)
    wait_for_release(name)


def wait_for_release(name):
    while not (folder() / f"{name}.released").exists():
        time.sleep(0.01)


def supervisor_pid():
    return int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(os.getppid())]))


@task
def quick(name="quick"):
    mark(name)
    return os.getpid()


@task
def held(name="held"):
    hold(name)
    return os.getpid()


@task(idempotency_key="{key}")
def keyed(key, name=None):
    hold(name) if name else mark(f"key-{key}")


@task(side_effects=["sends an email"])
def needs_the_provider():
    if not (folder() / "provider.released").exists():
        raise errors.Transient("the provider is down")


@task
def fails(times):
    mark("fails", at=time.monotonic())
    if current_job().attempt <= times:
        raise errors.Transient("not yet")


@task
def holds_the_gil(seconds):
    mark("gil")
    ctypes.PyDLL(None).sleep(seconds)


@task
def crashes(how, after=None):
    if after:
        hold(after)
    mark("crashes")
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "exit":
        os._exit(3)
    elif how == "whole worker":
        os.kill(supervisor_pid(), signal.SIGKILL)
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGKILL)


@task(timeout=0.5, max_attempts=1)
def overruns(how):
    mark("overruns")
    if how == "in C":
        ctypes.PyDLL(None).sleep(600)
        return  # Any signal ends that sleep early, which must not pass for a success.
    if how == "in the database":
        connection.cursor().execute("SELECT pg_sleep(600)")
    elif how == "with subprocesses":
        for new_session in False, True:
            mark(
                "started",
                child=subprocess.Popen(["sleep", "600"], start_new_session=new_session).pid,
            )
    while True:
        with suppress(BaseException):
            time.sleep(600)


@task
def counts_to(target):
    job = current_job()
    for number in range((job.checkpoint or 0) + 1, target + 1):
        mark("counted", number=number)
        job.save_checkpoint(number)
        if number == 2:
            hold("half way")


@task
def saves_late():
    hold(f"attempt-{current_job().attempt}")
    current_job().save_checkpoint(current_job().attempt)


@task
def leaks(mib):
    leaked.append(b"x" * mib * 2**20)
    return os.getpid()


@task
def queries():
    """Returns how long the query log was, and which connection it used."""
    logged = len(connection.queries_log)
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_backend_pid()" if connection.vendor == "postgresql" else "SELECT 0"
        )
        return {"logged": logged, "backend": cursor.fetchone()[0], "pid": os.getpid()}


@task
def changes_locale():
    before = [translation.get_language(), timezone.get_current_timezone_name()]
    translation.activate("fr")
    timezone.activate("Asia/Tokyo")
    return before


@task
def leaves_a_transaction_open():
    transaction.atomic().__enter__()
    quick.enqueue("never")


@task
def enqueues_another():
    quick.enqueue()


@task
def misbehaves(how):
    class Unpicklable(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.stream = sys.stdout

    if how == "unpicklable error":
        raise Unpicklable(code=7)
    if how == "NUL in the error":
        raise ValueError("a\0b")
    return {"unstorable result": sys.stdout, "large result": "x" * 5_000_000}.get(how, how)


@task(atomic=True, idempotency_key="only")
def writes_atomically(pause="before the commit"):
    Entry.objects.create(label=f"attempt {current_job().attempt}")
    quick.enqueue("outbox")
    if pause == "in a commit hook":
        transaction.on_commit(lambda: (hold(pause), mark("hook finished")))
    else:
        hold(pause)


@task
def sends(name="sending"):
    return effect("send", lambda key: hold(name) or "sent")


@task
def sends_later():
    hold("before")
    return effect("send", lambda key: "sent")


@task
def reads_then_writes(number):
    Entry.objects.update_or_create(label=str(number))


@task
async def uses_the_async_orm(number):
    await Entry.objects.acreate(label=f"async {number}")


@task
def as_in_a_command():
    print("hello from a handler")
    if not (pid := os.fork()):
        sys.exit(0)
    os.waitpid(pid, 0)
    return reverse("admin:index")


@task
def leaves_a_pool_and_a_thread():
    pools.append(ProcessPoolExecutor(1))
    threading.Thread(target=time.sleep, args=[600]).start()
    mark("pool", child=pools[-1].submit(os.getpid).result())


@task(timeout=2, max_attempts=1)
def beside_a_hog(is_the_hog):
    """Its first attempt waits until all four have started."""
    mark("beside")
    while len((folder() / "beside.marks").read_text().splitlines()) < 4:
        time.sleep(0.01)
    ctypes.PyDLL(None).sleep(600) if is_the_hog else time.sleep(0.3)


@task
def spans(key, number, seconds=0.02):
    """OVERRIDES gives it keys and limits. Some numbers fail or crash on their first attempt."""
    mark("spans", key=key, number=number, event="start", at=time.monotonic())
    time.sleep(seconds)
    if number == 5 and key == "a" and current_job().attempt == 1:
        hold("mid-job")
    mark("spans", key=key, number=number, event="end", at=time.monotonic())
    if current_job().attempt == 1 and number % 7 == 3:
        if number == 10:
            wait_for_release("mid-job")  # That job may be in this process.
            os._exit(1)
        raise errors.Transient


@task
def is_refused_for_now():
    if not (folder() / "provider.released").exists():
        mark("refused")
        raise ConnectionRefusedError


@task
def leaves_an_orphan():
    mark("orphan", child=int(subprocess.getoutput("sleep 600 >/dev/null 2>&1 & echo $!")))


@task(fair_key="{tenant}")
def imports(tenant):
    mark("imported")
