"""The handlers of a chaos run. Each run of one leaves its marks in a file, outside the database."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from django.conf import settings
from django.db import connection

from django_deadletter import current_job, effect, enqueue_many, errors, task
from django_deadletter.models import Job

from . import flows, plan
from .clock import true_time

_POLICY = {"max_attempts": plan.MAX_ATTEMPTS, "backoff": [0.05, 0.5], "replay_rate": 500}
_opener = build_opener(ProxyHandler({}))


@contextmanager
def _witnessed(ref):
    """Yields the job's result, which names the attempt that it came from."""
    job, began = current_job(), true_time()
    run = f"{job.id},{job.attempt},{round(time.time() - began)},{began}"
    with open(Path(settings.CHAOS_FOLDER, "runs"), "ab", buffering=0) as marks:
        marks.write(f"{run},\n".encode())
        try:
            yield [ref, job.attempt]
        finally:
            marks.write(f"{run},{true_time()}\n".encode())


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
        performed = False if response.status in (429, 503) else None
        raise errors.Transient(reason=answer["error"]["code"], performed=performed)
    return answer or None


def _note_call(key, called, went_on=""):
    with open(Path(settings.CHAOS_FOLDER, "calls"), "ab", buffering=0) as calls:
        calls.write(f"{key},{called},{went_on}\n".encode())


def _sender(resource, ref, flaw, seconds, **data):
    began = true_time()

    def send(key):
        send.call = key, true_time()
        _note_call(*send.call)
        time.sleep(seconds / 2)
        answer = _ask(resource, key, ref=ref, flaw=flaw, began=began, **data)
        time.sleep(seconds / 2)
        return answer

    send.call = None
    return send


def _act(name, ref, flaw, seconds, **options):
    send = _sender(name, ref, flaw, seconds)
    with _witnessed(ref) as result:
        effect(name, send, **options)
        if send.call:
            _note_call(*send.call, went_on=true_time())
        return result


@task(idempotency_key="{ref}", **_POLICY)
def charge(ref, key, flaw, seconds):
    return _act("charge", ref, flaw, seconds, repeat_within=3600)


@task(idempotency_key="{ref}", **_POLICY)
def mail(ref, key, flaw, seconds):
    return _act("mail", ref, flaw, seconds)


@task(uses=["notices"], fair_key="{key}", **_POLICY)
def notice(ref, key, flaw, seconds):
    """Its provider has outages."""
    return _act("notice", ref, flaw, seconds)


@task(**_POLICY)
def parcel(ref, key, flaw, seconds):
    return _act("parcel", ref, flaw, seconds, reconcile=lambda key: _ask("search", key))


@task(**_POLICY)
def payout(ref, key, flaw, seconds):
    """Two effects side by side, in threads."""
    sends = {name: _sender(name, ref, flaw, seconds) for name in ("payout", "fee")}
    with _witnessed(ref) as result:
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(effect, name, send) for name, send in sends.items()]
        # What went wrong goes before the refusal to start an effect after it.
        for future in sorted(futures, key=lambda f: type(f.exception()) is errors.EffectInDoubt):
            future.result()
        return result


@task(**_POLICY)
def booking(ref, key, flaw, seconds):
    """One effect with two requests. It says nothing of `performed`, so that is observed."""
    body = json.dumps({"ref": ref, "flaw": flaw, "began": true_time()}).encode()

    def book(key):
        for resource in "booking", "confirmation":
            address = f"http://127.0.0.1:{settings.CHAOS_PROVIDER_PORT}/v1/{resource}"
            try:
                _opener.open(Request(address, body, {"Idempotency-Key": key})).close()
            except HTTPError as error:
                raise errors.Transient(reason=json.load(error)["error"]["code"]) from error
            time.sleep(seconds)

    with _witnessed(ref) as result:
        effect("booking", book)
        return result


if os.environ.get("CHAOS_OLD_RELEASE"):

    def _transfer(send):
        effect("transfer", send)

else:

    def _transfer(send):
        effect("bank-transfer", send)


@task(**_POLICY)
def transfer(ref, key, flaw, seconds):
    """Its effect has another name in each release."""
    send = _sender("transfer", ref, "" if flaw in ("flaky", "broken") else flaw, seconds)
    with _witnessed(ref) as result:
        _transfer(send)
        _work(flaw, 0)
        return result


@task(idempotency_key="{ref}", **_POLICY)
def bill(ref, key, flaw, seconds):
    send = _sender("bill", ref, flaw, seconds, amount=key)
    with _witnessed(ref) as result:
        effect("bill", send)
        return result


@contextmanager
def _between_steps(ref, flaw, seconds):
    """The job's flaw shows after the block, inside a step that has already written."""
    with _witnessed(ref) as result:
        flows.write("before")
        yield result
        flows.write("after", then=lambda: _work(flaw, seconds))


@task(idempotency_key="{ref}", **_POLICY)
def stepper(ref, key, flaw, seconds):
    with _between_steps(ref, flaw, seconds) as result:
        return result


@task(**_POLICY)
def sleeper(ref, key, flaw, seconds):
    with _between_steps(ref, flaw, seconds) as result:
        flows.nap()
        return result


@task(**_POLICY)
def sender(ref, key, flaw, seconds):
    with _between_steps(ref, flaw, 0) as result:
        if flaw == "late":
            flows.nap()
        flows.send(key, ref, seconds)
        return result


@task(**_POLICY)
def waiter(ref, key, flaw, seconds):
    with _between_steps(ref, flaw, seconds) as result:
        flows.await_event(key, plan.NAP if flaw == "impatient" else 3600)
        return result


def _enqueue_members(ref, flaws, seconds):
    return enqueue_many(member, [{"ref": ref, "flaw": flaw, "seconds": seconds} for flaw in flaws])


@task(**_POLICY)
def gatherer(ref, key, flaw, seconds):
    """Its `key` is how many members it has."""
    with _between_steps(ref, flaw, seconds) as result:
        flows.await_members(lambda: _enqueue_members(ref, plan.MEMBERS[:key], seconds))
        return result


@task(**_POLICY)
def member(ref, flaw, seconds):
    with _between_steps(ref, flaw, seconds) as result:
        if flaw == "gathers":
            flows.await_members(lambda: _enqueue_members(ref, plan.MEMBERS[:2], seconds))
        return result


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
