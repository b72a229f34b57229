"""What the handlers that take steps and wait do. Each notes what a step or a wait gave it."""

import secrets
import time
from pathlib import Path

from django.conf import settings
from django.db import connection

from django_deadletter import current_job, errors, gather, send_event, sleep, step, wait_for

from . import plan
from .clock import true_time


def saw(name, value):
    with open(Path(settings.CHAOS_FOLDER, "seen"), "ab", buffering=0) as seen:
        seen.write(f"{current_job().id},{name},{value},{true_time()}\n".encode())


def write(name, make=lambda: secrets.token_hex(4), then=lambda: None):
    """A step that makes a value, writes a row with it, and then does something else."""

    def insert():
        with connection.cursor() as cursor:
            row = [current_job().id, name, value := make()]
            cursor.execute("INSERT INTO chaos.step VALUES (%s, %s, %s)", row)
        then()
        return value

    saw(name, step(name, insert))


def nap():
    sleep("nap", plan.NAP)
    saw("nap", "over")


def send(key, ref, seconds):
    """Its transaction stays open for a while, so a wait may begin before the event commits."""

    def send_it():
        return "first" if send_event(f"event:{key}", ref) else "repeat"

    write("send", send_it, then=lambda: time.sleep(seconds))


def await_event(key, timeout):
    try:
        saw("event", wait_for(f"event:{key}", timeout=timeout))
    except errors.WaitExpired:
        saw("event", "expired")


def await_members(enqueue):
    ended = gather("members", enqueue)
    saw("members", f"{ended.succeeded} {ended.skipped} {ended.failed}")
