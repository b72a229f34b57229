"""The list of the services that move jobs, and one pass of them for `deadletter reap`."""

import time

from ..policy import sources
from ..services.replay import driver
from ..store import db, gate
from ..store.status import stalls
from . import outbox, reaper
from .admitter import Admitter
from .backlog_sampler import BacklogSampler
from .base import Service
from .breaker_closer import BreakerCloser
from .counter_folder import CounterFolder
from .outbox import OutboxSender
from .promoter import Promoter
from .pruner import Pruner
from .reaper import Reaper
from .replayer import Replayer
from .ticker import Ticker
from .waker import Waker

# How long `deadletter reap` goes on with a bridge's replay, and how long if nothing moves.
_PACING_SECONDS = 20.0
_STALLED_SECONDS = 3.0


def job_services(worker: str | None = None) -> list[Service]:
    """Return new services in the order of their first run, for this worker or for a single pass."""
    # A worker has more passes to come, so it does not wait for a slow broker.
    senders = [OutboxSender(waits_for_broker=not worker)] if sources.registered else []
    return [
        Reaper(worker),
        Promoter(),
        Waker(),
        Admitter(),
        BreakerCloser(),
        Replayer(),
        *senders,
        CounterFolder(),
        BacklogSampler(),
        Pruner(),
        # The ticker is last, because a module may kill the process as the ticker imports it.
        Ticker(),
    ]


def run_once() -> dict[str, int]:
    """Run each service until it has nothing more to do at once, and return the counts by name."""
    reaper.wait_for_heartbeats()
    with db.transaction():
        gate.check_soon()
        stalls.note_reap()
    # A bridge's spool may have the real outcome of a job that would otherwise be reaped as lost.
    counts = {OutboxSender.name: outbox.send()} if sources.registered else {}
    for service in job_services():
        while True:
            result = service.run()
            counts[service.name] = counts.get(service.name, 0) + result.done
            if result.again_in:
                break
    return counts


def pace_replays() -> dict[str, int]:
    """
    Go on releasing and sending the bridges' replayed jobs for a while, and return the counts.

    One pass releases only a second's worth, and a site with only a bridge has no worker to go on.
    """
    replayed = sent = 0
    began = moved_at = time.monotonic()
    while sources.registered and driver.has_brokered_waiting():
        if time.monotonic() > min(began + _PACING_SECONDS, moved_at + _STALLED_SECONDS):
            break
        time.sleep(0.2)
        if moved := driver.drive():
            moved_at = time.monotonic()
        replayed += moved
        sent += outbox.send()
    return {Replayer.name: replayed, OutboxSender.name: sent}
