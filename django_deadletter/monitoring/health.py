"""Finds stalled queues: those with due work that nothing has moved for too long."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import msgspec
from django.db import Error
from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _

from ..core.conf import config
from ..core.records import SlotState
from ..core.timings import timings
from ..models import Worker
from ..policy.definitions import from_settings_alone
from ..store import db, writable
from ..store.connections import discard
from ..store.status import stalls


class StallCause(TextChoices):
    NO_WORKER = "no_worker", _("No worker serves it.")
    HUNG = "hung", _("Every slot that serves it is hung.")
    NOT_CLAIMED = "not_claimed", _("Its workers are idle, yet they do not take its jobs.")
    OVERRUN = "overrun", _("Jobs have run past their time-out and were not stopped.")
    NO_CONNECTION = "no_connection", _("Its jobs are waiting for database connections.")
    LEASE_ENDED = "lease_ended", _("A worker that is gone holds its jobs, and none reaps them.")
    NOT_PROMOTED = "not_promoted", _("Jobs are due, but no worker's maintenance queues them.")
    NOT_SENT = "not_sent", _("Its broker cannot be reached, or nothing runs maintenance.")
    NOT_DELIVERED = "not_delivered", _("Its broker was given its jobs, but no worker takes them.")


@dataclass(frozen=True)
class Stall:
    queue: str
    cause: StallCause
    # How many jobs are stuck for this cause, and the longest that one has been.
    jobs: int
    seconds: float

    @property
    def explanation(self) -> str:
        return str(self.cause.label)


def stalled_queues() -> list[Stall]:
    """Return one stall for each stalled queue, sorted by name, without taking any lock."""
    limit, live = config().STALL_AFTER, stalls.live_workers()
    found: dict[str, Stall] = {}
    ours = (*_not_claimed(live, limit), *_stuck_running(live, limit), *_not_promoted(live, limit))
    for stall in (*ours, *_stuck_at_broker(limit), *_overrun_in_bridge(limit)):
        found.setdefault(stall.queue, stall)
    return [found[queue] for queue in sorted(found)]


def summary() -> dict[str, Any]:
    """Return the health check's answer. It omits a database's error, which may name hosts."""
    try:
        if refusal := _refusal():
            return {"status": refusal.value, "stalled": [], "explanation": refusal.explanation}
        found = stalled_queues()
    except Error:
        return {"status": "database_down", "stalled": []}
    stalled = [
        asdict(stall) | {"seconds": int(stall.seconds), "explanation": stall.explanation}
        for stall in found
    ]
    return {"status": "stalled" if stalled else "ok", "stalled": stalled}


def _refusal() -> db.Refusal | None:
    refusal = writable.refusal()
    if refusal is db.Refusal.READ_ONLY and not db.connection().in_atomic_block:
        # After a failover, a connection that the site has kept may lead to the old primary.
        discard(db.connection())
        return writable.refusal()
    return refusal


def slots_of(worker: Worker) -> list[SlotState]:
    return msgspec.convert(worker.slots, list[SlotState])


def is_hung(slot: SlotState) -> bool:
    """
    Return whether a slot's loop is overdue.

    The supervisor ends a job at its time-out, and an idle slot loops about once a second.
    """
    return slot.looped_ago > (slot.timeout or 0) + timings().hung_slot


def serving(live: list[Worker], queue: str) -> list[Worker]:
    return [worker for worker in live if not worker.queues or queue in worker.queues]


def _not_claimed(live: list[Worker], limit: float) -> Iterator[Stall]:
    for queue in stalls.queues_with_work():
        workers = serving(live, queue)
        slots = [slot for worker in workers for slot in slots_of(worker)]
        healthy = [s for s in slots if not is_hung(s) and not s.name.startswith("maintenance")]
        # Heartbeats show that a queue is draining, which saves reading its backlog.
        if any(slot.job_id for slot in healthy):
            continue
        if stalls.any_finished(queue, [worker.name for worker in workers], within=limit):
            continue
        jobs, due_for, untouched_for = stalls.waiting(queue)
        if healthy:
            cause = StallCause.NOT_CLAIMED
        else:
            cause = StallCause.HUNG if workers else StallCause.NO_WORKER
        # A worker with hung slots claims jobs and hands them back, which is no progress.
        seconds = due_for if cause == StallCause.HUNG else untouched_for
        if seconds > limit:
            yield Stall(queue, cause, jobs, seconds)


def _stuck_running(live: list[Worker], limit: float) -> Iterator[Stall]:
    for queue, jobs, seconds in stalls.abandoned(limit):
        yield Stall(queue, StallCause.LEASE_ENDED, jobs, seconds)
    busy = {slot.job_id: slot for worker in live for slot in slots_of(worker) if slot.job_id}
    overrun = {job: s.looped_ago - (s.timeout or 0) for job, s in busy.items() if is_hung(s)}
    waiting = {job: slot.waiting_for or 0 for job, slot in busy.items()}
    for cause, seconds_of in (StallCause.OVERRUN, overrun), (StallCause.NO_CONNECTION, waiting):
        stuck = {job: seconds for job, seconds in seconds_of.items() if seconds > limit}
        for queue, ids in stalls.still_running(stuck).items():
            yield Stall(queue, cause, len(ids), max(stuck[job] for job in ids))


def _stuck_at_broker(limit: float) -> Iterator[Stall]:
    for queue, jobs, seconds, unsent in stalls.undelivered(limit):
        yield Stall(
            queue, StallCause.NOT_SENT if unsent else StallCause.NOT_DELIVERED, jobs, seconds
        )


def _overrun_in_bridge(limit: float) -> Iterator[Stall]:
    """Yield stalls for bridged jobs past their time-out, whose leases may be renewed for ever."""
    overruns = defaultdict(list)
    for queue, task, overrides, seconds in stalls.awaited(limit):
        timeout = json.loads(overrides or "{}").get("timeout")
        if (over := seconds - (timeout or from_settings_alone(task).policy.timeout)) > limit:
            overruns[queue].append(over)
    for queue, each in overruns.items():
        yield Stall(queue, StallCause.OVERRUN, len(each), max(each))


def _not_promoted(live: list[Worker], limit: float) -> Iterator[Stall]:
    for queue, jobs, seconds in stalls.overdue(limit):
        cause = StallCause.NOT_PROMOTED if serving(live, queue) else StallCause.NO_WORKER
        yield Stall(queue, cause, jobs, seconds)
