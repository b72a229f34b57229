"""Reads everything that the metrics and `deadletter stats` show, as plain values."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db.models import Count

from ...models import Job, Key, Replay, Worker
from ...models.job import TERMINAL
from ...services import pausing
from ...store import counters, db, pauses
from ...store.status import gauges, held, stalls
from .. import health, services, waits

UNFINISHED = tuple(state for state in Job.State.values if state not in TERMINAL)
_REPLAY_STATES = [state for state in Replay.State.values if state not in ("finished", "cancelled")]


@dataclass
class QueueStats:
    """One queue's numbers. Times are in seconds, and 0 where there is nothing to time."""

    jobs: dict[str, int] = field(default_factory=lambda: dict.fromkeys(Job.State.values, 0))
    oldest_job_age: dict[str, float] = field(default_factory=lambda: dict.fromkeys(UNFINISHED, 0.0))
    lateness: float = 0.0
    stalled: bool = False
    workers: int = 0
    open_dead_letters: int = 0
    oldest_open_age: float = 0.0
    effects_in_doubt: int = 0
    paused_for: float = 0.0
    stopped_ordering_keys: int = 0
    waiting_for_person: int = 0


class SlotStats(NamedTuple):
    worker: str
    name: str
    last_loop: int
    timeout: float
    is_waiting: bool


@dataclass(frozen=True)
class Snapshot:
    queues: dict[str, QueueStats]
    slots: list[SlotStats]
    replays: dict[str, int]
    counts: counters.Counts
    # By task: for how long it has been paused, and how many of its breakers have tripped.
    paused_tasks: dict[str, float]
    breakers: Counter[str]
    services: list[services.ServiceStats]
    # For how long each hold on a service has lasted, by the kind of its key and the service.
    service_holds: dict[tuple[str, str], float]


class _Queues(dict[str, QueueStats]):
    """Stats by queue. A backend may accept any name, so queues past the limit share an entry."""

    def __missing__(self, name: str) -> QueueStats:
        has_room = len(self) < counters.MOST_VALUES["queue"]
        return self.setdefault(name if has_room else counters.OTHER, QueueStats())


def take() -> Snapshot:
    with gauges.reading():
        counts = counters.totals()
        queues = _Queues((name, QueueStats()) for name in pausing.known(Key.Kind.QUEUE_PAUSE))
        for (name, state), amount in counters.of(counts, "finished").items():
            queues[name].jobs[state] += int(amount)
        _add_unfinished(queues)
        _add_dead_letters(queues)
        paused_tasks, breakers, service_holds = _add_blockers(queues)
        for stall in health.stalled_queues():
            queues[stall.queue].stalled = True
        live = stalls.live_workers()
        for name, queue in queues.items():
            queue.workers = len(health.serving(live, name))
            # A replay subtracts its job even if the death was never counted.
            queue.jobs["dead"] = max(queue.jobs["dead"], 0)
        replays = dict.fromkeys(_REPLAY_STATES, 0)
        replays |= {state: n for state, n in gauges.unfinished_replays() if state in replays}
        return Snapshot(
            *(dict(sorted(queues.items())), _slots(), replays, counts, paused_tasks, breakers),
            services.stats(Job.objects.all()),
            service_holds,
        )


def _add_unfinished(queues: _Queues) -> None:
    for state in UNFINISHED:
        for name, count, age, past_due in sorted(gauges.jobs(state)):
            queue = queues[name]
            queue.jobs[state] += count
            queue.oldest_job_age[state] = max(queue.oldest_job_age[state], age)
            if state == Job.State.SCHEDULED:
                queue.lateness = max(queue.lateness, past_due)


def _add_dead_letters(queues: _Queues) -> None:
    for name, count, age in sorted(gauges.open_letters()):
        queue = queues[name]
        queue.open_dead_letters += count
        queue.oldest_open_age = max(queue.oldest_open_age, age)
    for name, count in gauges.effects_in_doubt():
        queues[name].effects_in_doubt += count
    for each in held.by_task_and_queue():
        queues[each.queue].waiting_for_person += each.jobs


def _add_blockers(
    queues: _Queues,
) -> tuple[dict[str, float], Counter[str], dict[tuple[str, str], float]]:
    for name, count in waits.stopping_letters().values_list("queue").annotate(Count("pk")):
        queues[name].stopped_ordering_keys += count
    paused_tasks, breakers, now = dict[str, float](), Counter[str](), db.now()
    service_holds = {}
    for key in pauses.in_force().only("kind", "task", "paused_at"):
        # The time is never 0, which would mean that it is not paused.
        name, seconds = pausing.name_of(key), max(now - (key.paused_at or now), 0.001)
        if key.kind == Key.Kind.QUEUE_PAUSE:
            queues[name].paused_for = seconds
        elif key.kind == Key.Kind.TASK_PAUSE:
            paused_tasks[name] = seconds
        elif key.scope == "service":
            service_holds[key.kind, name] = seconds
        else:
            breakers[name] += 1
    return paused_tasks, breakers, service_holds


def _slots() -> list[SlotStats]:
    """Return every worker's slots. Silent workers are included, as their times matter most."""
    return [
        SlotStats(
            worker.name,
            slot.name,
            # Whole seconds hide the time that each heartbeat takes to reach the database.
            round(worker.heartbeat_at.timestamp() - slot.looped_ago),
            slot.timeout or 0.0,
            slot.waiting_for is not None,
        )
        for worker in Worker.objects.order_by("name")
        for slot in health.slots_of(worker)
    ]
