"""The project that benchmarks/upgrade.py upgrades. It runs under both releases."""

import itertools
import time
from datetime import timedelta
from pathlib import Path

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from django_deadletter import console, effect, errors, task
from django_deadletter.models import DeadLetter

from ..support import marks


@task
def plain(number: int) -> None:
    marks.write(number)


@task(idempotency_key="order:{number}", tags=["order:{number}"], retry_window=timedelta(days=1))
def pay(number: int) -> None:
    marks.write(number)
    effect("charge", lambda key: marks.write(number, "STEPS"))
    if number == settings.ORIGINALS["pay dead"]:
        raise errors.InvalidInput("no address")
    if number == settings.ORIGINALS["pay retrying"]:
        raise errors.Transient("down", retry_after=3600)
    effect("receipt", lambda key: marks.write(-number, "STEPS"))


def enqueue_originals(kinds: list[str]) -> None:
    for kind in kinds:
        chosen = pay if kind.startswith("pay") else plain
        if kind.endswith("scheduled"):
            chosen = chosen.using(run_after=timezone.now() + timedelta(days=30))
        chosen.enqueue(settings.ORIGINALS[kind])


def serve(first: int, waits: str, stop: str) -> None:
    """Enqueue as a site does, and write down when each request began and how long it took."""
    with open(waits, "w", buffering=1) as file:
        for number in itertools.count(first):
            if Path(stop).exists():
                return
            began = time.time()
            with transaction.atomic():
                (pay if number % 2 else plain).enqueue(number)
            print(number, began, time.time() - began, file=file)
            time.sleep(0.02)


def ask_again(paid: list[int], dead: list[int]) -> None:
    """Enqueue orders that were paid before the upgrade, and replay some that died before it."""
    for number in paid:
        pay.enqueue(number)
    user = User.objects.create_superuser("operator")
    preview = console.preview(DeadLetter.objects.filter(job__in=dead), user=user)
    console.replay(preview, user=user, reason="after the upgrade", now=True, force=True)
