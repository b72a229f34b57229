"""
Each metric's name, meaning and labels.

A new metric needs a line here and a row in docs/operate/metrics.md.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from ...store import counters
from ...store.counters import Series
from .snapshot import Snapshot

# The keys are fields of `snapshot.QueueStats`. A field that is a mapping gets the label "state".
_QUEUE_GAUGES = {
    "jobs": ("jobs", "Jobs now in an unfinished state, or ever ended in a finished one."),
    "oldest_job_age": ("oldest_job_age_seconds", "The longest that a job has been in its state."),
    "lateness": ("scheduled_lateness_seconds", "The longest that a scheduled job is overdue."),
    "stalled": ("queue_stalled", "1 if the queue has due work that nothing moves."),
    "workers": ("workers", "Live workers that serve the queue."),
    "open_dead_letters": ("open_dead_letters", "Dead letters that wait for a person."),
    "oldest_open_age": ("oldest_open_age_seconds", "The age of the oldest open dead letter."),
    "effects_in_doubt": ("effects_in_doubt", "Effects whose outcome a person has to record."),
    "paused_for": ("queue_paused_seconds", "For how long the queue has been paused, or 0."),
    "stopped_ordering_keys": ("stopped_ordering_keys", "Keys whose jobs wait behind a dead job."),
    "waiting_for_person": ("waiting_for_person", "Waiting jobs that an open dead letter holds."),
}
# The keys are kinds of `Key`.
_SERVICE_HOLDS = {
    "service_outage": ("service_outage_seconds", "For how long the service has been down, or 0."),
    "service_pause": ("service_paused_seconds", "For how long it has been paused, or 0."),
    "service_limit": ("service_throttled_seconds", "For how long a 429 has held it, or 0."),
}
# The keys of these two are names in `counters.LABELS`.
_COUNTERS = {
    "attempts": ("attempts", "Attempts that have ended."),
    "skipped": ("skipped_jobs", "Jobs that were skipped."),
    "dead_letters": ("dead_letters_added", "Dead letters opened, or reopened by a failed replay."),
    "reaped": ("reaped_jobs", "Jobs taken back from a worker whose lease had ended."),
    "replay_outcomes": ("replay_outcomes", "How dead letters in replays ended."),
}
_HISTOGRAMS = {
    "wait_seconds": ("wait_seconds", "From when an attempt was due until it was claimed."),
    "run_seconds": ("run_seconds", "How long attempts took."),
    "seconds_to_dead_letter": ("time_to_dead_letter_seconds", "From enqueue to first death."),
}


def database_up(is_up: bool) -> Metric:
    return _gauge("database_up", "1 if the other metrics could be read.", [], {(): is_up})


def of(snapshot: Snapshot) -> Iterator[Metric]:
    yield from _queue_gauges(snapshot)
    yield _gauge(
        "worker_last_loop_timestamp_seconds",
        "When the slot last went round its loop, with or without a job.",
        ["worker", "slot"],
        {(slot.worker, slot.name): slot.last_loop for slot in snapshot.slots},
    )
    yield _gauge(
        "worker_slot_timeout_seconds",
        "The time-out of the job that the slot runs, or 0.",
        ["worker", "slot"],
        {(slot.worker, slot.name): slot.timeout for slot in snapshot.slots},
    )
    waiting = {(slot.worker,): 0 for slot in snapshot.slots}
    for slot in snapshot.slots:
        waiting[slot.worker,] += slot.is_waiting
    yield _gauge(
        "worker_slots_waiting", "Slots that wait for a database connection.", ["worker"], waiting
    )
    replays = {(state,): count for state, count in snapshot.replays.items()}
    yield _gauge("replays", "Replays that have not ended.", ["state"], replays)
    paused = {(task,): seconds for task, seconds in snapshot.paused_tasks.items()}
    yield _gauge("task_paused_seconds", "For how long the task has been paused.", ["task"], paused)
    breakers = {(task,): count for task, count in snapshot.breakers.items()}
    yield _gauge("tripped_breakers", "Breakers that hold their jobs back.", ["task"], breakers)
    yield from _service_gauges(snapshot)
    yield from _counters(snapshot)
    for key, (name, meaning) in _HISTOGRAMS.items():
        yield _histogram(name, meaning, counters.LABELS[key], counters.of(snapshot.counts, key))


def _queue_gauges(snapshot: Snapshot) -> Iterator[Metric]:
    for field, (name, meaning) in _QUEUE_GAUGES.items():
        labels, values = ["queue"], dict[Series, float]()
        for queue, stats in snapshot.queues.items():
            if isinstance(value := getattr(stats, field), dict):
                labels = ["queue", "state"]
                values |= {(queue, state): amount for state, amount in value.items()}
            else:
                values[queue,] = value
        yield _gauge(name, meaning, labels, values)


def _service_gauges(snapshot: Snapshot) -> Iterator[Metric]:
    jobs = {(service.name, "running"): service.running for service in snapshot.services}
    jobs |= {(service.name, "waiting"): service.waiting for service in snapshot.services}
    yield _gauge("service_jobs", "Jobs that use the service.", ["service", "state"], jobs)
    for kind, (name, meaning) in _SERVICE_HOLDS.items():
        seconds = {
            (service.name,): snapshot.service_holds.get((kind, service.name), 0.0)
            for service in snapshot.services
        }
        yield _gauge(name, meaning, ["service"], seconds)


def _counters(snapshot: Snapshot) -> Iterator[Metric]:
    for key, (name, meaning) in _COUNTERS.items():
        labels, values = counters.LABELS[key], counters.of(snapshot.counts, key)
        if labels == ("queue",):
            # Prometheus sees no increase in a series that begins at 1.
            values = {(queue,): 0.0 for queue in snapshot.queues} | values
        yield _counter(name, meaning, labels, values)
    attempts = counters.of(snapshot.counts, "attempts").items()
    retries = {(task, category): n for (task, ended, category), n in attempts if ended == "retried"}
    yield _counter("retries", "Attempts that led to another.", ["task", "category"], retries)


def _gauge(name: str, meaning: str, labels: Iterable[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"deadletter_{name}", meaning, labels=list(labels))
    for series, value in values.items():
        family.add_metric(series, value)
    return family


def _counter(name: str, meaning: str, labels: Iterable[str], values: Mapping[Any, float]) -> Metric:
    family = CounterMetricFamily(f"deadletter_{name}", meaning, labels=list(labels))
    for series, value in sorted(values.items()):
        family.add_metric(series, value)
    return family


def _histogram(name: str, meaning: str, labels: Series, values: Mapping[Series, float]) -> Metric:
    family = HistogramMetricFamily(f"deadletter_{name}", meaning, labels=labels[:-1])
    bounds = [floatToGoString(bound) for bound in counters.BUCKETS]  # type: ignore[no-untyped-call]
    for series in sorted({series[:-1] for series in values}):
        counts = accumulate(values.get((*series, le), 0.0) for le in counters.BUCKET_LABELS)
        buckets = list(zip(bounds, counts, strict=True))
        family.add_metric(series, buckets, values.get((*series, "sum"), 0.0))
    return family
