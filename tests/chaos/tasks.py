"""The handlers of a chaos run. Each run of one leaves its marks in a file, outside the database."""

import json
import os
import signal
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from django.conf import settings
from django.db import connection
from time_machine import escape_hatch

from django_deadletter import current_job, effect, errors, task
from django_deadletter.models import Job

from . import plan

_POLICY = {"max_attempts": plan.MAX_ATTEMPTS, "backoff": [0.05, 0.5], "replay_rate": 500}


def _true_time():
    return escape_hatch.time.time() if escape_hatch.is_travelling() else time.time()


@contextmanager
def _witnessed(ref):
    """Yields the job's result, which names the attempt that it came from."""
    job, began = current_job(), _true_time()
    run = f"{job.id},{job.attempt},{round(time.time() - began)},{began}"
    with open(Path(settings.CHAOS_FOLDER, "runs"), "ab", buffering=0) as marks:
        marks.write(f"{run},\n".encode())
        try:
            yield [ref, job.attempt]
        finally:
            marks.write(f"{run},{_true_time()}\n".encode())


def _work(flaw, seconds):
    job = current_job()
    if seconds:
        time.sleep(seconds)
    if flaw == "flaky" and job.attempt == 1:
        raise errors.Transient(reason=flaw)
    if flaw == "hopeless" or (flaw == "broken" and not Job.objects.get(pk=job.id).replays):
        raise errors.InvalidInput(reason=flaw)
    if flaw == "skips":
        raise errors.Skip(flaw)
    while flaw == "held" and job.attempt == 1:
        if Path(settings.CHAOS_FOLDER, "held.released").exists():
            return
        time.sleep(0.02)


def _simply(ref, flaw, seconds):
    with _witnessed(ref) as result:
        _work(flaw, seconds)
        return result


@task(**_POLICY)
def plain(ref, key, flaw, seconds):
    return _simply(ref, flaw, seconds)


@task(ordering_key="{key}", **_POLICY)
def ordered(ref, key, flaw, seconds):
    return _simply(ref, flaw, seconds)


@task(concurrency_key="{key}", concurrency_limit=plan.CONCURRENCY, **_POLICY)
def limited(ref, key, flaw, seconds):
    return _simply(ref, flaw, seconds)


@task(concurrency_key="{key}", rate_limit=(plan.RATE, plan.PERIOD), **_POLICY)
def rated(ref, key, flaw, seconds):
    return _simply(ref, flaw, seconds)


@task(atomic=True, **_POLICY)
def atomic(ref, key, flaw, seconds):
    with _witnessed(ref) as result, connection.cursor() as cursor:
        cursor.execute("INSERT INTO chaos.write VALUES (%s)", [ref])
        follow_up.enqueue(ref)
        _work(flaw, seconds)
        return result


@task(**_POLICY)
def follow_up(ref):
    return _simply(ref, "", 0)


def _ask(resource, key, **data):
    with closing(HTTPConnection("127.0.0.1", settings.CHAOS_PROVIDER_PORT)) as http:
        http.request("POST", f"/v1/{resource}", json.dumps(data), {"Idempotency-Key": key})
        response = http.getresponse()
        answer = json.load(response)
    if response.status != 200:
        performed = False if response.status == 429 else None
        raise errors.Transient(reason=answer["error"]["code"], performed=performed)
    return answer or None


def _act(name, ref, flaw, seconds, **options):
    began = _true_time()

    def send(key):
        time.sleep(seconds / 2)
        answer = _ask(name, key, ref=ref, flaw=flaw, began=began)
        time.sleep(seconds / 2)
        return answer

    with _witnessed(ref) as result:
        effect(name, send, **options)
        return result


@task(idempotency_key="{ref}", **_POLICY)
def charge(ref, key, flaw, seconds):
    return _act("charge", ref, flaw, seconds, repeat_within=3600)


@task(idempotency_key="{ref}", **_POLICY)
def mail(ref, key, flaw, seconds):
    return _act("mail", ref, flaw, seconds)


@task(**_POLICY)
def parcel(ref, key, flaw, seconds):
    return _act("parcel", ref, flaw, seconds, reconcile=lambda key: _ask("search", key))


@task(**_POLICY | {"max_attempts": 2})
def kills_child(ref, key, flaw, seconds):
    with _witnessed(ref):
        os._exit(66)


@task(**_POLICY | {"max_attempts": 1, "timeout": 0.3})
def hangs(ref, key, flaw, seconds):
    return _simply(ref, flaw, 3600)


@task(**_POLICY | {"max_attempts": 1})
def kills_worker(ref, key, flaw, seconds):
    with _witnessed(ref):
        os.kill(settings.CHAOS_SUPERVISOR, signal.SIGKILL)
        time.sleep(3600)
