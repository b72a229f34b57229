"""Counts of attempts with chosen durations and times, as a worker would have written them."""

from datetime import timedelta

from django.utils import timezone

from django_deadletter.models import CounterBatch
from django_deadletter.store import counters


def ran(task, *, waits=(0.1,), runs=(0.1,), failed=0, ago=timedelta(), fold=True):
    """One attempt for each of `runs`, of which so many failed."""
    counts = counters.Counts()
    counts["attempts", task, "succeeded", ""] = len(runs) - failed
    counts["attempts", task, "retried", "transient"] = failed
    counts.observe(("task_wait_seconds", task, "default"), waits)
    counts.observe(("run_seconds", task), runs)
    CounterBatch.objects.create(counts=counters.encode(counts), added_at=timezone.now() - ago)
    if fold:
        counters.fold()
